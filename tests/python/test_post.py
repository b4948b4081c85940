"""`post=`, and inputs and outputs of `moe` that vary by row."""

import pytest
import torch
from torch.nn import functional as F
from whole_rows import swiglu, uniform

import grouptile as gt
from layers import FFN, GROUPS, HIDDEN, TOP, assert_identical, assert_near, batch, dtype_on, with_gradients

NORM = gt.Epilogue("epilogue norm(y[row, col], gain[group, col]) { out z[row, col] = rms_norm(y, 1e-6) * gain }")
DROPOUT = gt.Epilogue("epilogue drop(y[row, col]) { out z[row, col] = dropout(y, 0.5) }")
ROWS = gt.Epilogue("""
epilogue rows(acc[row, 2*col], scale[row], skip[row, col], keep[row, col]) {
    let gate, up = acc
    out h[row, col] = where(keep, silu(gate) * up * scale + skip, 0)
    out energy[row] = sum(h ** 2)
    out product[row, 2*col] = acc
}""")


class Layer:
    def __init__(self, device, n=2 * FFN):
        self.device, self.dtype, self.random = device, dtype_on(device), torch.Generator().manual_seed(0)
        self.tokens, self.ids, self.weights = batch(device, 36)
        self.ids[::5, 0] = GROUPS
        self.w1, self.w2 = self.drawn(GROUPS, n, HIDDEN, scale=0.2), self.drawn(GROUPS, HIDDEN, FFN, scale=0.2)
        self.leaves = [self.tokens, self.weights, self.w1, self.w2]
        self.is_chosen, self.experts = (self.ids < GROUPS)[..., None], self.ids % GROUPS

    def drawn(self, *shape, scale=1):
        return (scale * torch.randn(shape, generator=self.random)).to(self.device, self.dtype).requires_grad_()

    def ours(self, act, **options):
        return gt.moe(self.tokens, self.w1, self.w2, self.ids, self.weights, act, **options)

    def first(self):
        return torch.einsum("th,tjnh->tjn", self.tokens.double(), self.w1.double()[self.experts])

    def second(self, h):
        return torch.einsum("tjf,tjhf->tjh", h, self.w2.double()[self.experts])

    def combined(self, y):
        return (self.is_chosen * self.weights[..., None] * y).sum(1).to(self.dtype)


def test_post_comes_after_the_bias_and_before_the_routing_weight(device):
    layer = Layer(device)
    gain, bias2 = layer.drawn(GROUPS, HIDDEN), layer.drawn(GROUPS, HIDDEN)
    y = layer.second(swiglu(layer.first())) + bias2[layer.experts]
    expected = layer.combined(F.rms_norm(y, [HIDDEN], eps=1e-6) * gain[layer.experts])
    leaves = [*layer.leaves, gain, bias2]
    got = with_gradients(layer.ours(gt.swiglu, bias2=bias2, post=NORM(gain=gain)), leaves)
    assert_near(got, with_gradients(expected, leaves))
    if device == "cpu":
        for leaf, whole in zip(leaves, got[1:], strict=True):
            assert_identical(with_gradients(layer.ours(gt.swiglu, bias2=bias2, post=NORM(gain=gain)), [leaf])[1], whole)


def test_post_on_sorted_rows_and_under_a_compiler():
    layer = Layer("cpu")
    x, gain, offs, prob = layer.tokens, layer.drawn(GROUPS, HIDDEN), gt.offsets([9, 0, 20, 5]), layer.drawn(36)

    def call():
        return gt.expert_mlp(x, layer.w1, layer.w2, offs, gt.swiglu, prob=prob, post=NORM(gain=gain))

    leaves = [x, layer.w1, layer.w2, gain, prob]
    expected = prob[:, None] * gt.apply(NORM(gain=gain), gt.expert_mlp(x, layer.w1, layer.w2, offs, gt.swiglu), offs)
    assert_near(with_gradients(call(), leaves), with_gradients(expected, leaves))
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    assert_identical(with_gradients(compiled(), leaves), with_gradients(call(), leaves))


