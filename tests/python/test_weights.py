"""Weights as lists of matrices, and gradients that go to `main_grad`."""

import pytest
import torch

import grouptile as gt
from layers import GROUPS, assert_identical, batch, experts, with_gradients


def misaligned(matrix):
    return matrix.new_empty(matrix.numel() + 1)[1:].view(matrix.shape).copy_(matrix)


LAYOUTS = {
    "apart": lambda w: [matrix.clone() for matrix in w.flip(0)][::-1],
    "transposed": lambda w: [matrix.mT.contiguous().mT for matrix in w],
    "misaligned": lambda w: [misaligned(matrix) for matrix in w],
    "mixed": lambda w: [w[0].mT.contiguous().mT, *w[1:].clone()],
}


def listed(w, layout="apart"):
    return [matrix.detach().requires_grad_() for matrix in LAYOUTS[layout](w.detach())]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_list_gives_the_bits_of_its_stack(layout, device):
    layer, (tokens, ids, weights) = experts(device), batch(device)
    w1, w2 = listed(layer.w1, layout), listed(layer.w2, layout)
    y, dx, *dw = with_gradients(gt.moe(tokens, w1, w2, ids, weights, gt.swiglu), [tokens, *w1, *w2])
    expected = with_gradients(layer(tokens, ids, weights), [tokens, layer.w1, layer.w2])
    assert_identical([y, dx, torch.stack(dw[:GROUPS]), torch.stack(dw[GROUPS:])], expected)


def test_grouped_linear_reads_a_list_where_it_lies(device, monkeypatch):
    w, x, offs = experts(device).w1, batch(device)[0], gt.offsets([5, 0, 20, 10], device)
    expected, parts = with_gradients(gt.grouped_linear(x, w, offs), [x, w]), torch.nn.ParameterList(listed(w))
    with monkeypatch.context() as patch:
        patch.delattr(torch, "stack")
        y, dx, *dw = with_gradients(gt.grouped_linear(x, parts, offs), [x, *parts])
    assert_identical([y, dx, torch.stack(dw)], expected)


@pytest.mark.parametrize("layout", ["stacked", "stacked_transposed", *LAYOUTS, "one_frozen"])
def test_main_grad_accumulates_in_float32(layout, device):
    w, x, offs = (
        experts(device, dtype=torch.bfloat16).w1,
        batch(device)[0].bfloat16(),
        gt.offsets([5, 0, 20, 10], device),
    )
    start = torch.randn(w.shape, device=device)
    if layout.startswith("stacked"):
        parts, w.main_grad = [w], start.clone() if layout == "stacked" else start.mT.contiguous().mT
    else:
        parts = listed(w)
        for part, total in zip(parts, LAYOUTS.get(layout, LAYOUTS["apart"])(start)):
            part.main_grad = total
        parts[0].requires_grad_(layout != "one_frozen")
    expected, dy = start.clone(), torch.randn(len(x), w.shape[1], device=device).bfloat16()
    for _ in range(2):
        gt.grouped_linear(x.detach(), parts if len(parts) > 1 else w, offs, main_grad=True).backward(dy)
        gt.grouped_wgrad(dy, x, offs, out=expected, accumulate=True)
    if layout == "one_frozen":
        expected[0] = start[0]
    torch.testing.assert_close(torch.stack([part.main_grad for part in parts]).view(w.shape), expected)
    assert all(part.grad is None for part in parts)


@pytest.mark.parametrize("autocast", [False, True])
def test_megatrons_hooks_get_a_dummy_and_a_flag(autocast, device):
    layer, (tokens, ids, weights) = experts(device, dtype=torch.bfloat16), batch(device, dtype=torch.bfloat16)
    layer(tokens, ids, weights).sum().backward()
    w1, w2 = (listed(w.float() if autocast else w) for w in (layer.w1, layer.w2))
    fired = []
    for part in w1 + w2:
        part.main_grad, part.grad_added_to_main_grad = torch.zeros(part.shape, device=device), False
        part.register_post_accumulate_grad_hook(lambda part: fired.append(part.grad_added_to_main_grad))
    w1[0].zero_out_wgrad = True
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        y = gt.moe(tokens, w1, w2, ids, weights, gt.swiglu, main_grad=True)
    y.sum().backward()
    assert fired == [True] * 2 * GROUPS and not w1[0].grad.any()
    for parts, w in ((w1, layer.w1), (w2, layer.w2)):
        assert_identical(torch.stack([part.main_grad for part in parts]).bfloat16(), w.grad)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        (lambda w: [], ValueError, "`w` is an empty list"),
        (lambda w: {}, TypeError, "`w` is a dict"),
        (lambda w: [w[0], None], TypeError, r"`w\[1\]` is a NoneType"),
        (lambda w: [w[0], w[1][1:]], ValueError, r"`w\[1\]` has shape"),
        (lambda w: [w[0][None]], ValueError, r"`w\[0\]` has shape"),
        (lambda w: [w[0], w[1].float()], TypeError, r"`w\[1\]` has type"),
        (lambda w: [w[0], w[1].to("meta")], ValueError, r"`w\[1\]` is on meta"),
        (lambda w: w[:3], ValueError, "`offs` has 4 elements; expected 3"),
    ],
)
def test_wrong_lists(change, error, words):
    with pytest.raises(error, match=words):
        gt.grouped_linear(batch("cpu")[0], change(listed(experts("cpu").w1)), gt.offsets([5, 0, 20, 10]))


@pytest.mark.parametrize(
    ("change", "error"),
    [(lambda _: None, ValueError), (torch.Tensor.double, TypeError), (torch.Tensor.flatten, ValueError)],
)
def test_a_wrong_main_grad_is_refused_in_the_forward(change, error):
    layer = experts("cpu", main_grad=True)
    layer.w1.main_grad, layer.w2.main_grad = torch.zeros(layer.w1.shape), change(torch.zeros(layer.w2.shape))
    with pytest.raises(error, match="`w2.main_grad`"):
        layer(*batch("cpu"))
