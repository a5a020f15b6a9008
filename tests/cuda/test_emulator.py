"""The emulator catches what a GPU would not forgive, and its stand-in agrees with real CuPy."""

import inspect
import operator
import re
from types import SimpleNamespace

import numpy as np
import pytest

from gpuclust.backends.cuda import runtime, shapes, source
from gpuclust.backends.steps.runs import Status
from tests.emulator import emulation, missing_tool, stand_in, to_device
from tests.emulator.routines import ROUTINES
from tests.emulator.stand_in import LaunchError

REVERSE = "__shared__ float s[64]; s[t] = x[t]; {} x[t] = s[63 - t];"


@pytest.fixture(autouse=True)
def machine():
    with emulation() as machine:
        yield machine


@pytest.fixture
def cupy():
    try:
        import cupy
    except ImportError as error:
        missing_tool(f"Real CuPy is needed, from the cuda12 or cuda13 extra: {error}")
    return cupy


def launch(body, *arguments, grid=(1,), shared=0):
    code = f"__global__ void probe(float* x, int n) {{ const int t = threadIdx.x;\n{body} }}"
    values = to_device(np.arange(64, dtype="float32"))
    headers = runtime.source_of(
        "tensor_cores.cuh" if "copy_async" in body or "multiply_add" in body else "shapes.cuh"
    )
    kernel = stand_in.RawKernel(headers + code, "probe")
    kernel(grid, (64,), arguments or (values, np.int32(64)), shared_mem=shared)
    return values.get()


def test_a_missing_barrier_gives_a_wrong_result():
    assert launch(REVERSE.format("__syncthreads();")).tolist() == list(range(64))[::-1]
    assert np.isnan(launch(REVERSE.format(""))).any()


def test_warp_operations():
    body = """x[t] = __shfl_up_sync(ALL_LANES, t, 2, 8) + 100 * __popc(__ballot_sync(ALL_LANES, t < 35))
              + 10000 * __popc(__match_any_sync(ALL_LANES, t % 32 < 5)) + warp_reduce(0.125f, Plus(), 4);"""
    t = np.arange(64)
    expected = t - 2 * (t % 8 >= 2) + np.where(t < 32, 3200, 300) + np.where(t % 32 < 5, 5, 27) * 10000 + 0.5
    assert np.array_equal(launch(body), expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("x[t + 1] = 0;", "wrote outside argument 0"),
        ("__shared__ float s[32]; s[t] = 1; x[t] = s[0];", "out of bounds"),
        ("dynamic_shared<float>()[t] = 1;", "past shared memory"),
        ("x[0] = reinterpret_cast<Point<float, 4>*>(x + 1)->at[0];", "misaligned"),
        ("if (t < 9) __syncthreads();\n else __syncthreads();", "different barriers"),
        ("if (t < 9) __syncwarp(); else __syncthreads();", "deadlock"),
    ],
)
def test_faulty_kernels_are_caught(body, message):
    with pytest.raises(LaunchError, match=message):
        launch(body, shared=128)
    assert launch("x[t] = n;").tolist() == [64] * 64


@pytest.mark.parametrize(
    ("body", "blocks", "message"),
    [
        (REVERSE.format("__syncwarp();"), 1, "race in shared"),
        ("__shared__ float s[64]; s[t] = 1; __ballot_sync(~0u, 1); x[t] = s[t ^ 1];", 1, "race in shared"),
        ("x[t] += 1;", 2, "race in global"),
        ("if (x[t + 1] > 99) x[t] = 0;", 1, "outside an array"),
    ],
)
def test_the_sanitizer_catches_what_leaves_no_trace(body, blocks, message, machine):
    machine.sanitize = True
    with pytest.raises(LaunchError, match=message):
        launch(body, grid=(blocks,))
    assert launch("__shared__ float s[64]; s[t] = t; __syncwarp(); x[t] = s[t ^ 1];")[:2].tolist() == [1, 0]


