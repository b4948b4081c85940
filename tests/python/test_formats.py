"""The FP8, MX and NVFP4 formats, byte for byte against torchao, transformers and PyTorch's casts."""

import copy
import dataclasses
import math
import re

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import pad

import grouptile as gt

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
BYTES = torch.arange(256, dtype=torch.uint8)

# The rows and columns that share a scale. `None` is all of them.
FP8_BLOCKS = {"fp8_tensor": (None, None), "fp8_row": (1, None), "fp8_1x128": (1, 128), "fp8_128x128": (128, 128)}
BLOCKS = FP8_BLOCKS | {"mxfp8": (1, 32), "mxfp4": (1, 32), "nvfp4": (1, 16)}
pytestmark = pytest.mark.usefixtures("one_thread")
every_format = pytest.mark.parametrize("format", BLOCKS)


def assert_same_bits(got, expected):
    assert got.shape == expected.shape
    got, expected = (tensor.contiguous().reshape(-1).view(torch.uint8) for tensor in (got, expected))
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def assert_same_numbers(got, expected):
    assert torch.equal(got.isnan(), expected.isnan())
    assert_same_bits(got[~got.isnan()], expected[~got.isnan()])


def assert_same_parts(got, expected):
    assert_same_bits(got.values, expected.values)
    assert_same_bits(got.scales, expected.scales)


def spread(*shape, binades=12):
    """Normal numbers, with a magnitude of its own for each row and each column."""
    generator = torch.Generator().manual_seed(0)
    rows, cols = (
        torch.randint(-binades, binades, size, generator=generator) for size in [(*shape[:-1], 1), shape[-1:]]
    )
    return torch.randn(shape, generator=generator) * torch.exp2(rows + cols // 4)


def magnitudes(format):
    return torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]) if "fp4" in format else BYTES[:127].view(E4M3).float()


def landmarks(format):
    """Every code and every tie, with the floats on both sides of each, in both signs, up to the largest code."""
    codes = magnitudes(format)
    points = torch.cat([codes, (codes[1:] + codes[:-1]) / 2])
    points = torch.cat([points, points.nextafter(codes[0]), points.nextafter(codes[-1])])
    return torch.cat([points, -points])


def pinned(points, amax):
    """Each point in a row of 128, beside the `amax` that fixes its block's scale."""
    return pad(torch.stack([points, torch.full_like(points, amax)], dim=1), (0, 126))


def by_torchao(x, format, tensor_scale=None):
    """Quantises a matrix of whole blocks. torchao takes seconds to import, so only the tests that use it do."""
    from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor
    from torchao.quantization import quant_primitives

    x = x.float()
    if format == "nvfp4":
        if tensor_scale is None:
            tensor_scale = nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
        scales, values = nvfp4_tensor.nvfp4_quantize(x, 16, tensor_scale)
    elif format in FP8_BLOCKS:
        block = [side or extent for side, extent in zip(BLOCKS[format], x.shape)]
        scales = quant_primitives._choose_scale_float8(x, block)
        values = quant_primitives._quantize_affine_float8(x, scales)
        scales = scales.reshape(()) if format == "fp8_tensor" else scales
    else:
        scales, values = mx_tensor.to_mx(x, E4M3 if format == "mxfp8" else torch.float4_e2m1fn_x2, 32)
    return gt.Quantized(format, values, scales, tensor_scale)


def exactly(quantized):
    """What a matrix stands for, in float64, by PyTorch's casts and torchao's reading of e2m1."""
    from torchao.prototype.mx_formats.kernels import f4_unpacked_to_f32, unpack_uint4

    values, scales = quantized.values, torch.atleast_2d(quantized.scales).double()
    values = f4_unpacked_to_f32(unpack_uint4(values)) if "fp4" in quantized.format else values
    for dim, (side, extent) in enumerate(zip(BLOCKS[quantized.format], values.shape)):
        scales = scales.repeat_interleave(side or extent, dim).narrow(dim, 0, extent)
    return values.double() * scales * (1 if quantized.tensor_scale is None else quantized.tensor_scale.double())


