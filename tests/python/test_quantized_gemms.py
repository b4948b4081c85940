"""GEMMs on quantised operands against float64, and quantised outputs against `quantize`."""

import card
import pytest
import recipes
import torch
from test_formats import BLOCKS, BYTES, assert_same_bits, assert_same_numbers, spread
from torch.nn.functional import pad

import grouptile as gt

pytestmark = pytest.mark.usefixtures("one_thread")
PRODUCT = gt.Epilogue("epilogue product(acc[row, col]) { out y[row, col]: f32 = acc }")
PAIRS = gt.Epilogue("epilogue pairs(acc[row, 2*col]) { let a, b = acc; out y[row, 2*col]: f32 = (b, a) }")
SIZES, TAIL = [0, 1, 131, 0, 17, 300, 128], 5
ROWS = sum(SIZES) + TAIL
PRECISIONS = ["fp8_block", "mxfp8", "mxfp4", "nvfp4"]
FORMATS = [
    ("fp8_1x128", "fp8_128x128"),
    ("fp8_row", "fp8_row"),
    ("fp8_tensor", "fp8_tensor"),
    (None, "mxfp8"),
    (None, "mxfp4"),
    (None, "nvfp4"),
    ("mxfp8", None),
    ("mxfp8", "mxfp8"),
    ("mxfp4", "mxfp4"),
    ("nvfp4", "nvfp4"),
]


def small(format, *shape, device, seed=0):
    """Codes and scales with so few bits that no sum of their products is rounded."""
    generator = torch.Generator().manual_seed(seed)

    def integers(low, high, shape):
        return torch.randint(low, high, shape, generator=generator)

    if format is None:
        return integers(-3, 4, shape).to(device, torch.bfloat16)
    like = gt.quantize(torch.zeros(shape), format)
    values = integers(0, 256, like.values.shape) if "fp4" in format else integers(-3, 4, shape)
    scales = torch.exp2(integers(-1, 2, like.scales.shape)).to(like.scales.dtype)
    tensor_scale = torch.exp2(integers(-2, 3, shape[:-2])) if format == "nvfp4" else None
    return gt.Quantized(format, values.to(like.values.dtype), scales, tensor_scale).to(device)


def wide(operand):
    return gt.dequantize(operand, torch.float64) if isinstance(operand, gt.Quantized) else operand.double()


def per_group(x, w, sizes=SIZES):
    parts = [rows @ matrix.T for rows, matrix in zip(x[: sum(sizes)].split(sizes), w)]
    return pad(torch.cat(parts), (0, 0, 0, len(x) - sum(sizes)))


