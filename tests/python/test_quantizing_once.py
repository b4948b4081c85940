"""A step in block FP8 quantises each tensor once, where it is made or read anyway, and that changes no bit."""

from collections import Counter

import pytest
import torch
from activations import EXAMPLES, SRELU, SWIGLU
from oracle import assert_same_bits
from problems import Mlp
from test_gather import GROUPS, copying, gathering, problem

import grouptile as gt
from layers import assert_identical, with_gradients

pytestmark = pytest.mark.usefixtures("one_thread")


def kinds(action):
    with gt.record() as launches:
        action()
    return Counter(launch.kind for launch in launches)


@pytest.mark.parametrize("precision", ["fp8_block", "mxfp8"])
@pytest.mark.parametrize("contiguous", ["k", "n"])
def test_tokens_have_the_codes_that_their_sorted_copies_would(precision, contiguous, device):
    for sizes in [(1, 8, 8), (333, 328, 128), (90, 36, 24)]:
        ids, leaves = problem(*sizes, contiguous, device)
        assert_identical(gathering(ids, leaves, precision=precision), copying(ids, leaves, precision=precision))


def test_so_has_one_token_with_one_choice(device):
    ids, (tokens, w1, w2, weights) = problem(1, 136, 8, device=device)
    y = gt.moe(tokens, w1, w2, ids[:, :1] * 0, weights[:, :1], gt.swiglu, precision="fp8_block")
    assert_identical(y, gt.expert_mlp(tokens, w1[0], w2[0], prob=weights[:, 0], precision="fp8_block"))


@pytest.mark.parametrize("precision", ["fp8_block", "nvfp4"])
def test_a_dropped_token_may_hold_anything(precision, device):
    ids, leaves = problem(300, 72, 40, device=device)
    ids[::7], ids[0] = -1, GROUPS
    expected = gathering(ids, leaves, precision=precision, seed=0)
    leaves[0].detach()[::7] = torch.nan
    assert_identical(gathering(ids, leaves, precision=precision, seed=0), expected)


@pytest.mark.parametrize(("formula", "cols"), [(SWIGLU, 384), (SRELU, 200)], ids=["swiglu", "srelu"])
def test_dact_writes_the_codes_that_dx_would_make(formula, cols, device):
    mlp = Mlp(formula, device, [150, 0, 33, 1], k=144, cols=cols, grid=False, extras=["prob"], precision="fp8_block")
    (x, w1, w2, prob), dy = mlp.tensors.values(), mlp.seeds["y"]
    kernels = gt.Step(mlp.offs, formula.epilogue, prob=prob, precision="fp8_block")
    dc = kernels.dact(dy, w2, kernels.fc1(x, w1)[1], ["dc"])["dc"]
    expected = {"x.grad": kernels.dx(dc, w1), "w1.grad": kernels.dw1(dc, x)}
    assert_same_bits(expected, mlp.run())
    assert_identical(mlp.run(["x"])["x.grad"], expected["x.grad"])


@pytest.mark.parametrize("exponent", [-125, -70, 70, 100])
def test_so_it_does_at_any_magnitude(exponent, device):
    mlp = Mlp(SWIGLU, device, [150, 0, 33, 1], k=144, cols=384, grid=False, extras=["prob"], precision="fp8_block")
    (x, w1, w2, prob), dy = mlp.tensors.values(), mlp.seeds["y"]
    dy[1::2] *= 2.0**exponent
    dy[4], dy[6, 0] = 0, torch.inf
    kernels = gt.Step(mlp.offs, SWIGLU.epilogue, prob=prob, precision="fp8_block")
    expected = kernels.dx(kernels.dact(dy, w2, kernels.fc1(x, w1)[1], ["dc"])["dc"], w1)
    assert expected[7:].isfinite().all() and expected[6].isnan().all()
    torch.testing.assert_close(mlp.run(["x"])["x.grad"], expected, rtol=0, atol=0, equal_nan=True)


LAYERS = {
    "pair": lambda w1, w2: (gt.Pair(*w1.chunk(2, 1)), w2, {}),
    "lora": lambda *weights: (*(gt.LoRA(w, w[:, :16] / 8, w[..., :16] / 8) for w in weights), {}),
    "post": lambda w1, w2: (w1, w2, {"post": gt.silu}),
    "norm": lambda w1, w2: (w1, w2, {"act": gt.Epilogue.load(EXAMPLES / "polynorm.gt")(a1=1, a2=1, a3=1, b=0)}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("layer", LAYERS)
def test_other_layers_have_the_rounding_errors_of_the_cpu(layer):
    """The CPU leaves no quantiser to another kernel. Errors that were not its own would be 1.4 times as large."""

    def results(device, precision):
        ids, (tokens, w1, w2, weights) = _, leaves = problem(333, 256, 128, device=device)
        *layers, options = LAYERS[layer](w1 / 2, w2 / 2)
        y = gt.moe(tokens, *layers, ids, weights, **{"act": gt.swiglu} | options, precision=precision)
        return [each.cpu().double() for each in with_gradients(y, leaves)]

    for got, expected, exact in zip(results("cuda", "fp8_block"), results("cpu", "fp8_block"), results("cpu", None)):
        assert (got - expected).norm() < (exact - expected).norm() / 3


@pytest.mark.gpu
@pytest.mark.hopper
def test_a_step_of_moe_has_a_quantiser_for_each_weight_the_tokens_and_dy():
    ids, leaves = problem(333, 256, 128)

    def run():
        return gathering(ids, leaves, precision="fp8_block", schedule="backend hopper")

    others = {"route": 1, "rows": 4, "wgrad": 2, "combine": 3, "sum_slots": 1}
    assert kinds(run) == others | {"quantize": 4}
    with gt.cache_weights():
        assert kinds(run) == others | {"quantize": 4}
        assert kinds(run) == others | {"quantize": 2}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weight_gradients_stay_in_16_bits(dtype, device):
    mlp = Mlp(SWIGLU, device, dtype=dtype, grid=False)
    operands = mlp.seeds["y"], mlp.tensors["x"]
    narrow = [each.bfloat16() if dtype == torch.float32 else each for each in operands]
    got = gt.grouped_wgrad(*operands, mlp.offs, precision="fp8_block")
    assert_identical(got, gt.grouped_wgrad(*narrow, mlp.offs, dtype=dtype))
