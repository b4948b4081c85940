"""Awkward sizes, values and memory, forward and backward."""

import math

import pytest
import torch
from activations import ACTIVATIONS, PLAIN, SRELU, STATISTICS, SWIGLU
from oracle import assert_all_near, assert_same_bits
from problems import RAGGED, Apply, Linear, Mlp, transposed

import grouptile as gt

SIZES = {
    "empty_first": [0, 40, 9],
    "empty_last": [40, 9, 0],
    "empty_between": [40, 0, 9],
    "many_empty_in_a_row": [3, *[0] * 70, 200, *[0] * 40],
    "all_empty": [0, 0, 0],
    "one_group": [300],
    "one_row": [1],
    "odd": [1, 7, 17, 193],
    "whole_tiles": [128, 192, 256],
}
CALLS = {"plain": (Linear, PLAIN), "linear": (Linear, SWIGLU), "apply": (Apply, SWIGLU), "mlp": (Mlp, SWIGLU)}


@pytest.fixture(params=CALLS)
def make(request, device):
    kind, formula = CALLS[request.param]
    return lambda *sizes, **options: kind(formula, device, *sizes, **options)


def replace_all(problem, change):
    problem.tensors = {name: change(tensor) for name, tensor in problem.tensors.items()}
    problem.seeds = {name: change(seed) for name, seed in problem.seeds.items()}


@pytest.mark.parametrize("tail", [0, 300])
@pytest.mark.parametrize("sizes", SIZES)
def test_group_sizes(sizes, tail, make):
    make(SIZES[sizes], tail=tail, k=24, cols=40).check()


def test_4096_groups(make):
    sizes = torch.randint(0, 3, [4096], generator=torch.Generator().manual_seed(0)).tolist()
    make(sizes, k=8, cols=8).check()


@pytest.mark.parametrize(("k", "cols"), [(2880, 8), (8, 2880), (1856, 100), (100, 1856), (100, 100), (1, 1), (7, 129)])
def test_widths(k, cols, make):
    make([17, 0, 40], k=k, cols=cols).check()


@pytest.mark.gpu
@pytest.mark.parametrize(("k", "cols"), [(2880, 1856), (1856, 2880)])
def test_wide_both_ways(k, cols):
    Linear(SRELU, "cuda", [193, 7], k=k, cols=cols).check()


def test_nan_past_the_last_group_reaches_nothing(make):
    problem = make(tail=70)
    expected = problem.expected()
    for name, tensor in (problem.tensors | problem.seeds).items():
        if problem.along(name) == "row":
            tensor[-70:] = math.nan
    assert_all_near(problem.run(), expected)


@pytest.mark.parametrize("name", ["dyt", "statistics"])
def test_nan_past_the_last_group_reaches_no_sum_over_all_rows(name, device):
    problem = Linear(ACTIVATIONS[name], device, tail=70)
    problem.tensors["x"][-70:] = problem.seeds["h"][-70:] = math.nan
    problem.check()


@pytest.mark.parametrize("spared", [1, 3, 5, 7])
def test_nan_in_every_other_group_reaches_nothing(spared, make):
    problem, start = make(), sum(RAGGED[:spared])
    parts = {"row": slice(start, start + RAGGED[spared]), "group": slice(spared, spared + 1)}
    own = {axis: lambda tensor, part=part: tensor[part] for axis, part in parts.items()}
    expected = problem.remade([RAGGED[spared]], **own).expected()
    for name, tensor in (problem.tensors | problem.seeds).items():
        part = parts[problem.along(name)]
        tensor[: part.start] = tensor[part.stop :] = math.nan
    assert_all_near(problem.mapped(problem.run(), **own), expected)


def poison(device):
    """Makes the memory that `torch.empty` hands out next hold NaN, in every floating-point type."""
    if device == "cpu":
        torch.use_deterministic_algorithms(True)
    else:
        torch.cuda.empty_cache()
        blocks = [torch.full([size], 255, dtype=torch.uint8, device=device) for size in [2**25] + [2**20] * 16]
        reserved = torch.cuda.memory_reserved()
        # The holes between live tensors are full once the allocator has to grow.
        for size in [2**20, 2**16, 2**12, 2**9]:
            while torch.cuda.memory_reserved() == reserved:
                blocks.append(torch.full([size], 255, dtype=torch.uint8, device=device))
            blocks.pop()
            torch.cuda.empty_cache()
        blocks.clear()
    assert torch.empty(2**15, device=device).isnan().all()


