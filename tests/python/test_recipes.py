"""`precision=` follows the recipes of Transformer Engine and torchao."""

from contextlib import nullcontext

import pytest
import recipes
import torch
from test_formats import spread
from test_precision import every_precision, mlp
from test_quantized_gemms import PRODUCT, ROWS, SIZES, assert_equal, per_group, small, wide
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

import grouptile as gt
from layers import assert_identical, batch, experts, step

pytestmark = pytest.mark.usefixtures("one_thread")
STATES = {"cpu": torch.get_rng_state, "cuda": torch.cuda.get_rng_state}


def drawn(*shape, device, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, torch.bfloat16)


def identity(size, device):
    """It has the same values in every precision, but for the rounding of a second scale."""
    return torch.eye(size, dtype=torch.bfloat16, device=device)


def assert_seen(got, expected):
    torch.testing.assert_close(got.cpu().double(), expected, rtol=2**-21, atol=0)


@pytest.mark.parametrize("precision", ["mxfp8", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("block", [nullcontext, gt.cache_weights])
def test_a_gemm_sees_its_operands_as_the_recipe_has_them(precision, block, device):
    x, w = (spread(*shape, binades=3).to(device, torch.bfloat16) for shape in [(150, 200), (2, 137, 200)])
    eye, options = identity(200, device), {"act": PRODUCT, "precision": precision}
    with block():
        assert_seen(gt.grouped_linear(x, eye, **options), recipes.rows(x, precision))
        for stored in (w, w.mT.contiguous().mT):
            got = gt.grouped_linear(eye.repeat(2, 1), stored, gt.offsets([200, 200], device), **options)
            assert_seen(got.view(2, 200, 137).mT, recipes.weights(w, precision))


@pytest.mark.parametrize(("precision", "largest"), [("mxfp8", 448), ("mxfp4", 6)])
def test_an_mx_scale_rounds_up_just_past_the_largest_value(precision, largest, device):
    """`gt.quantize`, and an output's format, round it down and saturate."""
    x = torch.zeros(2, 32, device=device)
    x[:, 0] = torch.tensor([largest, largest * (1 + 2**-23)])
    options = {"offs": gt.offsets([2], device), "precision": precision}
    act = gt.Epilogue("epilogue given(acc[row, col], x[row, col]) { out h[row, col] = x }")(x=x)
    marked = gt.Epilogue(f"epilogue marked(acc[row, col], x[row, col]) {{ out h[row, col]: {precision} = x }}")(x=x)
    rows, w = x.bfloat16(), identity(32, device)[None]
    found = [gt.Step(act=each, **options).fc1(rows, w)[0] for each in (act, marked)] + [gt.quantize(x, precision)]
    assert [each.scales.view(torch.uint8).flatten().tolist() for each in found] == [[127, 128], [127, 127], [127, 127]]


@pytest.mark.parametrize(
    ("precision", "least"), [("fp8_block", 0.99), ("mxfp8", 0.99), ("mxfp4", 0.9), ("nvfp4", 0.93)]
)
def test_results_are_not_shrunk(precision, least, device):
    """Their projections on those of bf16. With MX scales rounded down, they are 0.976 and 0.85."""
    x, dy = (drawn(512, 256, device=device, seed=seed) for seed in (0, 1))
    w1, w2 = drawn(2, 256, 256, device=device, seed=2) / 16, drawn(2, 256, 128, device=device, seed=3) / 11
    leaves = [leaf.requires_grad_() for leaf in (x, w1, w2)]

    def results(precision):
        y = gt.expert_mlp(*leaves, gt.offsets([200, 312], device), precision=precision, seed=0)
        return [each.detach().double() for each in (y, *torch.autograd.grad(y, leaves, dy))]

    projections = [float((a * b).sum() / (b * b).sum()) for a, b in zip(results(precision), results(None))]
    assert all(least < projection < 1.01 for projection in projections), projections


def test_both_directions_see_one_nvfp4_weight(device):
    w, eye = spread(1, 72, 72, binades=3).to(device, torch.bfloat16), identity(72, device).requires_grad_()
    y = gt.grouped_linear(eye, w, gt.offsets([72], device), precision="nvfp4")
    assert_identical(torch.autograd.grad(y, eye, eye.detach())[0], y.T)


@every_precision
def test_one_large_token_or_expert_changes_no_other(precision, device):
    layer = experts(device, precision=precision, dtype=torch.bfloat16)
    tokens, ids, weights = batch(device, dtype=torch.bfloat16)
    expected = step(layer, tokens, ids, weights, lambda *given: layer(*given, seed=0))
    assert_identical(
        torch.cat([layer(*(each[[at]] for each in (tokens, ids, weights))) for at in (0, 9)]), expected[0][[0, 9]]
    )
    with torch.no_grad():
        tokens[0] *= 1000
        ids[0] = 3  # nobody else chooses it, and the other tokens' rows move
        layer.w1[3] *= 1000
    got = step(layer, tokens, ids, weights, lambda *given: layer(*given, seed=0))
    assert_identical(*([each[1:] for each in results[:3]] for results in (got, expected)))


@pytest.mark.parametrize(("precision", "dtype"), [("mxfp8", torch.float8_e4m3fn), ("mxfp4", torch.float4_e2m1fn_x2)])
def test_the_mx_recipe_is_torchaos(precision, dtype):
    from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_mx

    x = spread(300, 256, binades=20).bfloat16().float()
    scales, values = to_mx(x, dtype, 32, ScaleCalculationMode.RCEIL)
    assert_identical(recipes.mx(x, precision), wide(gt.Quantized(precision, values, scales)))


def test_the_transform_is_torchaos():
    from torchao.prototype.moe_training.nvfp4_training.hadamard_utils import get_rht_matrix

    signs = tuple(recipes.SIGNS.tolist())
    assert_identical(recipes.hadamard(torch.eye(16)), get_rht_matrix(signs, "cpu", torch.float32, 16))


def test_gradients_round_without_bias():
    """Under a block's largest value of 6, rounding to nearest would make 0 of each 0.2."""
    dy = torch.full((4096, 16), 0.2).index_fill(1, torch.tensor(0), 6)
    x = torch.zeros(4096, 16, requires_grad=True)
    [dx] = torch.autograd.grad(gt.grouped_linear(x, torch.eye(16), precision="nvfp4", seed=1), x, dy)
    assert set(dx[:, 1:].round(decimals=3).unique().tolist()) == {0, 0.5}
    assert (dx.mean(0) - dy[0]).abs().max() < 4 * 0.25 / 64  # four standard deviations


def test_a_weight_gradient_rounds_dy_in_either_layout(device):
    problem = mlp(device)
    dy, x = problem.seeds["y"], problem.tensors["x"]
    kernels = [gt.Step(problem.offs, gt.relu, precision="nvfp4", seed=seed) for seed in (1, 2)]
    expected = kernels[0].dw1(dy, x)
    assert_identical(gt.grouped_wgrad(dy, x, problem.offs, precision="nvfp4", seed=1), expected)
    torch.testing.assert_close(kernels[0].dw1(dy, x, transposed=True), expected, rtol=2**-7, atol=2**-16)
    assert not torch.equal(kernels[1].dw1(dy, x), expected)


def nvfp4_step(device, wrap=lambda call: call, seed=0):
    """Dropout follows the layer, so it would notice if the layer drew differently in a second pass."""
    layer = experts(device, precision="nvfp4", dtype=torch.bfloat16)
    torch.manual_seed(seed)
    return step(layer, *batch(device, dtype=torch.bfloat16), wrap(lambda *given: dropout(layer(*given))))


def test_rounding_follows_the_generator(device):
    assert_identical(nvfp4_step(device), nvfp4_step(device))
    layer, given = experts(device, precision="nvfp4", dtype=torch.bfloat16), batch(device, dtype=torch.bfloat16)
    (y, *first), (again, *second) = step(layer, *given), step(layer, *given)
    assert torch.equal(y, again) and not any(map(torch.equal, first, second))
    before = STATES[device]()
    assert_identical(*(step(layer, *given, lambda *each: layer(*each, seed=5)) for _ in range(2)))
    assert torch.equal(STATES[device](), before)


def test_the_forward_pass_refuses_a_seed_that_only_the_backward_would_read():
    with pytest.raises(TypeError, match="`seed` has type f32; expected i64"):
        gt.grouped_linear(torch.ones(2, 16), torch.eye(16), precision="nvfp4", seed=torch.zeros(()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_rounds_alike(reentrant, device):
    def gradients(call):
        layer, given = experts(device, precision="nvfp4", dtype=torch.bfloat16), batch(device, dtype=torch.bfloat16)
        call(lambda *each: dropout(layer(*each)), *given).square().sum().backward()
        return given[0].grad, layer.w1.grad, layer.w2.grad

    expected = gradients(lambda call, *given: call(*given))
    assert_identical(gradients(lambda *given: checkpoint(*given, use_reentrant=reentrant)), expected)


def test_a_compiled_layer_rounds_alike(device):
    torch._dynamo.reset()
    compiled = nvfp4_step(device, lambda call: torch.compile(call, fullgraph=True, backend="aot_eager"))
    assert_identical(compiled, nvfp4_step(device))


@pytest.mark.gpu
def test_a_cuda_graph_draws_anew_at_each_replay():
    layer, given = experts("cuda", precision="nvfp4", dtype=torch.bfloat16), batch("cuda", dtype=torch.bfloat16)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.manual_seed(3)
        expected = [step(layer, *given) for _ in range(2)]
    with torch.cuda.graph(graph, stream=stream):
        results = step(layer, *given)
    torch.manual_seed(3)
    for each in expected:
        graph.replay()
        assert_identical(results, each)
    assert not torch.equal(expected[0][1], expected[1][1])


def test_a_nan_in_transposed_mxfp8_weights_reaches_one_column(device):
    x, w = small(None, ROWS, 72, device=device), small("mxfp8", len(SIZES), 72, 256, device=device)
    for at, group in enumerate((2, 4, 5, 6)):
        w.values.view(torch.uint8)[group, 70, 36 + at] = 0x7F + 0x80 * (at % 2)
    got = gt.grouped_linear(x, w.mT, gt.offsets(SIZES, device), PRODUCT)
    assert_equal(got, per_group(wide(x), wide(w).mT))
    assert got.isnan().sum(1).max() == 1
