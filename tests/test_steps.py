"""Every back end can run every step."""

import gc
import pickle

from gpuclust.backends.cuda import executor  # noqa: F401
from gpuclust.backends.step import Composite, Step

STEPS = [step for step in gc.get_objects() if issubclass(type(step), Step) and step.__name__[0] != "_"]


def test_each_step_has_a_cuda_version_or_is_made_of_others():
    assert len(STEPS) > 20
    assert [s.__name__ for s in STEPS if "cuda" not in s.versions and not isinstance(s, Composite)] == []


def test_steps_travel_to_workers_by_name():
    assert all(pickle.loads(pickle.dumps(step)) is step for step in STEPS)
