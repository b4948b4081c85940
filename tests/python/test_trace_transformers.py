"""`set_activation` with a function or a module."""

import copy

import pytest
import torch
from hf_models import FFN, assert_same, build, experts_of, learnables, logits, routed, step, train
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM

from grouptile.transformers import set_activation


class Blend(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.gain = nn.Parameter(torch.tensor([0.75, 0.25])), nn.Parameter(torch.linspace(1, 2, FFN))
        self.register_buffer("shift", torch.tensor(0.125))
        self.beta = 1.5

    def forward(self, gate, up):
        return (self.weight[0] * F.silu(self.beta * gate) + self.weight[1] * gate.tanh()) * self.gain * up + self.shift


def with_gate(function):
    """A model that runs `function` in PyTorch."""
    model = build("mixtral", "batched_mm")
    for layer in experts_of(model):
        layer._apply_gate = lambda x: function(*x.chunk(2, -1))
    return model


def test_a_function_is_followed_and_saved_as_it_is_then(tmp_path):
    beta = 1.0

    def function(gate, up, *, gain=1.0):
        return gain * gate * torch.sigmoid(beta * gate) * up

    model = build("mixtral", "eager")
    assert len(set_activation(model, function, learnable={"gain": 1.0})) == 2
    for beta in (1.0, 0.5, 2.0):  # noqa: B007
        assert_same(step(model), step(with_gate(function)))
    train(model).save_pretrained(tmp_path)
    torch.testing.assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path)), logits(model))


def test_each_layer_learns_its_own_copy_of_a_modules_parameters(tmp_path):
    model, module = build("mixtral", "eager"), Blend()
    set_activation(model, module)
    assert [name.rpartition(".")[2] for name in learnables(model)] == ["weight_0", "weight_1", "gain"] * 2
    module.beta = 0.5
    reference = with_gate(module)
    assert_same(step(model), step(reference))
    first, second = (layer.act_fn for layer in experts_of(model))
    torch.testing.assert_close(first.gain.grad + second.gain.grad, module.gain.grad)
    torch.testing.assert_close((first.weight_1.grad + second.weight_1.grad)[0], module.weight.grad[1])

    train(model).save_pretrained(tmp_path)
    for twin in (AutoModelForCausalLM.from_pretrained(tmp_path), copy.deepcopy(model)):
        torch.testing.assert_close(logits(twin), logits(model))


@pytest.mark.parametrize("act", [Blend(), lambda gate, up: F.mish(gate) * up])
def test_compiled(act):
    model = build("mixtral", "eager")
    set_activation(model, act)
    layer = experts_of(train(model))[0]
    torch._dynamo.reset()
    torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(*routed()), layer(*routed()))


def test_what_does_not_fit_the_model_is_refused():
    class Moody(nn.Module):
        def forward(self, gate, up):
            return gate * up if self.training else gate

    module = Moody()
    for family, act, message in [
        ("mixtral", nn.ReLU(), "is gated"),
        ("gpt_oss", nn.GLU(), "`pairs` is 'interleave:1'; expected 'halves'"),
        ("mixtral", module, "differs between training and evaluation"),
    ]:
        with pytest.raises(ValueError, match=message):
            set_activation(build(family, "eager"), act)
    assert module.training
