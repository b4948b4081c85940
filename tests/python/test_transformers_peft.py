"""PEFT's `target_parameters` on experts, against the same adapters on experts that PEFT merges them into."""

import copy
from functools import partial

import pytest
import torch
from hf_models import EXPERTS, FFN, HIDDEN, assert_same, build, experts_of, logits, routed, step
from peft import LoraConfig, PeftModel, get_peft_model
from peft.tuners.lora.layer import ParamWrapper
from test_transformers_quantized import LAYOUTS, dequantized, load, write
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import grouptile as gt
from grouptile.transformers import set_precision
from layers import assert_identical, assert_near, dtype_on, with_gradients

pytestmark = pytest.mark.usefixtures("one_thread")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]


def lora(targets=BOTH, r=3, **options):
    return LoraConfig(r=r, lora_alpha=5, target_modules=[], target_parameters=targets, **options)


def adapted(model, config=None):
    return randomised(get_peft_model(model, config or lora()))


def randomised(model):
    generator = torch.Generator().manual_seed(3)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.data = (0.05 * torch.randn(parameter.shape, generator=generator)).to(parameter)
    return model


def both(family="qwen3_moe", config=None, **changes):
    return [adapted(build(family, each, **changes), copy.deepcopy(config)) for each in ("grouptile", "eager")]


def wrapper_of(model):
    return next(module for module in model.modules() if isinstance(module, ParamWrapper))


