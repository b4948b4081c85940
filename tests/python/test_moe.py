"""`moe` and `nn.Experts`: routing, what is saved, and mistakes."""

import copy
import math
import pickle

import pytest
import torch

import grouptile as gt
from layers import (
    FFN,
    GROUPS,
    HIDDEN,
    TOP,
    assert_identical,
    assert_near,
    batch,
    experts,
    plain_moe,
    step,
    with_gradients,
)

SCALED = """epilogue scaled(acc[row, 2*col], scale[group], shift[col] = 0, gain = 1) {
    let gate, up = acc
    out h[row, col] = gain * scale * silu(gate) * up + shift
    out peak[group] = amax(h)
}"""


def plain(layer):
    return lambda tokens, *choices: plain_moe(tokens, layer.w1, layer.w2, *choices, layer.bias1, layer.bias2)


@pytest.mark.parametrize("bias", [False, True])
def test_ids_out_of_range_add_nothing_whatever_their_weights(bias, device):
    layer, (tokens, ids, weights) = experts(device, bias=bias), batch(device)
    ids[::3, 0], ids[::4, 1], ids[1, 0], ids[2, 0] = -1, GROUPS, 2**40, -7
    weights.detach().masked_fill_((ids < 0) | (ids >= GROUPS), math.nan)
    got = step(layer, tokens, ids, weights)
    assert_near(got, step(layer, tokens, ids, weights, plain(layer)))
    assert not got[0][0].any()
    torch.use_deterministic_algorithms(True)
    assert_identical(step(layer, tokens, ids, weights), got)


def test_leading_dimensions_and_int32_ids(device):
    layer, flat = experts(device), batch(device, 12)
    tokens, ids, weights = (tensor.view(3, 4, -1) for tensor in flat)
    assert_identical(layer(tokens, ids.int(), weights), layer(*flat).view(3, 4, HIDDEN))
    assert_identical(layer(tokens[0, 0], ids[0, 0], weights[0, 0]), layer(*flat)[0])


def test_no_tokens(device):
    y, *gradients = step(experts(device), *batch(device, 0))
    assert y.shape == (0, HIDDEN) and not any(gradient.any() for gradient in gradients)


def test_the_combine_adds_in_float32(device):
    tokens, w1 = (torch.ones(shape, dtype=torch.bfloat16, device=device) for shape in [(1, 8), (1, 8, 8)])
    ids, weights = (
        torch.zeros(1, 5, dtype=torch.int64, device=device),
        torch.tensor([[256.0, 1, 1, 1, 1]], device=device),
    )
    assert (gt.moe(tokens, w1 / 8, w1 / 8, ids, weights, gt.relu) == 260).all()


LLAMA4 = gt.Epilogue("""
epilogue llama4(acc[row, 2*col], prob[row] = 1) {
    let gate, up = acc * prob
    out h[row, col] = silu(gate) * up
}""")


@pytest.mark.parametrize("call", ["moe", "expert_mlp"])
def test_an_activation_that_declares_prob_receives_the_routing_weight_once(call, device):
    layer, (tokens, ids, weights) = experts(device, LLAMA4, bias=True), batch(device)
    ids, leaves = ids[:, :1].sort(0).values, [tokens, weights, *layer.parameters()]
    w1, w2, bias1, bias2 = (
        parameter[ids[:, 0]].double() for parameter in (layer.w1, layer.w2, layer.bias1, layer.bias2)
    )
    gate, up = (((w1 @ tokens.double()[..., None])[..., 0] + bias1) * weights[:, :1]).chunk(2, -1)
    expected = (w2 @ (torch.nn.functional.silu(gate) * up)[..., None])[..., 0] + weights[:, :1] * bias2
    offs = gt.offsets(torch.bincount(ids[:, 0], minlength=len(layer.w1)))
    got = layer(tokens, ids, weights[:, :1]) if call == "moe" else layer(tokens, offs=offs, prob=weights[:, 0])
    assert_near(with_gradients(got, leaves), with_gradients(expected.to(got.dtype), leaves))


def test_of_what_has_a_row_for_each_choice_only_the_product_is_saved():
    layer, saved = experts("cpu"), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None):
        layer(*batch("cpu"))
    assert [shape for shape in saved if shape[:1] == (37 * TOP,) and shape[1:].numel() > 1] == [(37 * TOP, 2 * FFN)]


@pytest.mark.parametrize("trained", range(4))
def test_frozen_tensors(trained):
    layer, (tokens, ids, weights) = experts("cpu"), batch("cpu")
    y, *expected = step(layer, tokens, ids, weights)
    for at, leaf in enumerate([tokens, weights, layer.w1, layer.w2]):
        leaf.requires_grad_(at == trained)
    assert_identical(step(layer, tokens, ids, weights), [y, expected[trained]])