COPY = """if (t < 16) copy_async<true>(shared_address(dynamic_shared<float>() + 4 * t), x + 4 * t);
          commit_copies();"""
READ = "__syncthreads(); x[t] = dynamic_shared<float>()[63 - t]; __syncthreads();"


def test_a_copy_arrives_only_with_its_wait():
    assert launch(f"{COPY} wait_for_copies<0>(); {READ}", shared=256).tolist() == list(range(64))[::-1]
    assert np.isnan(launch(f"{COPY} wait_for_copies<1>(); {READ} wait_for_copies<0>();", shared=256)).all()
    with pytest.raises(LaunchError, match="copies in flight"):
        launch(COPY + READ, shared=256)


def test_products_err_by_all_that_the_screen_allows():
    body = """float sums[4] = {4096, 4096, 0, 0};
              const unsigned ones = 0x3c003c00, left[] = {ones, ones, ones, ones};
              multiply_add(sums, left, ones, ones); x[t] = sums[t % 2] - 4112;"""
    assert set(launch(body).tolist()) == {-31 * 2.0**-11, 31 * 2.0**-11}


def test_faulty_launches_are_refused():
    good, count = runtime.empty(128, np.float32), np.int32(64)
    for arguments in [
        (good, 64),
        (good,),
        (good[::2], count),
        (good.view(np.int32), count),
        (good.get(), count),
    ]:
        with pytest.raises(LaunchError, match="argument"):
            launch("x[t] = n;", *arguments)
    for options in [{"grid": (0,)}, {"grid": (1, 65_536)}, {"shared": 50_000}]:
        with pytest.raises(LaunchError, match=r"out of range|48 KB"):
            launch("x[t] = n;", **options)


def test_a_launch_names_every_argument():
    with pytest.raises(TypeError, match=r"convert_rows<float> .*'code', .*'extra'"):
        source.CONVERT_ROWS[np.dtype("float32")](1, 32, extra=1)


def test_the_host_works_out_the_shapes_that_the_kernels_have():
    expected = {status.name: status.value for status in Status}
    for name, size in (("float", 4), ("double", 8)):
        for d, k in [(2, 1), (4, 1), (8, 1), (16, 1), (17, 1), (17, 100)]:
            shape = shapes.Shape.of(d, k, size)
            kind = f"{'TileOf' if d > 16 else 'PointRows'}<{name}, {shape.code}>"
            expected |= {f"{kind}::ROWS": shape.rows, f"sizeof({kind}::Staging)": shape.staging_bytes}
    assert len(expected) == 28
    body = "if (t) return;" + "".join(f"x[{at}] = {value};" for at, value in enumerate(expected))
    assert launch(body)[:28].tolist() == list(expected.values())


def test_fresh_memory_is_poisoned_and_stays_on_the_device():
    fresh = runtime.empty(3, np.float64)
    assert np.isnan(fresh.get()).all()
    with pytest.raises(TypeError, match="Implicit"):
        np.asarray(fresh)


def parameter_names(function):
    """Return the parameters of a function, or those in the docstring of a compiled one."""
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:
        listed = re.match(r"[\w.]+\((.*)\)", function.__doc__)[1].replace("=()", "")
        return [re.split("[=:]", part)[0].split()[-1].lstrip("*") for part in listed.split(",") if part]


def twins(ours, real):
    """Yield the stand-in's public things with CuPy's of the same name, which must exist."""
    for name, thing in vars(ours).items():
        borrowed = inspect.ismodule(thing) or name in ("machine", "math", "SimpleNamespace")
        if name.startswith("_") or name.isupper() or borrowed or name == "LaunchError":
            continue
        if ours is stand_in and name in (
            "Device",
            "Stream",
            "CUDARuntimeError",
            "OutOfMemoryError",
            "PinnedMemory",
        ):
            continue  # reached through `cuda`
        yield name, thing, getattr(real, name)
        if isinstance(thing, SimpleNamespace | type):
            yield from twins(thing, getattr(real, name))


