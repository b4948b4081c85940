"""The learnable inputs of `set_activation`: float32 beside 16-bit weights, under the wrappers that people use."""

import copy
from pathlib import Path

import accelerate
import peft
import pytest
import torch
from hf_models import EXPERTS, FFN, FIRST, LEARNED, build, experts_of, learnables, logits, routed, step, train
from test_distributed import torchrun
from transformers import AutoModelForCausalLM

from grouptile.transformers import set_activation

RAMP = FIRST | {"gain": torch.linspace(1, 2, FFN)}


def changed(model):
    set_activation(model, LEARNED, learnable=RAMP)
    return model


def test_small_steps_move_them_beside_bf16_weights(device):
    model = changed(build("mixtral", "eager").to(device, torch.bfloat16))
    optimizer = torch.optim.AdamW(learnables(model).values(), lr=1e-4, weight_decay=0)
    step(model)
    optimizer.step()
    for layer in experts_of(model):
        assert abs(layer.act_fn.beta.item() - 1) == pytest.approx(1e-4, rel=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_converting_the_model_rounds_no_input(dtype):
    model, shift = build("mixtral", "eager"), torch.randn(2 * FFN)
    set_activation(model, LEARNED(shift=shift), learnable={"beta": 1.001, "gain": 1.001})
    before = copy.deepcopy(learnables(model))
    model.to(dtype)
    torch.testing.assert_close(learnables(model), before, rtol=0, atol=0)
    assert experts_of(model)[0].act_fn(shift.device).inputs["shift"] is shift


def test_a_bound_parameter_stays_its_owners():
    model, beta = build("mixtral", "eager"), torch.nn.Parameter(torch.ones(1))
    assert set_activation(model, LEARNED(beta=beta, gain=torch.ones(EXPERTS, FFN), shift=torch.zeros(2 * FFN))) == []
    step(model.bfloat16())
    assert beta.grad.any()


@pytest.mark.parametrize("source", ["set_activation", "config"])
@pytest.mark.parametrize("initialized", [False, True])
def test_they_have_their_first_values_after_meta_initialisation(source, initialized):
    real = changed(build("mixtral", "eager"))
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(real.config) if source == "config" else build("mixtral", "eager")
        if source == "set_activation":
            changed(model)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.to_empty(device="cpu")
    if initialized:
        train(model).init_weights()
    torch.testing.assert_close(learnables(model), learnables(real), rtol=0, atol=0)


def test_initialising_a_live_model_again_keeps_what_they_have_learned():
    model = train(changed(build("mixtral", "eager")))
    before = logits(model)
    model.init_weights()
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize("offloaded_first", [False, True])
def test_they_survive_offloading(offloaded_first, device):
    def change(model):
        set_activation(model, LEARNED(gain=torch.linspace(1, 2, FFN).repeat(EXPERTS, 1)), learnable=first)
        return model

    first, arguments = {"beta": 1.3, "shift": 0.1}, routed(torch.bfloat16, device)
    expected = experts_of(change(build("mixtral", "eager").bfloat16()).to(device))[0](*arguments)
    model = build("mixtral", "eager").bfloat16()
    if offloaded_first:
        change(accelerate.cpu_offload(model, execution_device=torch.device(device)))
    else:
        accelerate.cpu_offload(change(model), execution_device=torch.device(device))
    layer = experts_of(model)[0]
    for _ in range(2):
        assert layer.down_proj.is_meta
        assert torch.equal(layer(*arguments), expected)


def test_peft_trains_and_saves_them(tmp_path):
    def base():
        return changed(build("mixtral", "eager").bfloat16())

    model = peft.get_peft_model(base(), peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["act_fn"]))
    trained = {name: parameter for name, parameter in learnables(model).items() if parameter.requires_grad}
    assert [parameter.dtype for parameter in trained.values()] == [torch.float32] * 6
    before = logits(model)
    model(input_ids=torch.arange(40).view(2, 20)).logits.float().square().mean().backward()
    assert all(parameter.grad.any() for parameter in trained.values())
    torch.optim.AdamW(trained.values(), lr=0.05).step()
    after = logits(model)
    assert not torch.equal(after, before)
    with model.disable_adapter():
        assert torch.equal(logits(model), before)

    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(peft.PeftModel.from_pretrained(base(), tmp_path / "adapter")), after)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(list(learnables(loaded).values()), list(trained.values()), rtol=0, atol=0)


def test_they_train_under_ddp_and_fsdp2():
    torchrun(2, Path(__file__).with_name("hf_sharded.py"))
