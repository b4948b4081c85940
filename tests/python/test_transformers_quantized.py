"""FP8 and MXFP4 checkpoints through `from_pretrained`, against the weights that transformers dequantises from them."""

import copy
import json
import re

import pytest
import torch
from hf_models import FIRST, LEARNED, VOCABULARY, assert_same, build, config_of, experts_of, learnables, train
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from test_transformers import Routing
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import FP8GroupedLinear
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.trainer_utils import validate_quantization_for_training

import grouptile as gt
from grouptile.transformers import set_activation
from grouptile.transformers._dense import fp8_linear_forward
from grouptile.transformers._quantizers import Fp8Quantizer, check_method
from layers import assert_identical, with_gradients

pytestmark = pytest.mark.usefixtures("one_thread")
E8M0 = torch.float8_e8m0fnu
HIDDEN, EXPERTS = 256, 8
QWEN = {"hidden_size": HIDDEN, "head_dim": 64, "moe_intermediate_size": 256, "initializer_range": 0.05}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
# The experts' format, the type of their scales in the file, and what the `quantization_config` has beside `FP8`.
BLOCK_SCALED = {
    "float32 scales": ("fp8_128x128", torch.float32, {}),
    "bf16 scales": ("fp8_128x128", torch.bfloat16, {}),
    "e8m0 scales": ("fp8_128x128", E8M0, {"scale_fmt": "ue8m0"}),
    "e8m0 scales as bytes": ("fp8_128x128", torch.uint8, {"scale_fmt": "ue8m0"}),
    "mxfp8": ("mxfp8", torch.uint8, {"quant_method": "mxfp8", "scale_fmt": "ue8m0", "weight_block_size": [1, 32]}),
    "fp4 experts": ("mxfp4", E8M0, {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}),
}
LAYOUTS = [*BLOCK_SCALED, "gpt-oss"]
both_methods = pytest.mark.parametrize("layout", ["float32 scales", "gpt-oss"])


def write(folder, layout, quantization=(), **changes):
    """Saves a tiny checkpoint, and returns its tensors. FP8 has each expert's matrices apart, and FP8 attention."""
    is_oss = layout == "gpt-oss"
    sizes = {"hidden_size": HIDDEN, "intermediate_size": 96, "initializer_range": 0.05} if is_oss else QWEN
    build("gpt_oss" if is_oss else "qwen3_moe", "eager", **(sizes | changes)).bfloat16().save_pretrained(folder)
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    for name in [name for name in tensors if re.search(r"_proj$" if is_oss else r"_proj\.weight$", name)]:
        tensors |= in_blocks(name, tensors.pop(name)) if is_oss else block_scaled(name, tensors[name], layout)
    method = {"quant_method": "mxfp4"} if is_oss else FP8 | BLOCK_SCALED[layout][2]
    config |= {"quantization_config": method | dict(quantization), "expert_dtype": method.get("expert_dtype", "fp8")}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return tensors


def in_blocks(name, weight):
    w = gt.quantize(weight.mT, "mxfp4")
    return {f"{name}_blocks": w.values.unflatten(-1, (-1, 16)), f"{name}_scales": w.scales.view(torch.uint8)}


def block_scaled(name, weight, layout):
    format, dtype, _ = BLOCK_SCALED[layout]
    w = gt.quantize(weight, "fp8_128x128" if format == "mxfp4" and "experts" not in name else format)
    scales = w.scales.to(E8M0).view(dtype) if dtype.itemsize == 1 else w.scales.to(dtype)
    return {name: w.values.view(torch.int8) if w.format == "mxfp4" else w.values, f"{name}_scale_inv": scales}


def load(folder, device="cpu", **options):
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    defaults = {"experts_implementation": "grouptile", "attn_implementation": "eager", "dtype": dtype}
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **(defaults | options))
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.to(device)


def dequantized(folder, layout, implementation="eager"):
    config = (Mxfp4Config if layout == "gpt-oss" else FineGrainedFP8Config)(dequantize=True)
    return load(folder, quantization_config=config, experts_implementation=implementation).float()


def step(model):
    """The logits, and the gradient of the embeddings, which has come through every layer."""
    tokens = torch.randint(VOCABULARY, (2, 19), generator=torch.Generator().manual_seed(1)).to(model.device)
    output = model(tokens, labels=tokens)
    (gradient,) = torch.autograd.grad(output.loss, model.get_input_embeddings().weight)
    return {"logits": output.logits.detach().float().cpu(), "embeddings": gradient.float().cpu()}


