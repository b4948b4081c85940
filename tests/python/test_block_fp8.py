"""Epilogues over block FP8. On Hopper their rows lie on the MMA's M axis, for which they have their own code."""

import pytest
import torch
from test_formats import assert_same_bits
from test_quantized_gemms import assert_equal, per_group, small, wide

import grouptile as gt

pytestmark = pytest.mark.usefixtures("one_thread")

# Tiles of one to four row blocks, whole and cut short.
SIZES, TAIL = [0, 1, 64, 65, 129, 193, 256, 0, 600], 3
END = sum(SIZES)


def operands(n, k, device):
    x = small("fp8_1x128", END + TAIL, k, device=device)
    w = small("fp8_128x128", len(SIZES), n, k, device=device, seed=1)
    return x, w, gt.offsets(SIZES, device), per_group(wide(x), wide(w), SIZES)


@pytest.mark.parametrize("schedule", ["reduce slots", "reduce atomic", "tile 192 x 128; cluster 1; buffers 2"])
def test_sums_onto_every_axis(schedule, device):
    sums = gt.Epilogue("""epilogue sums(acc[row, 2*col], bias[group, 2*col]) {
        let a, b = acc + bias
        out by_row[row]: f32          = sum(a - b)
        out by_col[group, 2*col]: f32 = sum((a, b))
        out by_group[group]: f32      = sum(a)
        out largest: f32              = amax(b)
    }""")
    for cols, k in [(192, 1200), (64, 64)]:
        x, w, offs, product = operands(2 * cols, k, device)
        bias = small(None, len(SIZES), 2 * cols, device=device)
        got = gt.grouped_linear(x, w, offs, sums(bias=bias), schedule=schedule)
        groups = [part + own for part, own in zip(product[:END].split(SIZES), bias)]
        a, b = torch.cat(groups).chunk(2, 1)
        assert_equal(got.by_row, torch.cat([(a - b).sum(1), a.new_zeros(TAIL)]))
        assert_equal(got.by_col, torch.stack([part.sum(0) for part in groups]))
        assert_equal(got.by_group, torch.stack([part[:, :cols].sum() for part in groups]))
        assert_equal(got.largest, b.max())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_inputs_of_every_shape_meet_their_own_elements(dtype, device):
    mixed = gt.Epilogue("""epilogue mixed(acc[row, col], each[row, col], by_row[row], by_col[col]) {
        out y[row, col]: f32 = acc * by_row + each * by_col
        out total[col]: f32  = sum(y)
    }""")
    for n in (328, 40):
        x, w, offs, product = operands(n, 640, device)
        shapes = {"each": product.shape, "by_row": [len(product)], "by_col": [n]}
        given = {name: small(None, *shape, device=device, seed=2).to(dtype) for name, shape in shapes.items()}
        got = gt.grouped_linear(x, w, offs, mixed(**given))
        expected = product * given["by_row"][:, None] + given["each"] * given["by_col"]
        expected[END:] = 0
        assert_equal(got.y, expected)
        assert_equal(got.total, expected.sum(0))


def test_random_numbers_are_those_of_any_other_gemm(device):
    drawn = gt.Epilogue("epilogue drawn(acc[row, col]) { out y[row, col]: f32 = where(uniform() < 0.5, acc, 0) }")
    x, w, offs, _ = operands(200, 128, device)
    plain = [gt.dequantize(each, torch.bfloat16) for each in (x, w)]
    assert torch.equal(gt.grouped_linear(x, w, offs, drawn, seed=1), gt.grouped_linear(*plain, offs, drawn, seed=1))


def near_ties(rows, cols):
    """Blocks of any magnitude, whose quotients are at most two float32 steps from halfway between two codes."""
    generator = torch.Generator().manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(low, high, shape, generator=generator, dtype=torch.int32)

    def nudged(values):
        return (values.view(torch.int32) + integers(-2, 3, *values.shape)).view(torch.float32)

    blocks = rows, cols // 128
    amax = nudged(448 * integers(32, 64, *blocks, 1) / 32 * torch.exp2(integers(-135, 118, *blocks, 1)))
    halfway = integers(1, 32, *blocks, 128) * torch.exp2(integers(-10, 4, *blocks, 128))
    values = nudged(amax / 448 * halfway).nan_to_num() * (1 - 2 * integers(0, 2, *blocks, 128))
    values[..., :1], values[..., 1], values[..., 2] = amax, 0.0, -0.0
    return values.roll(70, -1).flatten(1)


@pytest.mark.parametrize(("product", "output"), [("col", "col"), ("2*col", "col"), ("col", "2*col")])
def test_a_quantised_output_rounds_every_quotient_as_a_division_does(product, output, device):
    passed = gt.Epilogue(f"""epilogue passed(acc[row, {product}], v[row, {output}]) {{
        out q[row, {output}]: fp8_1x128 = v
    }}""")
    x, w, offs, _ = operands(384 * (2 if "2*" in product else 1), 32, device)
    v = near_ties(END + TAIL, 384 * (2 if "2*" in output else 1))
    v[END:] = 0
    with gt.record() as launches:
        got = gt.grouped_linear(x, w, offs, passed(v=v.to(device)))
    for ours, theirs in zip(got.parts, gt.quantize(v, "fp8_1x128").parts, strict=True):
        assert_same_bits(ours.cpu(), theirs)
    assert "quantize" not in [launch.kind for launch in launches]


@pytest.mark.gpu
@pytest.mark.hopper
def test_the_planned_schedule_of_a_tall_tile_can_be_given_back():
    x, w, offs, product = operands(256, 256, "cuda")
    wider = gt.Epilogue("epilogue wider(acc[row, col]) { out y[row, col]: f32 = acc }")
    schedule = "backend hopper; tile 256 x 128; heights fixed"
    assert_equal(gt.grouped_linear(x, w, offs, wider, schedule=schedule), product)