@pytest.mark.gpu
@pytest.mark.parametrize("strict", [False, True])
def test_the_host_never_waits(strict):
    layer, arguments, done = experts("cuda"), batch("cuda", 5000), torch.cuda.Event()
    torch.use_deterministic_algorithms(strict)
    step(layer, *arguments)
    torch.cuda._sleep(10**9)
    done.record()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(layer, *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert not done.query()


@pytest.mark.gpu
def test_a_graph_replays_with_new_choices():
    layer, (tokens, ids, weights), graph = experts("cuda"), batch("cuda", 300), torch.cuda.CUDAGraph()
    step(layer, tokens, ids, weights)
    with torch.cuda.graph(graph):
        got = step(layer, tokens, ids, weights)
    for _ in range(2):
        ids.random_(-1, GROUPS)
        graph.replay()
        assert_identical(got, step(layer, tokens, ids, weights))


def test_learnable_inputs_are_ordinary_parameters():
    learnable = {"scale": torch.arange(1.0, GROUPS + 1), "shift": 0.5}
    layer = experts("cpu", gt.Epilogue(SCALED)(gain=2), bias=True, learnable=learnable)
    assert {name: list(tensor.shape) for name, tensor in layer.state_dict().items()} == {
        "w1": [GROUPS, 2 * FFN, HIDDEN],
        "w2": [GROUPS, HIDDEN, FFN],
        "bias1": [GROUPS, 2 * FFN],
        "bias2": [GROUPS, HIDDEN],
        "act_inputs.scale": [GROUPS],
        "act_inputs.shift": [FFN],
    }
    result = layer(*batch("cpu"))
    result.y.sum().backward()
    assert result.peak.shape == (GROUPS,) and all(parameter.grad.any() for parameter in layer.parameters())

    late = experts("meta", gt.Epilogue(SCALED)(gain=2), bias=True, learnable=learnable, dtype=torch.float64)
    late.to_empty(device="cpu").reset_parameters()
    assert_identical(dict(late.act_inputs), dict(layer.act_inputs))
    late.load_state_dict(layer.state_dict())
    for twin in (late, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_identical(twin(*batch("cpu")), result)


def test_rows_that_are_already_sorted():
    layer, (tokens, _, weights) = experts("cpu", bias=True), batch("cpu", 8)
    ids = torch.arange(8)[:, None] // 2
    got = layer.forward_sorted(tokens, gt.offsets([2] * 4), weights[:, 0])
    assert_identical(got, layer(tokens, ids, weights[:, :1]))


@pytest.mark.parametrize(
    ("argument", "change", "error"),
    [
        ("tokens", lambda tokens: tokens[:, 1:], ValueError),
        ("tokens", lambda tokens: tokens.float(), TypeError),
        ("topk_ids", lambda ids: ids.float(), TypeError),
        ("topk_ids", lambda ids: ids[1:], ValueError),
        ("topk_ids", lambda ids: ids.tolist(), TypeError),
        ("topk_ids", lambda ids: ids.to("meta"), ValueError),
        ("topk_weights", lambda weights: weights[:, :1], ValueError),
        ("topk_weights", lambda weights: weights.long(), TypeError),
        ("w2", lambda w: w[1:], ValueError),
        ("bias1", lambda _: 0.5, TypeError),
        ("main_grad", lambda _: "yes", TypeError),
        ("act", lambda _: "swiglu", TypeError),
    ],
)
def test_wrong_arguments_for_moe(argument, change, error):
    layer = experts("cpu")
    arguments = dict(zip(["tokens", "topk_ids", "topk_weights"], batch("cpu")), w1=layer.w1, w2=layer.w2, act=gt.swiglu)
    with pytest.raises(error, match=f"`{argument}`"):
        gt.moe(**arguments | {argument: change(arguments.get(argument))})


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"groups": 0}, ValueError),
        ({"ffn": 2.5}, TypeError),
        ({"act": "relu"}, TypeError),
        ({"act": gt.swiglu(bias=torch.ones(2, 16))}, TypeError),
        ({"learnable": {"bais": 0}}, ValueError),
        ({"learnable": {"prob": 1}}, ValueError),
        ({"learnable": {"bias": torch.ones(3)}}, ValueError),
        ({"learnable": {"bias": "zero"}}, TypeError),
    ],
)
def test_wrong_arguments_for_experts(options, error):
    with pytest.raises(error, match=f"`{next(iter(options))}`"):
        gt.nn.Experts(**{"groups": 2, "hidden": 8, "ffn": 8} | options)