def routed(model):
    generator = torch.Generator().manual_seed(2)
    tokens, weights = (torch.randn(9, k, generator=generator).to(model.device, model.dtype) for k in (HIDDEN, 2))
    return tokens.requires_grad_(), torch.arange(18, device=model.device).view(9, 2) % EXPERTS, weights.requires_grad_()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_model_is_the_dequantised_one_but_for_the_rounding_of_its_activations(layout, tmp_path, device):
    write(tmp_path, layout)
    with Routing() as routing:
        expected = step(dequantized(tmp_path, layout))
    with Routing([chosen.to(device) for chosen in routing.chosen]):
        got = step(load(tmp_path, device))
    if layout in ("gpt-oss", "mxfp8") and device == "cpu":  # nothing is rounded
        assert_same(got, expected)
    # One rounding to e4m3 is off by 2.7% in the mean, and a gradient has met those of about 30 GEMMs.
    bound = 0.05 if layout in ("gpt-oss", "mxfp8") else 0.15
    assert all((got[name] - exact).norm() < bound * exact.norm() for name, exact in expected.items())


@pytest.mark.parametrize("layout", BLOCK_SCALED)
def test_fp8_experts_are_one_moe_over_the_checkpoints_tensors(layout, tmp_path, device):
    def stacked(suffix, *matrices):
        names = [[f"model.layers.0.mlp.experts.{at}.{each}.{suffix}" for each in matrices] for at in range(EXPERTS)]
        return torch.stack([torch.cat([tensors[name] for name in joined]) for joined in names]).to(device)

    def weight(*matrices):
        values, scales = stacked("weight", *matrices), stacked("weight_scale_inv", *matrices)
        scales = scales.view(E8M0) if scales.itemsize == 1 else scales
        if format == "fp8_128x128":
            return gt.Quantized(format, values, scales.float())
        return gt.Quantized(format, values.view(torch.uint8) if format == "mxfp4" else values, scales)

    tensors, format, model = write(tmp_path, layout), BLOCK_SCALED[layout][0], load(tmp_path, device)
    (tokens, ids, weights), precision = routed(model), "fp8_block" if format == "fp8_128x128" else None
    w1, w2 = weight("gate_proj", "up_proj"), weight("down_proj")
    outputs = (
        experts_of(model)[0](tokens, ids, weights),
        gt.moe(tokens, w1, w2, ids, weights, gt.swiglu, precision=precision),
    )
    assert_identical(*(with_gradients(y, [tokens, weights]) for y in outputs))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_backward_reads_the_packed_weights_where_they_lie(layout, tmp_path):
    write(tmp_path, layout)
    model, saved, large = load(tmp_path), [], EXPERTS * HIDDEN * 32
    experts = experts_of(model)[0]
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        experts(*routed(model))
    weights = [parameter for parameter in experts.parameters() if parameter.numel() >= large]
    assert [(weight.itemsize, weight.requires_grad) for weight in weights] == [(1, False)] * 2
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() >= large} == {each.data_ptr() for each in weights}


@both_methods
def test_saving_writes_the_checkpoint_that_was_loaded(layout, tmp_path):
    tensors = write(tmp_path / "first", layout)
    load(tmp_path / "first", dtype=torch.bfloat16).save_pretrained(tmp_path / "second")
    saved = load_file(tmp_path / "second" / "model.safetensors")
    assert_identical(*({name: tensor.float() for name, tensor in each.items()} for each in (saved, tensors)))
    assert_identical(*(step(dequantized(tmp_path / name, layout)) for name in ("second", "first")))


@both_methods
def test_a_new_activation_trains_and_comes_back(layout, tmp_path):
    write(tmp_path / "first", layout)
    model = load(tmp_path / "first")
    set_activation(model, LEARNED, learnable=FIRST)
    train(model).save_pretrained(tmp_path / "second")
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "second", attn_implementation="eager")
    assert_identical(learnables(loaded), learnables(model))
    torch.save(model, tmp_path / "whole.pt")
    for other in (loaded, copy.deepcopy(model), torch.load(tmp_path / "whole.pt", weights_only=False)):
        assert_identical(step(other), step(model))