@pytest.mark.parametrize("deterministic", [True, False], ids=["slots", "atomic"])
@pytest.mark.parametrize("sizes", [RAGGED, [0, 0]], ids=["ragged", "all_empty"])
@pytest.mark.parametrize(
    ("kind", "formula"), [(Mlp, SWIGLU), (Linear, STATISTICS), (Apply, SWIGLU)], ids=["mlp", "linear", "apply"]
)
def test_every_element_is_written(kind, formula, sizes, deterministic, device):
    problem = kind(formula, device, sizes, tail=300)
    expected = problem.expected()
    poison(device)
    outputs, leaves = problem.forward(deterministic=deterministic)
    poison(device)
    assert_all_near(outputs | problem.backward(outputs, leaves), expected)


def after_filler(count):
    def pad(tensor):
        whole = tensor.new_ones(count + len(tensor), *tensor.shape[1:])
        whole[count:] = tensor
        return whole

    return pad


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements():
    """In x, then in the output, then in w. A small problem follows filler, and must come out as it does alone."""
    for k, cols, rows, groups in [(2048, 8, 2**20, 4), (8, 2048, 2**20, 4), (2048, 2048, 512, 512)]:
        small = Linear(SRELU, "cuda", [193], k=k, cols=cols)
        large = small.remade([rows // groups] * groups + [193], row=after_filler(rows), group=after_filler(groups))
        got = large.run()
        assert max(tensor.numel() for tensor in got.values()) > 2**31
        last = large.mapped(got, row=lambda t, start=rows: t[start:].cpu(), group=lambda t: t[-1:].cpu())
        del large, got
        torch.cuda.empty_cache()
        assert_all_near(last, small.expected())


def test_an_expanded_gradient(make):
    problem = make()
    problem.seeds = {name: seed.new_ones(()).expand_as(seed) for name, seed in problem.seeds.items()}
    problem.check()


def test_weights_shared_by_expansion(device):
    problem = Linear(SWIGLU, device)
    problem.tensors["w"] = problem.tensors["w"][:1].expand_as(problem.tensors["w"])
    problem.check()


@pytest.mark.parametrize("margin", [8, 3])
def test_slices_of_larger_tensors(margin, make):
    def sliced(tensor):
        larger = tensor.new_full([extent + 2 * margin for extent in tensor.shape], math.nan)
        return larger[(slice(margin, -margin),) * tensor.ndim].copy_(tensor)

    problem = make()
    replace_all(problem, sliced)
    problem.check()


def test_tensors_at_odd_addresses_in_a_flat_buffer(make):
    problem = make()
    replace_all(problem, lambda t: t.new_full([t.numel() + 2], math.nan)[1:-1].view_as(t).copy_(t))
    assert all(tensor.data_ptr() % 16 for tensor in problem.tensors.values())
    problem.check()


def test_column_major_tensors(make):
    problem = make()
    replace_all(problem, lambda tensor: transposed(tensor) if tensor.ndim == 2 else tensor)
    problem.check()


@pytest.mark.parametrize("form", ["int64", "on_the_cpu", "int64_on_the_cpu", "strided"])
def test_other_forms_of_offsets(form, make):
    problem = make()
    expected, offs = problem.run(), problem.offs
    strided = offs.repeat_interleave(2)[::2]
    forms = {"int64": offs.long(), "on_the_cpu": offs.cpu(), "int64_on_the_cpu": offs.long().cpu(), "strided": strided}
    problem.offs = forms[form]
    assert_same_bits(problem.run(), expected)


def test_offsets_are_each_groups_end(device):
    offs = gt.offsets(torch.tensor([5, 0, 300], device=device))
    assert (offs.tolist(), offs.dtype, offs.device.type) == ([5, 5, 305], torch.int32, device)
    assert gt.offsets([5, 0, 300]).tolist() == [5, 5, 305]


def test_inputs_are_left_as_they_were(make):
    problem = make()
    before = {name: tensor.clone() for name, tensor in (problem.tensors | problem.seeds).items()}
    problem.run()
    assert_same_bits(problem.tensors | problem.seeds, before)