def test_post_draws_other_numbers_than_act(device):
    layer = Layer(device, n=FFN)
    choices = torch.arange(layer.ids.numel()).view(layer.ids.shape)
    first, second = (2 * (uniform(4, at, choices, cols) >= 0.5).to(device) for at, cols in enumerate([FFN, HIDDEN]))
    expected = layer.combined(layer.second(layer.first() * first) * second)
    got = layer.ours(DROPOUT, post=DROPOUT, seed=4)
    assert_near(with_gradients(got, layer.leaves), with_gradients(expected, layer.leaves))


@pytest.mark.parametrize(
    ("act", "post", "message"),
    [
        ("out h[row, col] = silu(prob * acc)", "out z[row, col] = y", "uses `prob` in another way"),
        ("out h[row, col] = prob * acc; out n = sum(h)", "out z[row, col] = y", "uses `prob` in another way"),
        ("out h[row, col] = prob * acc", "out z[row, col] = y; out n = sum(y)", "expected one output"),
        ("out h[row, col] = prob * acc", "out z[row] = sum(y)", "expected one output"),
        ("out h[row, col] = prob * acc", "out z[row, col]: mxfp8 = y", "not quantised"),
    ],
)
def test_what_post_cannot_do_is_refused(act, post, message):
    act, post = f"epilogue a(acc[row, col], prob[row]) {{ {act} }}", f"epilogue p(y[row, col]) {{ {post} }}"
    with pytest.raises(ValueError, match=message):
        Layer("cpu", n=FFN).ours(gt.Epilogue(act), post=gt.Epilogue(post))


def test_rows_in_moe_are_in_the_order_of_the_choices(device):
    layer = Layer(device)
    scale, skip = layer.drawn(36, TOP), layer.drawn(36, TOP, FFN)
    keep, leaves = layer.drawn(36, TOP, FFN) > -1, [*layer.leaves, scale, skip]
    product = layer.first() * layer.is_chosen
    h = (swiglu(product) * scale[..., None] + skip) * keep * layer.is_chosen
    expected = [layer.combined(layer.second(h)), (h**2).sum(-1), product]
    got = layer.ours(ROWS(scale=scale, skip=skip, keep=keep))
    for ours, theirs in zip(got, expected, strict=True):
        assert_near([ours.to(layer.dtype)], [theirs.to(layer.dtype)])
    got, expected = (torch.cat([each.flatten(1).to(layer.dtype) for each in both], 1) for both in (got, expected))
    assert_near(with_gradients(got, leaves), with_gradients(expected, leaves))


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_have_the_leading_dimensions_of_the_tokens(compiled):
    layer = Layer("cpu")
    inputs = {"scale": layer.drawn(36, TOP), "skip": layer.drawn(36, TOP, FFN), "keep": torch.ones(36, TOP, FFN)}

    def call(tokens, ids, weights, scale, skip, keep):
        return gt.moe(tokens, layer.w1, layer.w2, ids, weights, ROWS(scale=scale, skip=skip, keep=keep))

    call = torch.compile(call, backend="aot_eager", fullgraph=True, dynamic=True) if compiled else call
    got = call(*(each.unflatten(0, (4, 9)) for each in (layer.tokens, layer.ids, layer.weights, *inputs.values())))
    expected = layer.ours(ROWS(**inputs))
    assert_identical(list(got), [each.unflatten(0, (4, 9)) for each in expected])
    assert_identical(*(torch.autograd.grad(each.energy.sum(), inputs["skip"]) for each in (got, expected)))


def test_a_row_input_of_another_shape_is_named():
    layer = Layer("cpu")
    with pytest.raises(ValueError, match=r"`scale` has shape \[36\]; expected \[36, 2\], as `topk_ids`"):
        layer.ours(ROWS(scale=layer.drawn(36), skip=layer.drawn(36, TOP, FFN), keep=layer.drawn(36, TOP, FFN)))