@both_methods
def test_adapters_on_the_attention_can_be_trained(layout, tmp_path):
    write(tmp_path, layout)
    model = get_peft_model(load(tmp_path), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    validate_quantization_for_training(model)  # as `Trainer` does
    model.gradient_checkpointing_enable()
    tokens = torch.arange(20)[None]
    model.train()(tokens, labels=tokens).loss.backward()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    assert len(trained) == 4 and all(parameter.grad.any() for parameter in trained)


@both_methods
def test_every_parameter_that_asks_for_a_gradient_gets_one(layout, tmp_path):
    write(tmp_path, layout)
    model, tokens = load(tmp_path), torch.arange(20)[None]
    model(tokens, labels=tokens).loss.backward()
    assert all((parameter.grad is not None) == parameter.requires_grad for parameter in model.parameters())


@both_methods
def test_offloaded_and_compiled_layers_give_the_same(layout, tmp_path):
    write(tmp_path, layout)
    model, tokens = load(tmp_path), torch.arange(20)[None]
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    offloaded = AutoModelForCausalLM.from_pretrained(
        tmp_path,
        dtype=torch.float32,
        experts_implementation="grouptile",
        attn_implementation="eager",
        device_map=places | {"model.layers.1": "disk"},
        offload_folder=tmp_path / "offloaded",
    )
    with torch.no_grad():
        assert_identical(offloaded(tokens).logits, model(tokens).logits)
    experts = experts_of(model)[0]
    assert_identical(torch.compile(experts, backend="eager")(*routed(model)), experts(*routed(model)))


@both_methods
def test_a_model_that_is_dequantised_on_request_runs_as_a_plain_one(layout, tmp_path):
    write(tmp_path, layout)
    model = dequantized(tmp_path, layout, "grouptile")
    assert experts_of(model)[0].down_proj.requires_grad
    assert_same(step(model), step(dequantized(tmp_path, layout)))


def test_a_layer_that_the_checkpoint_leaves_unquantised_stays_plain(tmp_path):
    layer = "model.layers.1.mlp.experts"
    write(tmp_path / "all", "gpt-oss")
    tensors = write(tmp_path / "some", "gpt-oss", {"modules_to_not_convert": [layer]})
    reference = dequantized(tmp_path / "all", "gpt-oss")
    for name in (f"{layer}.gate_up_proj", f"{layer}.down_proj"):
        del tensors[f"{name}_blocks"], tensors[f"{name}_scales"]
        tensors[name] = reference.get_parameter(name).detach()
    save_file(tensors, tmp_path / "some" / "model.safetensors", {"format": "pt"})
    assert_same(step(load(tmp_path / "some")), step(reference))


def test_a_model_that_is_quantised_to_fp8_while_it_loads_runs(tmp_path):
    build("qwen3_moe", "eager", **QWEN).save_pretrained(tmp_path / "plain")
    model = load(tmp_path / "plain", quantization_config=FineGrainedFP8Config())
    model.save_pretrained(tmp_path / "fp8")
    assert experts_of(model)[0].down_proj.dtype == torch.float8_e4m3fn
    assert_identical(step(model), step(load(tmp_path / "fp8")))


def test_fp8_experts_that_transformers_loaded_can_select_grouptile(tmp_path, monkeypatch):
    write(tmp_path, "float32 scales")
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)  # it wants a GPU
    theirs, ours = load(tmp_path, experts_implementation="eager"), load(tmp_path)
    assert type(theirs.hf_quantizer) is FineGrainedFP8HfQuantizer
    theirs.set_experts_implementation("grouptile")
    assert_identical(*(experts_of(model)[0](*routed(model)) for model in (theirs, ours)))