def assert_as_torchao(x, format, tensor_scale=None):
    got, expected = gt.quantize(x, format, tensor_scale=tensor_scale), by_torchao(x, format, tensor_scale)
    assert got.shape == x.shape
    assert_same_parts(got, expected)
    if format == "nvfp4":
        assert_same_bits(got.tensor_scale, expected.tensor_scale)
    return got


@every_format
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_random_matrices(format, dtype):
    quantized = assert_as_torchao(spread(256, 384, binades=10 if dtype == torch.float16 else 40).to(dtype), format)
    for result in [torch.float64, torch.float32]:
        assert_same_bits(gt.dequantize(quantized, result), exactly(quantized).to(result))


@every_format
@pytest.mark.parametrize("factor", [1, 2**-20, 3, 0.37])
def test_every_code_tie_and_subnormal(format, factor):
    points, largest = landmarks(format), magnitudes(format)[-1]
    points = pad(points, (0, -len(points) % 128))
    quantized = assert_as_torchao(pinned(points, largest) * factor, format)
    if factor == 1 and "fp8" in format:
        assert_same_bits(quantized.values[:, 0], points.to(E4M3))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_mx_saturates_below_the_next_power_of_two(format):
    largest = magnitudes(format)[-1].item()
    x = pinned(torch.linspace(largest, 2 ** math.ceil(math.log2(largest)), 129)[:-1], -largest)
    assert (gt.dequantize(assert_as_torchao(x, format))[:, 0] == largest).all()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4"])
def test_every_mx_scale(format):
    emax = int(math.log2(magnitudes(format)[-1]))
    powers = torch.exp2(torch.arange(-126.0 + emax, 128))
    x = torch.cat([powers, powers[1:].nextafter(torch.tensor(0.0))])[:, None] * torch.linspace(-1, 1, 32)
    assert assert_as_torchao(x, format).scales.view(torch.uint8).unique().tolist() == list(range(1, 255 - emax))


def test_the_least_mx_scale_is_a_subnormal_float():
    """torchao stores 2^-127 but divides by 2^-126, so this follows the specification alone."""
    x = pinned(landmarks("mxfp8"), 448) * 2.0**-100 * 2.0**-27
    quantized = gt.quantize(x, "mxfp8")
    assert not quantized.scales.view(torch.uint8).any()
    assert_same_bits(quantized.values, (x.double() * 2.0**127).float().to(E4M3))


@pytest.mark.parametrize("tensor_scale", [1, 0.013, 2**-120, 1e30])
def test_every_nvfp4_scale_under_a_given_tensor_scale(tensor_scale):
    amaxes = torch.cat([landmarks("mxfp8"), torch.tensor([464, 500, 1e5])]) * 6 * tensor_scale
    x = amaxes[:, None] * torch.linspace(-1, 1, 16)
    quantized = assert_as_torchao(x, "nvfp4", torch.tensor(tensor_scale, dtype=torch.float32))
    assert quantized.scales.view(torch.uint8).unique().tolist() == list(range(8, 127))
    assert_same_parts(gt.quantize(x, "nvfp4", tensor_scale=tensor_scale), quantized)


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_byte_under_every_scale(format):
    blocks = 256 * (2 if "fp4" in format else 1) // BLOCKS[format][1]
    scales = BYTES[:, None].expand(256, blocks).view(E4M3 if format == "nvfp4" else E8M0)
    values = BYTES.repeat(256, 1).view(E4M3 if format == "mxfp8" else torch.float4_e2m1fn_x2)
    quantized = gt.Quantized(format, values, scales, 0.5 if format == "nvfp4" else None)
    for dtype in [torch.float64, torch.float32, torch.bfloat16, torch.float16]:
        assert_same_numbers(gt.dequantize(quantized, dtype), exactly(quantized).to(dtype))


@every_format
def test_zeros(format):
    x = torch.tensor([0.0, -0.0]).repeat(128, 64)
    quantized = gt.quantize(x, format)
    assert_same_bits(gt.dequantize(quantized), x)
    if format in FP8_BLOCKS:  # torchao divides 0 by 0
        assert (quantized.scales == 1).all()
    else:
        x[0, 0] = 1
        assert_as_torchao(x, format)


@every_format
@pytest.mark.parametrize("magnitude", [2**-149, 2**-130, 2**-118, torch.finfo(torch.float32).max])
def test_finite_values_stay_finite(format, magnitude):
    x = torch.tensor([[magnitude, -magnitude, 0, 0]])
    back = gt.dequantize(gt.quantize(x, format))
    assert back.isfinite().all() and ((back - x).abs() <= x.abs()).all()


