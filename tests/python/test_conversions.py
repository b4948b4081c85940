"""Quantising and dequantising on the GPU, byte for byte against the CPU reference."""

import pytest
import torch
from test_formats import BLOCKS, BYTES, assert_same_bits, assert_same_numbers, landmarks, magnitudes, pinned, spread

import grouptile as gt

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("one_thread")]
every_format = pytest.mark.parametrize("format", BLOCKS)


def assert_as_on_the_cpu(x, format, view=lambda x: x, tensor_scale=None):
    given = tensor_scale.cuda() if isinstance(tensor_scale, torch.Tensor) else tensor_scale
    got = gt.quantize(view(x.cuda()), format, tensor_scale=given)
    expected = gt.quantize(view(x), format, tensor_scale=tensor_scale)
    assert got.values.is_cuda and got.shape == expected.shape
    for ours, theirs in zip(got.parts, expected.parts, strict=True):
        assert_same_bits(ours.cpu(), theirs)
    for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64):
        assert_same_numbers(gt.dequantize(got, dtype).cpu(), gt.dequantize(expected, dtype))


@every_format
def test_codes_ties_and_saturation_at_every_scale(format):
    x = pinned(landmarks(format), float(magnitudes(format)[-1]))
    for factor in (1, 1.9, 3, 2.0**-100, 1.3 * 2.0**-118, 2.0**-126, 2.0**-140, 1.1 * 2.0**118):
        assert_as_on_the_cpu(x * factor, format)


@every_format
def test_zeros_infinities_and_nans(format):
    for odd in (0.0, -0.0, torch.inf, -torch.inf, torch.nan):
        x = spread(3, 130, 288)
        x[0], x[1, 5], x[1, 7, :128], x[2, 129, 287] = 0, -0.0, 0, odd
        assert_as_on_the_cpu(x, format)


@every_format
def test_any_shape_and_strides(format):
    x = spread(2, 262, 300, binades=40).bfloat16()
    views = [
        lambda x: x[:, :256, :256].contiguous(),
        lambda x: x,
        lambda x: x.mT,
        lambda x: x[:, :256, :256].contiguous().mT,
        lambda x: x[1, 1:, 1:35],
        lambda x: x[:, ::2, ::3],
        lambda x: x[0, :1].expand(5, -1),
        lambda x: x.view(2, 2, 131, 300).transpose(0, 1),
        lambda x: x[:0],
        lambda x: x[:, :0],
        lambda x: x[:, :, :0],
    ]
    for view in views + ([] if format == "fp8_128x128" else [lambda x: x[0, 0]]):
        assert_as_on_the_cpu(x, format, view)


def test_half_precision_input():
    assert_as_on_the_cpu(spread(70, 264, binades=10).half(), "fp8_1x128")


def test_many_quotients_round_as_a_division_does():
    """The kernel has its own division. bf16 values land on ties often, and scales of 24 bits just miss them."""
    x = torch.randn(4096, 1024, generator=torch.Generator().manual_seed(0))
    assert_as_on_the_cpu(x.bfloat16(), "fp8_1x128")
    ties = pinned(landmarks("fp8_1x128"), 448.0)
    assert_as_on_the_cpu((ties * x[:24, :1, None].abs()).flatten(0, 1), "fp8_1x128")


@pytest.mark.parametrize("format", ["fp8_tensor", "nvfp4"])
def test_a_given_tensor_scale(format):
    x = spread(3, 20, 64)
    x[0, 0, 0] = torch.inf
    assert_as_on_the_cpu(x, format, tensor_scale=0.013)
    if format == "nvfp4":
        assert_as_on_the_cpu(x, format, tensor_scale=torch.tensor([0.1, 3.0, 1e-20]))
    for unusable in (0.0, -1.0, torch.inf, torch.nan):
        quantized = gt.quantize(x.cuda(), format, tensor_scale=torch.tensor(unusable, device="cuda"))
        assert gt.dequantize(quantized).isnan().all()


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_code_under_every_scale_dequantises(format):
    values = BYTES.expand(256, 256) if "fp4" in format else BYTES.view(torch.float8_e4m3fn).expand(256, 256)
    scales = BYTES[:, None].expand(256, {"mxfp8": 8, "mxfp4": 16, "nvfp4": 32}[format])
    scales, tensor_scale = (scales.view(torch.float8_e4m3fn), 0.3) if format == "nvfp4" else (scales, None)
    quantized = gt.Quantized(format, values, scales, tensor_scale)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        assert_same_numbers(gt.dequantize(quantized.to("cuda"), dtype).cpu(), gt.dequantize(quantized, dtype))