def test_a_grouped_dense_layer_multiplies_each_part_of_its_input(device):
    layer, generator = FP8GroupedLinear(128, 3 * 128, 3, (128, 128), has_bias=True), torch.Generator().manual_seed(0)
    x, w = (torch.randint(-2, 3, shape, generator=generator).float() for shape in [(2, 5, 3, 128), (3, 128, 128)])
    x[..., 0] = 3.5  # so that its scales are powers of two
    layer.weight.data, layer.weight_scale_inv.data = w.flatten(0, 1).to(layer.weight), torch.tensor([[1], [2], [0.5]])
    layer.bias.data = torch.arange(3 * 128.0) % 7
    product = torch.einsum("btgk,gnk,g->btgn", x, w, layer.weight_scale_inv[:, 0]).bfloat16()
    got = fp8_linear_forward(layer.to(device), x.to(device, torch.bfloat16))
    assert_identical(got, product.to(device) + layer.bias.view(3, 128).bfloat16())


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        ({"activation_scheme": "static"}, 'does not run FP8 with `activation_scheme="static"`'),
        ({"weight_block_size": [64, 64]}, "`weight_block_size` is [64, 64]"),
        ({"weight_block_size": None}, "`weight_block_size` is None"),
        ({"quant_method": "modelopt"}, "loads checkpoints whose `quant_method` is `modelopt`"),
        (
            {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"strategy": "tensor_group"}}}},
            "compressed-tensors' NVFP4 experts without their global scales",
        ),
    ],
)
def test_other_layouts_are_refused_by_name(quantization, message, tmp_path):
    write(tmp_path, "float32 scales", quantization)
    with pytest.raises(ValueError, match=re.escape(message)):
        load(tmp_path)


def test_fp8_experts_whose_blocks_hold_gate_and_up_are_refused(tmp_path):
    write(tmp_path, "float32 scales", moe_intermediate_size=224)
    with pytest.raises(ValueError, match="224 rows each of gate and up, so one block of 128 x 128 would hold both"):
        step(load(tmp_path))


def test_fp8_experts_keep_their_limit(tmp_path):
    write(tmp_path / "free", "mxfp8")
    write(tmp_path / "limited", "mxfp8", swiglu_limit=0.5)
    model, plain = load(tmp_path / "limited"), experts_of(dequantized(tmp_path / "free", "mxfp8", "batched_mm"))[0]
    plain._apply_gate = lambda x: plain.act_fn(x.chunk(2, -1)[0].clamp(max=0.5)) * x.chunk(2, -1)[1].clamp(-0.5, 0.5)
    torch.testing.assert_close(experts_of(model)[0](*routed(model)), plain(*routed(model)))


def test_experts_that_transformers_dequantises_unasked_give_a_warning():
    method = {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": {"strategy": "channel"}}}}
    with pytest.warns(RuntimeWarning, match="transformers dequantises the experts of a compressed-tensors checkpoint"):
        check_method(config_of("qwen3_moe", quantization_config=method), None)


def test_a_parametrisation_that_would_be_rounded_into_fp8_weights_is_refused(tmp_path):
    write(tmp_path, "float32 scales")
    model = load(tmp_path)
    torch.nn.utils.parametrize.register_parametrization(experts_of(model)[0], "down_proj", torch.nn.Identity())
    with pytest.raises(ValueError, match="`down_proj` of `.*FP8Experts` is quantised, so a parametrisation"):
        model(torch.arange(20)[None])


@pytest.mark.parametrize("flag", ["is_transposed", "is_concatenated", "has_post_expert_norm"])
def test_experts_that_fp8_experts_cannot_stand_for_are_refused(flag):
    model = build("qwen3_moe", "grouptile")
    layer = experts_of(model)[1]
    setattr(layer, flag, not getattr(layer, flag, False))
    with pytest.raises(ValueError, match=f"`Qwen3MoeExperts` has `{flag}=.*`FP8Experts` does not keep"):
        Fp8Quantizer(FineGrainedFP8Config()).preprocess_model(model)


def test_fp8_weights_that_were_cast_are_refused(tmp_path):
    write(tmp_path, "float32 scales")
    model = load(tmp_path)
    with pytest.raises(TypeError, match="`FP8Experts` has weights of type torch.bfloat16 beside FP8's scales"):
        experts_of(model)[0].bfloat16()(*routed(model))


def test_mxfp4_experts_cannot_leave_grouptile_or_be_made_while_loading(tmp_path):
    write(tmp_path / "mxfp4", "gpt-oss")
    for choice in ("eager", {"": "eager"}):
        with pytest.raises(ValueError, match="`GptOssForCausalLM` has MXFP4 experts that only grouptile can run"):
            load(tmp_path / "mxfp4").set_experts_implementation(choice)
    build("gpt_oss", "eager").save_pretrained(tmp_path / "plain")
    with pytest.raises(ValueError, match="does not quantise a model to MXFP4 while it loads"):
        load(tmp_path / "plain", quantization_config=Mxfp4Config())
