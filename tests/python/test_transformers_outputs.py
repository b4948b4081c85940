"""`set_activation` on one layer, and an activation's further outputs."""

import copy
import pickle

import pytest
import torch
from hf_models import EXPERTS, assert_same, build, experts_of, routed, step
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F

import grouptile as gt
from grouptile.transformers import further_outputs, set_activation
from layers import assert_near

TOKENS = torch.arange(40).view(2, 20)
SPARSE = gt.Epilogue("""
epilogue sparse(acc[row, 2*col], gain = 1) {
    let gate, up = acc
    out h[row, col] = gain * silu(gate) * up
    out l1[row] = sum(abs(h))
    out peak[group] = amax(abs(h))
}""")


def sparse():
    model = build("mixtral", "eager")
    set_activation(model, SPARSE, learnable={"gain": 1.0})
    return model


def gradients(model):
    loss = model(TOKENS, labels=TOKENS).loss + sum(each["l1"].mean() for each in further_outputs(model).values())
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("part", ["model.layers.1", "model.layers.1.mlp.experts"])
def test_one_layer_changes_and_the_others_do_not(part):
    model, reference = build("mixtral", "eager"), build("mixtral", "eager")
    assert set_activation(model.get_submodule(part), gt.reglu) == []
    experts_of(reference)[1].act_fn = torch.nn.ReLU()
    assert_same(step(model), step(reference))


@pytest.mark.parametrize("compiled", [False, True])
def test_further_outputs_have_their_values_and_gradients(compiled):
    model, (tokens, ids, weights) = sparse(), routed()
    layer = experts_of(model)[1]
    assert further_outputs(model) == {}
    torch.compiler.reset()
    (torch.compile(layer, fullgraph=True, backend="aot_eager") if compiled else layer)(tokens, ids, weights)
    [(name, outputs)] = further_outputs(model).items()
    assert name == "model.layers.1.mlp.experts" and list(outputs) == ["l1", "peak"]

    gate, up = torch.einsum("th,tknh->tkn", tokens, layer.gate_up_proj[ids]).chunk(2, -1)
    h = (F.silu(gate) * up).abs()
    peak = torch.stack([h[ids == expert].max() for expert in range(EXPERTS)])
    ours, theirs = (
        [l1.detach(), largest.detach(), *torch.autograd.grad(l1.sum(), layer.gate_up_proj)]
        for l1, largest in (outputs.values(), (h.sum(-1), peak))
    )
    assert_near(ours, theirs)


def test_a_loss_on_them_survives_checkpointing_unless_it_is_reentrant():
    model = sparse()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(gradients(model), gradients(sparse()))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    with pytest.warns(UserWarning, match="no gradient flows from the activation's output `l1`"):
        gradients(model)


def test_a_copy_starts_without_them():
    model = sparse()
    expected = gradients(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert further_outputs(twin) == {} and len(further_outputs(model)) == 2
        twin.zero_grad()
        assert_same(gradients(twin), expected)


def test_they_are_kept_under_peft():
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["act_fn"])
    plain, adapted = sparse(), get_peft_model(sparse(), config)
    for model in (plain, adapted):
        model(TOKENS)
    torch.testing.assert_close(*(list(further_outputs(model).values()) for model in (adapted, plain)))
