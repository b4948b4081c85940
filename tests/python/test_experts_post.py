"""`post=` and `seed=` of `nn.Experts`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from traced import on

import grouptile as gt
from layers import GROUPS, HIDDEN, assert_identical, assert_near, batch, experts, step

NORM = gt.Epilogue("""
epilogue norm(y[row, col], gain[group, col], eps) {
    out z[row, col] = rms_norm(y, eps) * gain
}""")
GAIN = torch.linspace(0.8, 1.2, GROUPS * HIDDEN).view(GROUPS, HIDDEN)


def scaled_norm(y, *, gain):
    return F.rms_norm(y, y.shape[-1:], eps=1e-6) * gain


def dropout(y):
    return F.dropout(y, 0.5)


def with_norm(form, device, **options):
    """A layer that normalises each expert's output, and the name of its gain."""
    post, learnable, name = {
        "epilogue": (NORM(eps=1e-6), {"gain": GAIN}, "post_inputs.gain"),
        "function": (scaled_norm, {"gain": 1.1}, "post_inputs.gain"),
        "module": (on(device or "cpu", nn.RMSNorm(HIDDEN, 1e-6)), None, "post_fn.weight"),
        "traced": (gt.trace(on(device or "cpu", nn.RMSNorm(HIDDEN, 1e-6))), None, "post_module.weight"),
    }[form]
    return experts(device, post=post, post_learnable=learnable, bias=True, **options), name


FORMS = pytest.mark.parametrize("form", ["epilogue", "function", "module", "traced"])


@FORMS
def test_values_and_gradients(form, device):
    (layer, name), arguments = with_norm(form, device), batch(device)

    def plain(tokens, ids, weights):
        gate, up = (torch.einsum("th,gnh->tgn", tokens.double(), layer.w1.double()) + layer.bias1).chunk(2, -1)
        y = torch.einsum("tgf,ghf->tgh", F.silu(gate) * up, layer.w2.double()) + layer.bias2
        y = scaled_norm(y, gain=layer.get_parameter(name))
        return (y.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1).to(tokens.dtype)

    assert list(layer.state_dict()) == ["w1", "w2", "bias1", "bias2", name]
    assert_near(step(layer, *arguments), step(layer, *arguments, call=plain))


@FORMS
def test_copies_and_a_compiler_give_the_same(form):
    (layer, name), (loaded, _), arguments = with_norm(form, "cpu"), with_norm(form, "cpu"), batch("cpu")
    layer.get_parameter(name).data.mul_(1.5)
    loaded.load_state_dict(layer.state_dict())
    expected = step(layer, *arguments)
    for twin in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert_identical(step(twin, *arguments), expected)
    torch._dynamo.reset()
    assert_near(step(layer, *arguments, call=torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)


def test_learnable_inputs_stay_float32():
    layer = with_norm("epilogue", "cpu", dtype=torch.float32)[0].bfloat16()
    assert_identical(layer.post_inputs["gain"].data, GAIN)
    layer.load_state_dict({name: value.bfloat16() for name, value in layer.state_dict().items()}, assign=True)
    assert_identical(layer.post_inputs["gain"].data, GAIN.bfloat16().float())


def test_meta_initialisation():
    with torch.device("meta"):
        learned = experts(None, post=NORM(eps=1e-6), post_learnable={"gain": GAIN}, dtype=torch.bfloat16)
        module = experts(None, post=nn.RMSNorm(HIDDEN), dtype=torch.bfloat16)
    for layer, name, initial in ((learned, "post_inputs.gain", GAIN), (module, "post_fn.weight", torch.ones(HIDDEN))):
        assert all(parameter.is_meta for parameter in layer.parameters())
        layer.to_empty(device="cpu").reset_parameters()
        assert_identical(layer.get_parameter(name).data, initial)


def test_the_seed_reaches_every_call(device):
    layer, (tokens, ids, weights) = experts(device, post=dropout), batch(device)
    offs, options = gt.offsets([10, 0, 20, 7], device), {"act": gt.swiglu, "post": dropout, "seed": 7}
    assert_identical(layer(tokens, ids, weights, seed=7), gt.moe(tokens, layer.w1, layer.w2, ids, weights, **options))
    expected = gt.expert_mlp(tokens, layer.w1, layer.w2, offs, **options)
    assert_identical(layer(tokens, offs=offs, seed=7), expected)
    assert_identical(layer.forward_sorted(tokens, offs, seed=7), expected)
    assert not torch.equal(layer.forward_sorted(tokens, offs), expected)


@pytest.mark.parametrize(
    ("post", "learnable", "message"),
    [
        (None, {"gain": 1}, "`post_learnable` is given without `post`"),
        ("norm", None, "`post` is a str"),
        (NORM(gain=GAIN), None, "`post` binds `gain` to a Tensor; expected a number, or `post_learnable`"),
        (NORM(eps=1), {"eps": 1}, "`post_learnable` has `eps`, which is also bound in `post`"),
        (NORM, {"gain": torch.ones(3)}, r"`post_learnable` gives `gain` shape \[3\]; .* to \[4, 32\]"),
        (scaled_norm, {"scale": 1}, "`post_learnable` has `scale`, which is no keyword-only parameter"),
        (gt.Epilogue("epilogue total(y[row, col]) { out z[row] = sum(y) }"), None, "expected one output"),
    ],
)
def test_refusals(post, learnable, message):
    with pytest.raises((TypeError, ValueError), match=message):
        experts("cpu", post=post, post_learnable=learnable)
