"""NVFP4 as Model Optimizer and compressed-tensors store it, with a global scale for each of gate and up."""

import re

import pytest
import torch
from test_formats import E4M3, assert_same_bits, by_torchao, exactly, spread
from test_quantized_gemms import PAIRS, PRODUCT, ROWS, SIZES, assert_equal, per_group, small, wide

import grouptile as gt
from layers import assert_near, plain_moe, with_gradients

pytestmark = pytest.mark.usefixtures("one_thread")
EXPERTS, HIDDEN, FFN = 3, 96, 64
# Each writer's constructor, and the global scale that it stores for a matrix with a given largest magnitude.
WRITERS = {
    "modelopt": (gt.Quantized.from_modelopt, lambda amax: amax / (6 * 448)),
    "compressed-tensors": (gt.Quantized.from_compressed_tensors, lambda amax: (6 * 448 / amax).reshape(1)),
}
every_writer = pytest.mark.parametrize("writer", WRITERS)


def written(writer, matrix):
    """The three tensors that a checkpoint has for one matrix, and the numbers that they stand for."""
    quantized = by_torchao(matrix.contiguous(), "nvfp4")
    return (quantized.values, quantized.scales, WRITERS[writer][1](matrix.abs().max())), exactly(quantized)


def stacked(writer, n, k, factor):
    """The same for every expert. Each has another magnitude."""
    matrices = spread(EXPERTS, n, k, binades=1) * factor * torch.tensor([1, 0.3, 2.1])[:, None, None]
    parts, numbers = zip(*(written(writer, matrix) for matrix in matrices))
    return [torch.stack(each) for each in zip(*parts)], torch.stack(numbers)


def gate_and_up(writer):
    (gate, of_gate), (up, of_up) = (stacked(writer, FFN, HIDDEN, factor) for factor in (0.1, -0.37))
    parts = [torch.cat(pair, 1) for pair in zip(gate[:2], up[:2])]
    return [*parts, torch.column_stack([gate[2], up[2]])], torch.cat([of_gate, of_up], 1)


@every_writer
def test_a_matrix_a_stack_and_joined_halves_are_wrapped_without_a_copy(writer, device):
    for parts, numbers in (written(writer, spread(8, 32)), stacked(writer, 8, 32, 0.02), gate_and_up(writer)):
        parts = [part.to(device) for part in parts]
        w = WRITERS[writer][0](*parts)
        assert (w.values.data_ptr(), w.scales.data_ptr()) == (parts[0].data_ptr(), parts[1].data_ptr())
        # A divisor is rounded up to three times: by its writer's division, which takes two steps, and by ours.
        torch.testing.assert_close(wide(w).cpu(), numbers, rtol=0 if writer == "modelopt" else 4 * 2**-24, atol=0)


@every_writer
def test_a_layer_gives_the_outputs_and_gradients_of_the_weights_that_it_stands_for(writer, device):
    (w1, plain1), (w2, plain2) = gate_and_up(writer), stacked(writer, HIDDEN, FFN, 0.1)
    w1, w2 = (WRITERS[writer][0](*parts).to(device) for parts in (w1, w2))
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    tokens, weights = (spread(20, k, binades=1).to(device, dtype).requires_grad_() for k in (HIDDEN, 2))
    ids = torch.arange(40, device=device).view(20, 2) % EXPERTS
    ours = gt.moe(tokens, w1, w2, ids, weights, gt.swiglu)
    plain = plain_moe(tokens, plain1.to(device), plain2.to(device), ids, weights)
    assert_near(*(with_gradients(y, [tokens, weights]) for y in (ours, plain)))


def with_halves(n, k, device):
    """Weights whose products are exact, with different scales in the halves of each matrix."""
    w = small("nvfp4", len(SIZES), n, k, device=device, seed=1)
    seconds = w.tensor_scale * torch.tensor([2, 4, 0.5, 2, 0.25, 0.5, 2], device=device)
    return gt.Quantized("nvfp4", w.values, w.scales, torch.stack([w.tensor_scale, seconds]).T)


def halves_apart(w):
    """What `with_halves` stands for, from the format with one scale for each matrix."""
    parts = zip(w.values.chunk(2, 1), w.scales.chunk(2, 1), w.tensor_scale.T)
    return torch.cat([wide(gt.Quantized("nvfp4", *half)) for half in parts], 1)


@pytest.mark.parametrize("of_x", [None, "nvfp4"])
@pytest.mark.parametrize("n", [2, 200, 384])
def test_each_column_takes_the_scale_of_its_half(of_x, n, device):
    x, w, offs = small(of_x, ROWS, 96, device=device), with_halves(n, 96, device), gt.offsets(SIZES, device)
    assert_same_bits(wide(w), halves_apart(w))
    product = per_group(wide(x), halves_apart(w))
    assert_equal(gt.grouped_linear(x, w, offs, PRODUCT), product)
    for pairs, block in [("halves", n // 2), ("interleave:1", 1)]:
        swapped = product.unflatten(1, (-1, 2, block)).flip(2).flatten(1)
        assert_equal(gt.grouped_linear(x, w, offs, PAIRS, pairs=pairs), swapped)


@pytest.mark.parametrize("of_x", [None, "nvfp4"])
@pytest.mark.parametrize("n", [128, 384])
def test_read_transposed_the_scale_changes_halfway_along_the_sum(of_x, n, device):
    x, w = small(of_x, ROWS, n, device=device), with_halves(n, 208, device)
    got = gt.grouped_linear(x, w.mT, gt.offsets(SIZES, device), PRODUCT)
    assert_equal(got, per_group(wide(x), halves_apart(w).mT))


@pytest.mark.gpu
def test_the_gpu_refuses_to_change_the_scale_inside_a_k_tile():
    x, w = small(None, ROWS, 96, device="cuda"), with_halves(96, 64, "cuda")
    with pytest.raises(ValueError, match="each half of 96 rows; expected halves of a multiple of 64 rows"):
        gt.grouped_linear(x, w.mT, gt.offsets(SIZES, "cuda"))


VALUES, SCALES = torch.zeros(3, 4, 8, dtype=torch.uint8), torch.zeros(3, 4, 1, dtype=E4M3)
MISTAKES = {
    "`weight_scale_2` has shape [3, 4]; expected one number, or [3] with one for each matrix, or [3, 2] for gate": (
        lambda: gt.Quantized.from_modelopt(VALUES, SCALES, torch.ones(3, 4))
    ),
    "`weight_global_scale` holds 0.0; expected finite positive numbers": lambda: gt.Quantized.from_compressed_tensors(
        VALUES, SCALES, torch.arange(3.0)
    ),
    "`scales` has shape [3, 1, 4]; expected [3, 8, 1]": lambda: gt.Quantized.from_modelopt(
        VALUES.mT, SCALES.mT, torch.ones(3)
    ),
    "each half of the rows of [3, 3, 16]; expected an even number of rows": lambda: gt.Quantized.from_modelopt(
        VALUES[:, :3], SCALES[:, :3], torch.ones(3, 2)
    ),
    "`x` has a tensor scale for each half of its rows": lambda: gt.grouped_linear(
        gt.Quantized("nvfp4", VALUES[0], SCALES[0], torch.ones(2)), torch.ones(1, 4, 16).bfloat16(), gt.offsets([4])
    ),
    "`tensor_scale` has shape [3, 2]; expected [], or [3]": lambda: gt.quantize(
        torch.ones(3, 4, 16), "nvfp4", tensor_scale=torch.ones(3, 2)
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises(ValueError, match=re.escape(message)):
        MISTAKES[message]()
