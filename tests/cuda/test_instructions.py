"""What the hot loops cost, counted in their machine code for sm_90."""

import pytest

from gpuclust.backends.cuda.shapes import SIZES, Table
from tests.cuda.sass import disassembly, loops

FLOAT64 = ("DADD", "DFMA", "DMUL", "DSETP", "F2F", "I2F")


def parent_of(loop, kernel):
    return next(outer for outer in kernel.walk() if any(inner is loop for inner in outer.inner))


def test_a_row_of_2_features_and_16_centres_takes_200_instructions():
    kernel = loops("lloyd.cu", "lloyd_steps<float, 2, false>")
    pairs = kernel.richest_in("FMNMX")
    tile = parent_of(chunk := parent_of(pairs, kernel), kernel)
    values = tile.richest_in("DADD")
    columns = parent_of(values, kernel)
    rows = SIZES.POINT_ROWS
    turns = 16 * rows // pairs.own["FMNMX"]
    batches = rows * SIZES.TILE_THREADS // Table.fitting(16, 2, False, 15 << 10).groups // values.own["DADD"]
    # Both sides of every `if` count. Only the loops that stage the centres and end a range are left out.
    total = sum(loop.own.total() for loop in (tile, chunk, columns))
    total += turns * pairs.own.total() + batches * values.own.total()
    assert (turns, batches) == (4, 1)
    assert total / rows <= 200


@pytest.mark.parametrize(
    ("file", "expression"),
    [
        ("lloyd.cu", "lloyd_steps<float, 2, false>"),
        ("lloyd.cu", "lloyd_steps<float, 16, true>"),
        ("label_sums.cu", "sum_in_table<float, false>"),
    ],
)
def test_summing_a_float32_value_takes_one_float64_instruction(file, expression):
    # On a gaming card that is quicker than reading the value.
    values = max(loops(file, expression).walk(), key=lambda loop: min(loop.own["STS"], loop.own["FSETP"]))
    assert sum(values.own[opcode] for opcode in FLOAT64) == values.own["STS"] == 8


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    "kernel", [("screen.cu", "collect_candidates"), ("screened_labels.cu", "screen_nearest")]
)
def test_half_of_the_screens_main_loop_is_products(kernel, architecture):
    main = loops(*kernel, architecture).richest_in("HMMA")
    assert not main.inner
    assert main.own["HMMA"] == 64 >= main.own.total() / 2


@pytest.mark.parametrize(
    "kernel",
    [
        ("lloyd.cu", "lloyd_steps<float, 2, false>"),
        ("lloyd.cu", "lloyd_steps<double, 1, true>"),
        ("seeding.cu", "seed_plus_plus<float>"),
    ],
)
def test_phases_never_read_through_the_constant_cache(kernel):
    listing = disassembly(*kernel)
    assert "CCTL.IVALL" in listing  # the fence empties the L1 cache
    assert "LDG" in listing
    assert ".CONSTANT" not in listing
