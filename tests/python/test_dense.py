"""Calls without `offs`, and `gt.Pair`."""

import pytest
import torch
from torch.nn import functional as F

import grouptile as gt
from layers import FFN, GROUPS, HIDDEN, assert_identical, assert_near, batch, dtype_on, with_gradients


def leaves_of(device, *shapes, dtype=None):
    torch.manual_seed(0)
    return [(torch.randn(s) / s[-1] ** 0.5).to(device, dtype or dtype_on(device)).requires_grad_() for s in shapes]


def dense(device, leading=(3, 7), dtype=None):
    """`x`, gate, up and down."""
    x, *weights = leaves_of(device, (*leading, HIDDEN), (FFN, HIDDEN), (FFN, HIDDEN), (HIDDEN, FFN), dtype=dtype)
    return [(x.detach() * HIDDEN**0.5).requires_grad_(), *weights]


def plain_mlp(x, gate, up, down):
    return F.linear(F.silu(F.linear(x.double(), gate.double())) * F.linear(x.double(), up.double()), down.double())


@pytest.mark.parametrize("leading", [(), (0,), (5,), (3, 70)])
@pytest.mark.parametrize("join", [gt.Pair, lambda *halves: torch.cat(halves)], ids=["pair", "joined"])
def test_a_dense_mlp(device, leading, join):
    leaves = x, gate, up, down = dense(device, leading)
    got = with_gradients(gt.expert_mlp(x, join(gate, up), down), leaves)
    expected = with_gradients(plain_mlp(*leaves).to(x.dtype), leaves)
    if leading == (0,):
        assert_identical(got, expected)
    else:
        assert_near(got, expected)


def test_a_dense_call_takes_biases_and_rows_in_their_own_shapes():
    x, gate, up, down = dense("cpu")
    bias1, bias2, prob, gain = leaves_of("cpu", (2 * FFN,), (HIDDEN,), (3, 7), (FFN,))
    act = gt.Epilogue("""epilogue f(acc[row, 2*col], gain[group, col]) {
        let gate, up = acc
        out h[row, col] = gain * gate * up
        out total[row] = sum(gate)
    }""")
    y, total = gt.expert_mlp(x, gt.Pair(gate, up), down, None, act(gain=gain), prob=prob, bias1=bias1, bias2=bias2)
    first, second = F.linear(x, torch.cat([gate, up]), bias1).chunk(2, -1)
    expected = prob[..., None] * F.linear(gain * first * second, down, bias2) + first.sum(-1, keepdim=True)
    leaves = [x, gate, up, down, bias1, bias2, prob, gain]
    assert_near(with_gradients(y + total[..., None], leaves), with_gradients(expected, leaves))


def test_a_pair_without_an_activation_is_both_products(device):
    x, gate, up, _ = dense(device)
    expected = F.linear(x.double(), torch.cat([gate, up]).double()).to(x.dtype)
    got = gt.grouped_linear(x, gt.Pair(gate, up))
    assert_near(with_gradients(got, [x, gate, up]), with_gradients(expected, [x, gate, up]))


def test_only_a_later_output_of_a_pair_has_a_gradient():
    x, gate, up, _ = dense("cpu")
    act = gt.Epilogue("""epilogue f(acc[row, 2*col]) {
        let gate, up = acc
        out h[row, col] = up
        out g[row, col] = gate * gate + up
    }""")
    got, expected = gt.grouped_linear(x, gt.Pair(gate, up), act=act).g, F.linear(x, gate) ** 2 + F.linear(x, up)
    assert_near(with_gradients(got, [x, gate, up]), with_gradients(expected, [x, gate, up]))


@pytest.mark.parametrize("trained", ["xgud", "g", "u", "x"])
@pytest.mark.parametrize("act", [gt.swiglu, lambda gate, up: F.rms_norm(gate, (FFN,), eps=0.1) * up], ids=["", "norm"])
def test_a_pair_of_grouped_weights_in_moe(device, trained, act):
    tokens, ids, weights = batch(device)
    gate, up, down = leaves_of(device, (GROUPS, FFN, HIDDEN), (GROUPS, FFN, HIDDEN), (GROUPS, HIDDEN, FFN))
    named = zip("xgud", (tokens, gate, up, down))
    leaves = [weights, *(each for name, each in named if each.requires_grad_(name in trained).requires_grad)]
    got, expected = (
        gt.moe(tokens, w1, down, ids, weights, act) for w1 in (gt.Pair(gate, up), torch.cat([gate, up], 1))
    )
    assert_near(with_gradients(got, leaves), with_gradients(expected, leaves))


