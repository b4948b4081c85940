"""The tiles that `grouptile schedule` prints, and that the device takes, under every order."""

import itertools
import re

import pytest
import torch
from activations import EXAMPLES

from grouptile import _native

SIZES, WIDTH = [5, 0, 300, 64, 0, 0, 1, 777, 130], 648
NESTS = [list(nest) for nest in itertools.permutations(["group", "col", "row"])]
ORDERS = [", ".join(nest) for nest in NESTS] + [
    ", ".join([*nest[:at], "band 2", *nest[at:]]) for nest in NESTS for at in range(nest.index("row") + 1)
]
VARIANTS = [
    ("fc1", ""),
    ("fc1", "tile 96 x 256; cluster 2; heights fitted; mix on; claim dynamic; order group, band auto, col, row"),
    ("fc1", "tile 16 x 128; cluster 2; heights fixed; mix off; claim static; spare 100"),
    ("dact", "tile 208 x 128; heights fitted; order band 3, col, group, row"),
    ("dw1", ""),
    ("dw2", "tile 64 x 128; cluster 2; order col, band 2, row, group"),
]


@pytest.fixture
def tiles_of(capfd):
    """Each tile as (group, first row, end row, first column, end column)."""

    def tiles_of(kernel, schedule, *options, file="elu.gt"):
        shape = ["--sizes", ",".join(map(str, SIZES)), "--n", str(WIDTH), "--k", str(WIDTH), "--kernel", kernel]
        options += ("--schedule", schedule) if schedule else ()
        status = _native.main(["grouptile", "schedule", str(EXAMPLES / file), *shape, *options])
        printed = capfd.readouterr()
        assert status == 0, printed.err
        lines = re.findall(r"# +(\d+) +group +(\d+) +rows +(\d+)\.\.(\d+) +cols +(\d+)\.\.(\d+)", printed.out)
        assert [int(line[0]) for line in lines] == list(range(len(lines)))
        assert lines
        return [tuple(map(int, line[1:])) for line in lines]

    return tiles_of


def assert_each_element_once(tiles, kernel):
    if kernel.startswith("dw"):
        expected = torch.ones(len(SIZES), WIDTH, WIDTH, dtype=torch.int8)
    else:
        owner = torch.repeat_interleave(torch.tensor(SIZES))
        expected = (owner == torch.arange(len(SIZES))[:, None])[:, :, None].expand(-1, -1, WIDTH).to(torch.int8)
    covered = torch.zeros_like(expected)
    for group, top, bottom, left, right in tiles:
        assert top < bottom <= covered.shape[1]
        assert left < right <= WIDTH
        covered[group, top:bottom, left:right] += 1
    assert (covered != expected).nonzero()[:1].tolist() == []


@pytest.mark.parametrize("rest", ["heights fixed; mix off", "heights fitted; mix on", "cluster 2"])
@pytest.mark.parametrize("kernel", ["fc1", "dw1"])
@pytest.mark.parametrize("order", ORDERS)
def test_each_tile_comes_once(order, kernel, rest, tiles_of):
    assert_each_element_once(tiles_of(kernel, f"tile 64 x 128; order {order}; {rest}", "--sms", "132"), kernel)


@pytest.mark.parametrize(("kernel", "schedule"), VARIANTS)
def test_each_tile_comes_once_under_other_schedules(kernel, schedule, tiles_of):
    assert_each_element_once(tiles_of(kernel, schedule, "--sms", "132"), kernel)


@pytest.mark.parametrize("order", ORDERS)
def test_tiles_follow_the_loop_nest(order, tiles_of):
    def counters(tile):
        group, top, _, left, _ = tile
        row = (top - sum(SIZES[:group])) // 64
        return [{"group": group, "band 2": row // 2, "row": row, "col": left}[loop] for loop in order.split(", ")]

    tiles = tiles_of("fc1", f"tile 64 x 128; heights fixed; mix off; cluster 1; order {order}", "--sms", "132")
    assert tiles == sorted(tiles, key=counters)


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "schedule"), [("fc1", f"tile 64 x 128; order {o}") for o in ORDERS] + VARIANTS)
def test_the_device_takes_the_printed_tiles(kernel, schedule, tiles_of):
    assert tiles_of(kernel, schedule, "--trace") == tiles_of(kernel, schedule)


@pytest.mark.gpu
def test_the_device_follows_the_schedule_in_a_file(tiles_of):
    assert tiles_of("fc1", "", "--trace", file="swiglu.gt") == tiles_of("fc1", "", file="swiglu.gt")