def test_the_stand_in_offers_nothing_that_cupy_lacks(cupy):
    pairs = [*twins(stand_in, cupy), *twins(stand_in.get_default_memory_pool(), cupy.cuda.MemoryPool)]
    assert len(pairs) + len(ROUTINES) > 100
    for name, ours, real in pairs:
        if isinstance(ours, type) and issubclass(ours, Exception):
            assert issubclass(real, ours.__base__), name
        elif isinstance(ours, int):
            assert ours == real, name
        elif callable(ours) and name not in ("ndarray", "routine") and ours.__name__ != "routine":
            taken, offered = parameter_names(ours), parameter_names(real)
            assert [parameter for parameter in offered if parameter in taken] == taken, name


def unread_array(cupy):
    """Views and dispatch need no driver: this array claims an address that is never read."""
    memory = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(4096, 960, None, 0), 0)
    return cupy.ndarray((960,), np.uint8, memory)


def test_routines_take_only_what_cupy_takes(cupy):
    for name, routine in ROUTINES.items():
        real = operator.attrgetter(name)(cupy)
        if hasattr(routine, "parameters") and not isinstance(real, cupy.ufunc):
            offered = [parameter for parameter in parameter_names(real) if parameter != "self"]
            assert offered[: len(routine.parameters)] == routine.parameters, name
        if callable(getattr(stand_in.ndarray, name, None)) and name != "clip":  # its bounds go by position
            assert set(routine.parameters[1:]) <= set(parameter_names(getattr(cupy.ndarray, name))), name


def test_numpy_hands_device_arrays_to_cupy(cupy, monkeypatch):
    real = unread_array(cupy)
    calls = {
        "arange": lambda: np.arange(2, 5, dtype=int, like=real),
        "empty": lambda: np.empty(3, int, like=real),
        "zeros": lambda: np.zeros(3, int, like=real),
        "full_like": lambda: np.full_like(real, 1, int),
        "ones_like": lambda: np.ones_like(real, bool),
        "concatenate": lambda: np.concatenate([real, real]),
        "flatnonzero": lambda: np.flatnonzero(real),
        "unique": lambda: np.unique(real, return_index=True),
        "divmod": lambda: np.divmod(real, 3),
        "log": lambda: np.log(real, dtype=float),
    }
    for name, call in calls.items():
        monkeypatch.setattr(cupy, name, lambda *args, **options: set(options))
        assert call() <= set(getattr(ROUTINES[name], "parameters", ["dtype"])), name


def test_what_cupy_would_get_wrong_is_refused():
    values, index = to_device(np.arange(4.0)), to_device(np.zeros(4, int))
    for call in (values.sum, lambda: np.cumsum(values), lambda: np.mean(values)):
        with pytest.raises(TypeError, match="not reproducible"):
            call()
    for call in (lambda: np.bincount(index, values), lambda: np.add.at(values, index, 1)):
        with pytest.raises(TypeError, match=r"no implementation|NotImplemented"):
            call()
    with pytest.raises(TypeError, match="host array"):
        values + np.ones(4)
    with pytest.raises(ValueError, match="index repeats"):
        values[index] = values


def test_views_have_the_layout_of_cupy_views(cupy):
    real, ours = unread_array(cupy), runtime.empty(960, np.uint8)
    views = [
        lambda array: array[16:64].view(np.dtype(np.int64)).reshape((2, 3))[1],
        lambda array: array.view(np.float32).reshape(60, 4)[50:70],
        lambda array: array.view(np.float64).reshape(3, 40).T[5:9],
        lambda array: array.view(np.int16).reshape(40, 12)[::-1, ::2],
    ]

    def layout(view, base):
        return view.shape, view.strides, view.dtype, view.flags.c_contiguous, view.data.ptr - base.data.ptr

    assert [layout(view(ours), ours) for view in views] == [layout(view(real), real) for view in views]