def test_each_half_may_be_quantised_and_have_an_adapter(device):
    x, gate, up, down = dense(device, dtype=torch.bfloat16)
    shapes = (4, HIDDEN), (FFN, 4), (2, HIDDEN), (2 * FFN, 2)
    factors = a, b, c, d = leaves_of(device, *shapes, dtype=torch.float32)
    stored = gt.quantize(gate.detach(), "mxfp4")
    got = gt.expert_mlp(x, gt.LoRA(gt.Pair(gt.LoRA(stored, a, b), up), c, d, 0.5), down)
    halves = (torch.cat([gt.dequantize(stored) + b @ a, up]) + 0.5 * d @ c).chunk(2)
    leaves = [x, up, down, *factors]
    assert_near(with_gradients(got, leaves), with_gradients(plain_mlp(x, *halves, down).to(x.dtype), leaves))


def test_a_dense_pair_compiles_once_for_all_lengths():
    _, gate, up, down = dense("cpu")
    function = torch.compile(
        lambda x: gt.expert_mlp(x, gt.Pair(gate, up), down), fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for length, stance in ((7, "default"), (9, "fail_on_recompile")):
        leaves = [x := dense("cpu", (3, length))[0], gate, up, down]
        with torch.compiler.set_stance(stance):
            got = with_gradients(function(x), leaves)
        assert_identical(got, with_gradients(gt.expert_mlp(x, gt.Pair(gate, up), down), leaves))


def test_dense_weights_keep_their_main_grad_and_take_a_precision(device):
    x, *weights = dense(device, dtype=torch.bfloat16)

    def forward(**options):
        return gt.expert_mlp(x, gt.Pair(*weights[:2]), weights[2], precision="mxfp8", **options).sum()

    expected = torch.autograd.grad(forward(), weights)
    for w in weights:
        w.main_grad = torch.zeros_like(w)
    forward(main_grad=True).backward()
    assert_identical([w.main_grad for w in weights], list(expected))


def test_a_weight_that_a_call_uses_twice_gets_both_shares_in_its_main_grad(device):
    x, w = leaves_of(device, (7, HIDDEN), (HIDDEN, HIDDEN), dtype=torch.bfloat16)
    expected = torch.autograd.grad(gt.expert_mlp(x, gt.Pair(w, w), w).sum(), w)
    w.main_grad, w.overwrite_main_grad = torch.ones_like(w, dtype=torch.float32), True
    gt.expert_mlp(x, gt.Pair(w, w), w, main_grad=True).sum().backward()
    assert_near([w.main_grad.bfloat16()], expected)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda x, g, u, d: gt.grouped_linear(x, g[None]), ValueError, r"expected \[n, k\], as `offs` is None"),
        (lambda x, g, u, d: gt.grouped_linear(x, [g, u]), TypeError, "`w` is a list; expected one matrix"),
        (lambda x, g, u, d: gt.grouped_linear(x[0, 0, 0], g), ValueError, r"`x` has shape \[\]"),
        (lambda x, g, u, d: gt.grouped_linear(x, gt.Pair(g, u[1:])), ValueError, r"expected \[23, 32\], as `w.up` has"),
        (lambda x, g, u, d: gt.grouped_linear(x, gt.Pair(g, u), act=gt.gelu), ValueError, "weights are a pair, but"),
        (lambda x, g, u, d: gt.grouped_linear(x, gt.Pair(g, u), pairs="interleave:1"), ValueError, "expected halves"),
        (lambda x, g, u, d: gt.grouped_linear(x, gt.Pair(gt.Pair(g, u), u)), TypeError, "`w.gate` is a Pair"),
        (lambda x, g, u, d: gt.expert_mlp(x, g, d, gt.gelu), TypeError, "`offs` is a Epilogue"),
        (lambda x, g, u, d: gt.expert_mlp(x, gt.Pair(g, u), gt.Pair(d, d)), TypeError, "`w2` is a Pair"),
        (lambda x, g, u, d: gt.expert_mlp(x, gt.Pair(g, u), d, prob=x), ValueError, r"`prob` .* expected \[3, 7\]"),
    ],
)
def test_a_wrong_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(*dense("cpu"))