def assert_equal(got, expected):
    torch.testing.assert_close(got.double(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("of_x", "of_w"), FORMATS)
def test_sums_that_need_no_rounding_are_exact(of_x, of_w, device):
    offs = gt.offsets(SIZES, device)
    for n, k in [(640, 384), (200, 418), (3, 2), (72, 0), (0, 32)]:
        x, w = small(of_x, ROWS, k, device=device), small(of_w, len(SIZES), n, k, device=device, seed=1)
        assert_equal(gt.grouped_linear(x, w, offs, PRODUCT), per_group(wide(x), wide(w)))


@pytest.mark.parametrize(("of_x", "of_w"), [FORMATS[0], FORMATS[4]])
@pytest.mark.parametrize(
    ("pairs", "cols"), [("halves", 192), ("halves", 200), ("interleave:1", 200), ("interleave:32", 160)]
)
def test_pairs_find_their_scales(of_x, of_w, pairs, cols, device):
    x, w = small(of_x, ROWS, 288, device=device), small(of_w, len(SIZES), 2 * cols, 288, device=device, seed=1)
    block = cols if pairs == "halves" else int(pairs.partition(":")[2])
    swapped = per_group(wide(x), wide(w)).unflatten(1, (-1, 2, block)).flip(2).flatten(1)
    assert_equal(gt.grouped_linear(x, w, gt.offsets(SIZES, device), PAIRS, pairs=pairs), swapped)


@pytest.mark.parametrize(("of_x", "of_w"), [FORMATS[0], *FORMATS[3:6]])
def test_stored_weights_can_be_read_transposed(of_x, of_w, device):
    for n, k in [(384, 320), (200, 418)]:
        x, w = small(of_x, ROWS, n, device=device), small(of_w, len(SIZES), n, k, device=device, seed=1)
        expected = per_group(wide(x), wide(w).mT)
        got = gt.Step(gt.offsets(SIZES, device), gt.relu).dx(x, w)
        assert_equal(got, expected.bfloat16().double())


@pytest.mark.parametrize(("format", "pairs", "cols"), [("mxfp4", "halves", 160), ("mxfp8", "interleave:1", 100)])
def test_transposed_weights_may_have_pairs(format, pairs, cols, device):
    x, w = small(None, ROWS, 200, device=device), small(format, len(SIZES), 200, 2 * cols, device=device, seed=1)
    swapped = per_group(wide(x), wide(w).mT).unflatten(1, (-1, 2, cols if pairs == "halves" else 1)).flip(2).flatten(1)
    assert_equal(gt.grouped_linear(x, w.mT, gt.offsets(SIZES, device), PAIRS, pairs=pairs), swapped)


@pytest.mark.parametrize(("of_x", "of_w"), [FORMATS[0], *FORMATS[3:6]])
def test_low_tiles_and_odd_strides_give_the_same_sums(of_x, of_w, device):
    def scattered(part):
        return torch.stack([part.view(torch.uint8) if part.itemsize == 1 else part] * 3, -1).view(part.dtype)[..., 1]

    offs = gt.offsets(SIZES, device)
    for n, k in [(200, 64), (136, 1474)]:
        x, w = small(of_x, ROWS, k, device=device), small(of_w, len(SIZES), n, k, device=device, seed=1)
        for view in (w, gt.Quantized(of_w, *map(scattered, w.parts))):
            got = gt.grouped_linear(x, view, offs, PRODUCT, schedule="tile 48 x 128; stages 2")
            assert_equal(got, per_group(wide(x), wide(w)))


@pytest.mark.parametrize(("of_x", "of_w"), [FORMATS[0], FORMATS[4]])
def test_scales_may_be_broadcast(of_x, of_w, device):
    x, w = small(of_x, ROWS, 384, device=device), small(of_w, len(SIZES), 136, 384, device=device, seed=1)
    w = gt.Quantized(of_w, w.values, w.scales[:, :1, :1].expand_as(w.scales))
    expected = wide(w.to("cpu")).to(device)
    assert_equal(wide(w), expected)
    assert_equal(gt.grouped_linear(x, w, gt.offsets(SIZES, device), PRODUCT), per_group(wide(x), expected))


@pytest.mark.parametrize("format", ["mxfp8", "mxfp4", "nvfp4"])
def test_every_code_is_widened_exactly(format, device):
    codes = BYTES if "fp4" in format else BYTES.where(BYTES % 128 != 127, 0).view(torch.float8_e4m3fn)
    k, (_, block) = 256 * (2 if "fp4" in format else 1), BLOCKS[format]
    # Products below 2^-126 and above 2^127 are not float32 numbers.
    scales = BYTES.view(torch.float8_e4m3fn) if format == "nvfp4" else torch.cat([BYTES[10:247], BYTES[255:]])
    scales = scales[None, :, None].expand(-1, -1, k // block)
    w = gt.Quantized(format, codes.expand(1, scales.shape[1], -1), scales, 1.0 if format == "nvfp4" else None).to(
        device
    )
    got = gt.grouped_linear(torch.eye(k, dtype=torch.bfloat16, device=device), w, gt.offsets([k], device), PRODUCT)
    assert_equal(got, wide(w)[0].T)


@pytest.mark.parametrize(("of_x", "of_w"), [FORMATS[0], FORMATS[7]])
def test_a_nan_code_is_not_hidden(of_x, of_w, device):
    x, w = small(of_x, ROWS, 256, device=device), small(of_w, len(SIZES), 72, 256, device=device)
    x.values.view(torch.uint8)[7, 200], w.values.view(torch.uint8)[5, 70, 3] = 0x7F, 0xFF
    assert_equal(gt.grouped_linear(x, w, gt.offsets(SIZES, device), PRODUCT), per_group(wide(x), wide(w)))


def rounding_of(a, b, in_fp8):
    """The most by which `a @ b.T` can be off.

    In float32, each term is rounded once, and scales round a few times more. An instruction of Hopper's FP8 tensor
    cores adds 32 products to a sum that starts afresh every 128. It cuts all 33, and the result, 13 bits below
    the largest.
    """
    bound = (a.shape[1] + 8) * 2.0**-24 * (a.abs() @ b.abs().T)
    if not in_fp8 or not a.shape[1]:
        return bound
    a, b = (pad(each, (0, -each.shape[1] % 128)).unflatten(1, (-1, 4, 32)) for each in (a, b))
    runs = torch.einsum("mbrk,nbrk->mnbr", a, b)
    after, largest = runs.cumsum(-1), a.abs().amax(-1)[:, None] * b.abs().amax(-1)
    return bound + 34 * 2.0**-13 * torch.stack([after.abs(), (after - runs).abs(), largest]).amax(0).sum((2, 3))


def assert_within_rounding(got, a, b, in_fp8):
    excess = (got.double() - a @ b.T).abs() - rounding_of(a, b, in_fp8)
    assert (excess <= 0).all(), f"off by {excess.max()} more than the bound"


@pytest.mark.parametrize(("of_x", "of_w"), FORMATS)
def test_long_products_are_within_the_rounding_of_their_sums(of_x, of_w, device):
    sizes, k = [40, 3], 16384
    x, w = spread(43, k, binades=4).to(device, torch.bfloat16), spread(2, 48, k, binades=4).to(device, torch.bfloat16)
    x, w = (each if format is None else gt.quantize(each, format) for each, format in ((x, of_x), (w.flip(1), of_w)))
    got = gt.grouped_linear(x, w, gt.offsets(sizes, device), PRODUCT)
    for found, a, b in zip(got.split(sizes), wide(x).split(sizes), wide(w)):
        assert_within_rounding(found, a, b, device == "cuda" and (of_x or "").startswith("fp8"))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_weight_gradient_quantises_each_groups_rows(precision, device):
    def along_rows(tensor, sizes, kernel=None):
        return [recipes.summed(rows, precision, kernel) for rows in tensor[: sum(sizes)].split(sizes)]

    for sizes, n, k in [(SIZES, 136, 264), (SIZES, 5, 3), ([16384, 1], 24, 40)]:
        dy, x = (spread(sum(sizes) + TAIL, width, binades=3).to(device, torch.bfloat16) for width in (n, k))
        dy[-TAIL:], x[-TAIL:] = torch.nan, torch.inf
        options = {"dtype": torch.float32, "precision": precision, "seed": recipes.SEED}
        got = gt.grouped_wgrad(dy, x, gt.offsets(sizes, device), **options).cpu()
        for found, a, b in zip(got, along_rows(dy, sizes, "dw1"), along_rows(x, sizes), strict=True):
            assert_within_rounding(found, a, b, False)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_no_rows_and_no_groups(precision, device):
    dy, x = (torch.ones(3, width, dtype=torch.bfloat16, device=device) for width in (24, 40))
    for rows, sizes in [(0, [0, 0]), (3, [0, 0]), (3, [])]:
        offs = gt.offsets(sizes, device)
        dw = gt.grouped_wgrad(dy[:rows], x[:rows], offs, dtype=torch.float32, precision=precision)
        y = gt.grouped_linear(x[:rows], x.new_ones(len(sizes), 24, 40), offs, PRODUCT, precision=precision)
        assert dw.shape == (len(sizes), 24, 40) and y.shape == (rows, 24) and not dw.any() and not y.any()


def marked(mark, product, output):
    """An epilogue whose `q` is its `y` in a format."""
    body = (
        "let a, b = acc; let v = " + ("a * b" if output == "col" else "(b, a * b)")
        if "2*" in product
        else "let v = acc"
    )
    return gt.Epilogue(f"""epilogue marked(acc[row, {product}], s = 0.02) {{
        {body}
        out y[row, {output}]: f32 = v * s
        out q[row, {output}]: {mark} = y
    }}""")


@pytest.mark.parametrize(
    ("mark", "product", "output", "pairs", "precision", "passes"),
    [
        ("fp8_1x128", "2*col", "col", "halves", "fp8_block", 0),
        ("fp8_1x128", "2*col", "col", "interleave:1", None, 0),
        ("fp8_1x128", "2*col", "2*col", "interleave:32", None, 0),
        ("fp8_1x128", "col", "col", "halves", "fp8_block", 0),
        ("mxfp8", "2*col", "col", "halves", "mxfp8", 0),
        ("mxfp4", "2*col", "2*col", "halves", None, 0),
        ("nvfp4(s)", "col", "col", "halves", None, 0),
        ("fp8_tensor(s)", "2*col", "col", "halves", None, 0),
        ("nvfp4", "col", "col", "halves", None, 1),
        ("fp8_row", "col", "col", "halves", None, 1),
    ],
)
def test_a_quantised_output_is_its_float32_value_quantised(mark, product, output, pairs, precision, passes, device):
    act, offs, (format, given, _) = marked(mark, product, output), gt.offsets(SIZES, device), mark.partition("(")
    # With quantised operands, a Blackwell tile has only 64 pairs.
    is_too_wide = (mark, product, precision, card.backend()) == ("fp8_1x128", "2*col", "fp8_block", "blackwell")
    for cols in (416, 32, *([] if "32" in pairs else [70])):
        n = cols * (2 if "2*" in product else 1)
        x, w = (spread(*shape, binades=3).to(device, torch.bfloat16) for shape in [(ROWS, 64), (len(SIZES), n, 64)])
        x[3], x[9, 0] = 0, torch.inf if passes == 0 else 1
        with gt.record() as launches:
            y, q = gt.grouped_linear(x, w, offs, act, pairs=pairs, precision=precision)
        expected = gt.quantize(y.cpu(), format, tensor_scale=0.02 if given else None)
        for ours, theirs in zip(q.parts, expected.parts, strict=True):
            assert_same_bits(ours.cpu(), theirs)
        if launches and cols != 70:
            kinds = [launch.kind for launch in launches]
            assert kinds[kinds.index("rows") :].count("quantize") == passes + is_too_wide


@pytest.mark.parametrize(("mark", "product"), [("fp8_1x128", "col"), ("fp8_1x128", "2*col"), ("nvfp4(s)", "2*col")])
def test_the_epilogue_alone_quantises_too(mark, product, device):
    scale = torch.tensor(0.25, dtype=torch.bfloat16, device=device)
    act, c = marked(mark, product, "col")(s=scale), spread(ROWS, 400, binades=3).to(device, torch.bfloat16)
    y, q = gt.apply(act, c, gt.offsets(SIZES, device))
    expected = gt.quantize(y.cpu(), q.format, tensor_scale=0.25 if "(" in mark else None)
    assert_same_numbers(gt.dequantize(q).cpu(), gt.dequantize(expected))


@pytest.mark.gpu
def test_what_the_gpu_cannot_multiply_is_refused():
    offs, x, w = gt.offsets([4], "cuda"), small(None, 4, 64, device="cuda"), small("mxfp4", 1, 64, 64, device="cuda")
    with pytest.raises(TypeError, match="`x` has type f16; expected bf16 on the GPU"):
        gt.grouped_linear(x.half(), w, offs)
    with pytest.raises(ValueError, match="`pairs` is interleave:2; expected halves, interleave:1 or interleave:32"):
        gt.grouped_linear(x, w, offs, gt.swiglu, pairs="interleave:2")
    with pytest.raises(ValueError, match="`w` is mxfp4 with its blocks along n, which the GPU cannot split"):
        gt.grouped_linear(x, w.mT, offs, gt.swiglu, pairs="interleave:32")