@pytest.mark.parametrize(
    ("family", "config", "changes"),
    [
        ("qwen3_moe", lora(), {}),
        ("qwen3_moe", lora(), {"moe_intermediate_size": HIDDEN}),  # so that a transposed adapter would fit
        ("qwen3_moe", lora(["experts.down_proj"], use_rslora=True), {}),
        ("gpt_oss", lora(), {"intermediate_size": HIDDEN}),
        ("gpt_oss", lora([*BOTH, "experts.down_proj_bias"]), {}),
        ("nemotron_h", lora(["experts.up_proj", "experts.down_proj"]), {}),
    ],
)
def test_a_step_is_that_of_merged_weights(family, config, changes):
    assert_same(*map(step, both(family, config, **changes)))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_a_layer_on_each_device(family, device):
    ours, theirs = (wrapper_of(model).to(device, dtype_on(device)) for model in both(family))
    tokens, ids, weights = routed(dtype_on(device), device)
    tokens.requires_grad_()

    def step(layer, dtype):
        y = layer.to(dtype)(tokens.to(dtype), ids, weights.to(dtype)).to(tokens.dtype)
        leaves = [tokens, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
        return [each.to(tokens.dtype) for each in with_gradients(y, leaves)]

    assert_near(step(ours, tokens.dtype), step(theirs, torch.float64))


class Largest(TorchDispatchMode):
    """The most elements in any new memory."""

    elements = 0

    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        results = function(*arguments, **keywords or {})
        for result in results if isinstance(results, list | tuple) else [results]:
            if torch.is_tensor(result) and not function.is_view:
                self.elements = max(self.elements, result.untyped_storage().nbytes() // result.itemsize)
        return results


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_no_merged_weight_is_made(family):
    def largest(model):
        with Largest() as mode:
            wrapper_of(model)(*routed()).sum().backward()
        return mode.elements

    ours, theirs = map(largest, both(family))
    assert 0 < ours < EXPERTS * HIDDEN * FFN <= theirs


def test_merging_unmerging_and_disabling():
    (model, reference), plain = both(), {"logits": logits(build("qwen3_moe", "eager"))}
    expected = {"logits": logits(reference)}
    assert not torch.allclose(expected["logits"], plain["logits"], atol=1e-2)
    for change in (model.merge_adapter, model.unmerge_adapter, model.merge_adapter):
        change()
        assert_same({"logits": logits(model)}, expected)
    with model.disable_adapter():
        assert_same({"logits": logits(model)}, plain)
    assert_same({"logits": logits(model)}, expected)
    assert_same({"logits": logits(model.merge_and_unload())}, expected)
    assert_same({"logits": logits(both()[0].unload())}, plain)


@pytest.mark.parametrize("active", [["second"], ["default", "second"]])
def test_several_adapters(active):
    models = both()
    for model in models:
        model.add_adapter("second", lora(r=2))
        randomised(model).base_model.set_adapter(active)
    assert_same(*map(step, models))


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_gradient_checkpointing(use_reentrant):
    model, reference = both()
    model.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    model.enable_input_require_grads()
    assert_same(step(model.train()), step(reference))


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_loads_under_either_implementation(family, tmp_path):
    for model, other in zip(both(family), ("eager", "grouptile")):
        model.save_pretrained(tmp_path / other)
        loaded = PeftModel.from_pretrained(build(family, other), tmp_path / other)
        assert_same({"logits": logits(loaded)}, {"logits": logits(model)})


def test_grouptile_can_be_selected_and_left_afterwards():
    expected, model = map(logits, both()), both()[1]
    for implementation in ("grouptile", "eager"):
        model.set_experts_implementation(implementation)
        assert_identical(logits(model), next(expected))


def test_it_compiles_without_a_break():
    layer = wrapper_of(both()[0])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    leaves = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    assert_identical(with_gradients(compiled(*routed()), leaves), with_gradients(layer(*routed()), leaves))


def test_float32_adapters_and_tokens_on_bf16_experts(device):
    layer = wrapper_of(adapted(build("qwen3_moe", "grouptile").to(device, torch.bfloat16)))
    tokens, ids, weights = routed(device=device)
    assert layer.lora_A["default"].weight.dtype == torch.float32
    assert_identical(layer(tokens, ids, weights), layer(tokens.bfloat16(), ids, weights).float())


def test_a_precision_is_that_of_the_base():
    model = adapted(build("qwen3_moe", "grouptile", moe_intermediate_size=64), lora(["experts.down_proj"]))
    set_precision(model, "mxfp8")
    layer, (tokens, ids, weights) = wrapper_of(model), routed()
    a, b = layer.lora_A["default"].weight.view(EXPERTS, 3, -1), layer.lora_B["default"].weight.view(-1, 3, EXPERTS)
    w1, w2 = layer.base_layer.gate_up_proj, gt.LoRA(layer.base_layer.down_proj, a, b.permute(2, 0, 1), 5 / 3)
    assert_identical(layer(tokens, ids, weights), gt.moe(tokens, w1, w2, ids, weights, gt.swiglu, precision="mxfp8"))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_adapter_on_a_quantised_checkpoint_fits_the_dequantised_one(layout, tmp_path, device):
    write(tmp_path, layout)
    model = load(tmp_path, device)
    names = list(model.state_dict())
    model = adapted(model)
    model.save_pretrained(tmp_path / "adapter")
    reference = PeftModel.from_pretrained(dequantized(tmp_path, layout), tmp_path / "adapter", is_trainable=True)
    tokens = torch.randn(40, 256, generator=torch.Generator().manual_seed(0)).to(model.dtype)

    def step(layer, x):
        ids = torch.arange(80, device=x.device).view(40, 2) % EXPERTS
        leaves = [parameter for parameter in layer.parameters() if parameter.requires_grad]
        return [each.float().cpu() for each in with_gradients(layer(x, ids, x[:, :2].sigmoid()), leaves)]

    got, expected = step(wrapper_of(model), tokens.to(device)), step(wrapper_of(reference.cpu()), tokens.float())
    assert len(got) == 5
    # One rounding to e4m3 is off by 2.7% in the mean, and a gradient has met those of three GEMMs.
    bound = 0.08 if "scales" in layout else 1e-5 if device == "cpu" else 0.02
    assert all((ours - exact).norm() < bound * exact.norm() for ours, exact in zip(got, expected))

    again = PeftModel.from_pretrained(load(tmp_path, device), tmp_path / "adapter", is_trainable=True)
    assert_identical(step(wrapper_of(again), tokens.to(device)), got)
    with pytest.raises(ValueError, match="_proj` of `.*Experts` is quantised, so no adapter can be merged into it"):
        model.merge_and_unload()
    assert list(again.unload().state_dict()) == names


def test_an_unknown_layout_is_refused(monkeypatch):
    def ranks_last(wrapper, adapter):
        a, b, experts = wrapper.lora_A[adapter].weight, wrapper.lora_B[adapter].weight, wrapper.num_experts
        return wrapper.scaling[adapter] * b.unflatten(1, (experts, -1)).transpose(0, 1) @ a.unflatten(0, (experts, -1))

    monkeypatch.setattr(ParamWrapper, "get_delta_weight", ranks_last)
    with pytest.raises(ValueError, match="PEFT lays out `lora_A` and `lora_B` for `down_proj` of `Qwen3MoeExperts`"):
        logits(both()[0])


@pytest.mark.parametrize("option", [{"use_dora": True}, {"lora_dropout": 0.1}, {"lora_bias": True}])
def test_peft_itself_refuses_variants_on_experts(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        both(config=lora(**option))


def test_an_adapter_for_each_sequence_is_refused():
    with pytest.raises(ValueError, match="does not support mixed"):
        both()[0].eval()(input_ids=torch.arange(4)[None], adapter_names=["default"])


def test_a_cached_parametrisation_has_a_gradient_in_the_first_call():
    layer = experts_of(build("qwen3_moe", "grouptile"))[0]
    weight = layer.down_proj
    parametrize.register_parametrization(layer, "down_proj", torch.nn.Tanh())
    with parametrize.cached():
        layer(*routed()).sum().backward()
    assert weight.grad.any()


@pytest.mark.parametrize("is_subclass", [False, True])
def test_another_forward_gets_the_adapters_too(is_subclass):
    class Subclass(Qwen3MoeExperts):
        def forward(self, tokens, ids, weights, **_):
            return Qwen3MoeExperts.forward(self, tokens, ids, weights)

    for model in (models := both()):
        layer = wrapper_of(model).get_base_layer()
        if is_subclass:
            layer.__class__ = Subclass
        else:
            layer.forward = partial(Subclass.forward, layer)
    assert_same(*map(step, models))