@every_format
@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, -math.nan])
def test_an_infinity_or_nan_makes_its_block_nan(format, bad):
    x, expected = spread(130, 258), torch.zeros(130, 258, dtype=torch.bool)
    x[0, 5] = bad
    rows, cols = BLOCKS[format]
    expected[:rows, :cols] = True
    quantized = gt.quantize(x, format, tensor_scale=1 if format == "nvfp4" else None)
    assert torch.equal(gt.dequantize(quantized).isnan(), expected)
    assert torch.equal(exactly(quantized).isnan(), expected)


def test_a_computed_tensor_scale_spreads_nan():
    x = spread(4, 32)
    x[1, 1] = math.inf
    assert gt.dequantize(gt.quantize(x, "nvfp4")).isnan().all()


@every_format
def test_short_blocks_are_as_if_padded_with_zeros(format):
    x = spread(130, 138)
    got, padded = gt.quantize(x, format), by_torchao(pad(x, (0, 118, 0, 126)), format)
    for part, whole in [(got.values, padded.values), (got.scales, padded.scales)]:
        assert_same_bits(part, whole[tuple(map(slice, part.shape))])
    assert_same_bits(gt.dequantize(got), exactly(padded)[:130, :138].float())


@pytest.mark.parametrize("format", [format for format in BLOCKS if format != "fp8_tensor"])
def test_a_stack_is_its_matrices(format):
    x = spread(3, 130, 138)
    given = torch.tensor([0.5, 3, 70]) if format == "nvfp4" else None
    stack = gt.quantize(x, format, tensor_scale=given)
    for at, back in enumerate(gt.dequantize(stack)):
        alone = gt.quantize(x[at], format, tensor_scale=None if given is None else given[at])
        assert_same_bits(stack.values[at], alone.values)
        assert_same_bits(stack.scales[at], alone.scales)
        assert_same_bits(back, gt.dequantize(alone))


@every_format
def test_any_layout_and_empty_tensors(format):
    x = spread(2, 40, 70).requires_grad_()
    for view in [x.mT, x[:, 1::3, 2:], x[:1].expand(3, -1, -1), x[:0], x[:, :0], x[..., :0]]:
        quantized = gt.quantize(view, format)
        assert_same_parts(quantized, gt.quantize(view.contiguous(), format))
        assert gt.dequantize(quantized).shape == view.shape


