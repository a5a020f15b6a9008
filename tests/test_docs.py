"""The examples in the README, the docs and the docstrings run, and links lead somewhere."""

import doctest
import inspect
import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import gpuclust

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = (gpuclust, gpuclust.datasets, gpuclust.metrics, gpuclust.plot)
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name, value in vars(module).items()
    if name in getattr(module, "__all__", [name] * name.startswith("make_")) and callable(value)
}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in examples(page):
        exec(compile(example, page.name, "exec"), namespace)
    plt.close("all")
    assert page.name != "README.md" or namespace["search"].best_k_ == 5


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_docstrings_name_every_parameter_and_their_examples_hold(name):
    value = PUBLIC[name]
    headings = re.findall(r"^([\w, ]+) : ", inspect.getdoc(value), re.M)
    assert set(inspect.signature(value).parameters) <= {
        word for line in headings for word in line.split(", ")
    }
    example = doctest.DocTestParser().get_doctest(inspect.getdoc(value), {}, name, None, 0)
    assert doctest.DocTestRunner().run(example).failed == 0
    plt.close("all")