def test_a_gpt_oss_checkpoint_is_wrapped_without_a_copy():
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (2, 6, 90, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(100, 150, (2, 6, 90), dtype=torch.uint8, generator=generator)
    quantized = gt.Quantized("mxfp4", blocks, scales)
    assert quantized.shape == (2, 6, 2880)
    assert (quantized.values.data_ptr(), quantized.scales.data_ptr()) == (blocks.data_ptr(), scales.data_ptr())
    assert_same_bits(gt.dequantize(quantized, torch.bfloat16).mT, convert_moe_packed_tensors(blocks, scales))


def test_a_deepseek_checkpoint_reads_as_in_transformers():
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    weight, weight_scale_inv = spread(256, 384, binades=4).to(E4M3), spread(2, 3).abs()
    expected = Fp8Dequantize(None)._dequantize_one(weight, weight_scale_inv, torch.float32)
    assert_same_bits(gt.dequantize(gt.Quantized("fp8_128x128", weight, weight_scale_inv)), expected)


@every_format
def test_the_holder_moves_and_copies(format, device):
    quantized = gt.quantize(spread(4, 64), format)
    assert quantized.to("meta").shape == (4, 64)
    for other in [quantized.to(device).to("cpu"), copy.deepcopy(quantized), dataclasses.replace(quantized)]:
        assert_same_bits(gt.dequantize(other), gt.dequantize(quantized))


def test_tensors_without_memory_are_refused():
    with pytest.raises(ValueError, match="`x` is on meta; expected the CPU or a CUDA device"):
        gt.quantize(torch.ones(4, 64, device="meta"), "mxfp4")
    with pytest.raises(ValueError, match="`quantized` is on meta; expected the CPU or a CUDA device"):
        gt.dequantize(gt.quantize(torch.ones(4, 64), "mxfp4").to("meta"))


def zeros(*shape, dtype=torch.uint8):
    return torch.zeros(shape, dtype=dtype)


def without_storage(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


X = torch.ones(4, 64)
VALUE_MISTAKES = {
    "unknown format `mxpf4`; did you mean `mxfp4`?": lambda: gt.quantize(X, "mxpf4"),
    "`x` has shape []; expected [..., k]": lambda: gt.quantize(X[0, 0], "fp8_tensor"),
    "`x` has shape [64]; expected [..., n, k]": lambda: gt.quantize(X[0], "fp8_128x128"),
    "`x` has shape [4, 63]; expected an even last dimension": lambda: gt.quantize(X[:, 1:], "mxfp4"),
    "`x` needs 1024 bytes, but its storage has 0": lambda: gt.quantize(without_storage(X.clone()), "mxfp4"),
    "not enough memory": lambda: gt.quantize(X[0].expand(2**56, 64), "mxfp4"),
    "`tensor_scale` is given, but mxfp4 has none": lambda: gt.quantize(X, "mxfp4", tensor_scale=1),
    "`tensor_scale` holds 0.0; expected a finite": lambda: gt.quantize(X, "nvfp4", tensor_scale=0),
    "`tensor_scale` holds NaN; expected a finite": lambda: gt.quantize(X, "nvfp4", tensor_scale=math.nan),
    "`tensor_scale` has shape [64]; expected [], or [1]": lambda: gt.quantize(X[None], "nvfp4", tensor_scale=X[0]),
    "`tensor_scale` is missing": lambda: gt.Quantized("nvfp4", zeros(4, 32), zeros(4, 4, dtype=E4M3)),
    "`scales` has shape [4, 4]; expected [4, 2], as mxfp4 has one for each block of 1 x 32 of [4, 64]": lambda: (
        gt.Quantized("mxfp4", zeros(4, 32), zeros(4, 4))
    ),
    "`scales` has shape [4]; expected [4, 1]": lambda: gt.Quantized("fp8_row", X.to(E4M3), X[:, 0]),
    "with 8 bytes for each of `scales`; expected 16": lambda: gt.Quantized("mxfp4", zeros(4, 2, 8), zeros(4, 2)),
    "`scales` is on meta; expected cpu": lambda: gt.Quantized("mxfp4", zeros(4, 32), zeros(4, 2).to("meta")),
}
TYPE_MISTAKES = {
    "`x` is a list; expected a tensor": lambda: gt.quantize([1.0], "mxfp8"),
    "`x` has type torch.float64; expected bf16, f16 or f32": lambda: gt.quantize(X.double(), "mxfp8"),
    "`x` is sparse": lambda: gt.quantize(X.to_sparse(), "mxfp8"),
    "`values` is sparse": lambda: gt.Quantized("mxfp4", zeros(4, 32).to_sparse(), zeros(4, 2)),
    "`x` involves a tensor subclass": lambda: gt.quantize(FakeTensorMode().from_tensor(X), "mxfp8"),
    "`format` is a dtype; expected a name": lambda: gt.quantize(X, E4M3),
    "`values` has type torch.float32; expected torch.float8_e4m3fn": lambda: gt.Quantized("mxfp8", X, zeros(4, 2)),
    "`scales` has type torch.float32; expected torch.float8_e8m0fnu or torch.uint8": lambda: gt.Quantized(
        "mxfp4", zeros(4, 32), X[:, :2]
    ),
    "`tensor_scale` has type torch.uint8; expected torch.float32": lambda: gt.quantize(
        X, "nvfp4", tensor_scale=zeros()
    ),
    "`quantized` is a Tensor; expected a gt.Quantized": lambda: gt.dequantize(X),
    "`dtype` is torch.int32; expected": lambda: gt.dequantize(gt.quantize(X, "mxfp8"), torch.int32),
}


@pytest.mark.parametrize("message", VALUE_MISTAKES | TYPE_MISTAKES)
def test_mistakes(message):
    with pytest.raises(ValueError if message in VALUE_MISTAKES else TypeError, match=re.escape(message)):
        (VALUE_MISTAKES | TYPE_MISTAKES)[message]()
