"""`patch`, against the same model without it."""

import copy
import json
import pickle
import re

import accelerate
import pytest
import torch
from hf_models import FFN, FIRST, HIDDEN, LEARNED, assert_same, build, build_composite, learnables, logits, step, train
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from test_transformers_peft import BOTH, adapted, lora
from test_transformers_quantized import load, write
from torch import nn
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import grouptile as gt
from grouptile.transformers import further_outputs, patch, set_activation, set_precision
from layers import assert_identical, assert_near, dtype_on, with_gradients

pytestmark = pytest.mark.usefixtures("one_thread")
MLPS = ["model.layers.0.mlp", "model.layers.1.mlp"]
# What each family's config needs, and the ends of the names that `patch` returns.
FAMILIES = {
    "llama": ({"mlp_bias": True}, ["0.mlp", "1.mlp"]),
    "phi3": ({}, ["0.mlp", "1.mlp"]),
    "gemma": ({}, ["0.mlp", "1.mlp"]),
    "qwen2_moe": (
        {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 40, "mlp_only_layers": [0]},
        ["0.mlp", "1.mlp.experts", "1.mlp.shared_expert"],
    ),
    "llama4_text": (
        {"num_local_experts": 4, "intermediate_size_mlp": 40, "interleave_moe_layer_step": 2},
        ["0.feed_forward", "1.feed_forward.experts", "1.feed_forward.shared_expert"],
    ),
    "nemotron_h": ({}, ["0.mixer.experts", "0.mixer.shared_experts", "2.mixer.experts", "2.mixer.shared_experts"]),
}
DENSE = ["gate_proj", "up_proj", "down_proj"]


def plain(family="llama", **changes):
    model = build(family, None, **FAMILIES[family][0] | changes)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.bias"):
            nn.init.normal_(parameter, std=0.1)
    return model


def patched(family="llama", **changes):
    patch(model := plain(family, **changes))
    return model


def first_mlp(model):
    return model.get_submodule(next(name for name, _ in model.named_modules() if name.endswith("layers.0.mlp")))


def rows(device="cpu", dtype=torch.float32, width=HIDDEN):
    return torch.randn(3, 7, width, generator=torch.Generator().manual_seed(0)).to(device, dtype).requires_grad_()


def layer_step(layer, x):
    y = layer(x)
    leaves = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    return with_gradients(y if torch.is_tensor(y) else y[0], leaves)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_is_the_models_own_and_no_linear_layer_runs(family, monkeypatch):
    model, reference = plain(family), plain(family)
    names, expected = patch(model), step(reference)
    assert [name.partition("layers.")[2] for name in names] == FAMILIES[family][1]
    assert patch(model) == names
    assert list(model.state_dict()) == list(reference.state_dict())

    used, linear = set(), F.linear
    monkeypatch.setattr(F, "linear", lambda x, weight, bias=None: used.add(weight) or linear(x, weight, bias))
    assert_same(step(model), expected)
    assert used and not used & {parameter for name in names for parameter in model.get_submodule(name).parameters()}


@pytest.mark.parametrize(
    ("family", "path"), [("llama", MLPS[0]), ("phi3", MLPS[0]), ("llama4_text", "model.layers.1.feed_forward")]
)
def test_a_layer_on_each_device(family, path, device):
    dtype = dtype_on(device)
    ours, theirs = (model.get_submodule(path).to(device, dtype) for model in (patched(family), plain(family)))
    assert_near(layer_step(ours, rows(device, dtype)), layer_step(theirs, rows(device, dtype)))


def test_llama_4s_experts_still_take_equal_runs_of_rows():
    layers = (model.model.layers[1].feed_forward.experts for model in (patched("llama4_text"), plain("llama4_text")))
    assert_near(*(layer_step(layer, rows().flatten(0, 1)[:20]) for layer in layers))


class Odd(nn.Module):
    """It calls up before the gate, has a bias on one of them, and does more before and after."""

    def __init__(self, gate=F.silu):
        super().__init__()
        torch.manual_seed(0)
        self.c, self.b, self.a = nn.Linear(FFN, 8), nn.Linear(HIDDEN, FFN), nn.Linear(HIDDEN, FFN, bias=False)
        self.norm, self.gate, self.gain = nn.LayerNorm(HIDDEN), gate, 2.0

    def forward(self, x):
        x = self.norm(x)
        return self.c(self.b(x) * self.gain * self.gate(self.a(x))).tanh() + x[..., :8]


def test_an_mlp_is_found_by_what_it_does():
    model, reference = nn.Sequential(Odd()), Odd()
    assert patch(model) == ["0"]
    model[0].gain = reference.gain = 3.0
    assert_near(layer_step(model, rows()), layer_step(reference, rows()))
    set_activation(model, gt.geglu)
    reference.gate, reference.gain = F.gelu, 1.0
    assert_near(layer_step(model, rows()), layer_step(reference, rows()))


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen2_moe", "llama4_text"])
@pytest.mark.parametrize("act", [gt.geglu, lambda gate, up: F.gelu(gate) * up], ids=["epilogue", "function"])
def test_set_activation_changes_every_layer(family, act):
    model = patched(family)
    set_activation(model, act)
    assert_same(step(model), step(plain(family, hidden_act="gelu")))


@pytest.mark.parametrize("family", ["llama", "qwen2_moe", "llama4_text"])
@pytest.mark.parametrize("is_whole", [True, False])
def test_a_new_activation_trains_and_comes_back(family, is_whole, tmp_path):
    model = patched(family)
    added = set_activation(model if is_whole else model.model.layers[1], LEARNED, learnable=FIRST)
    assert len(added) == 3 * (len(FAMILIES[family][1]) - (not is_whole))
    train(model).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert_identical(learnables(loaded), learnables(model))
    assert_same(step(loaded), step(model))
    assert json.loads((tmp_path / "config.json").read_text())["fusion_config"] == {"grouptile": True}
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_identical(step(other), step(model))


def test_a_language_model_inside_another_comes_back(tmp_path):
    patch(model := build_composite(family="llama"))
    set_activation(model, LEARNED, learnable=FIRST)
    train(model).save_pretrained(tmp_path)
    assert_identical(logits(AutoModelForImageTextToText.from_pretrained(tmp_path)), logits(model))


def test_a_precision_reaches_the_mlps_and_comes_back(tmp_path):
    model = patched(intermediate_size=64)
    model.save_pretrained(tmp_path / "unchanged")
    assert "grouptile" not in (tmp_path / "unchanged" / "config.json").read_text()
    set_precision(model, "mxfp8")
    model.save_pretrained(tmp_path / "changed")
    assert not torch.allclose(logits(model), logits(plain(intermediate_size=64)), atol=1e-2)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "changed", attn_implementation="eager")
    assert_identical(logits(loaded), logits(model))


def test_further_outputs_have_the_inputs_leading_dimensions():
    model = patched()
    text = "epilogue f(acc[row, 2*col]) { let g, u = acc; out h[row, col] = silu(g) * u; out l1[row] = sum(abs(h)) }"
    set_activation(model, gt.Epilogue(text))
    logits(model)
    assert {name: each["l1"].shape for name, each in further_outputs(model).items()} == dict.fromkeys(MLPS, (2, 20))


@pytest.mark.parametrize("family", ["llama", "llama4_text"])
def test_a_copy_has_its_own_weights(family):
    model = patched(family)
    expected, copies = step(model), (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    for parameter in model.parameters():
        parameter.data.zero_()
    for other in copies:
        assert_identical(step(other), expected)


@pytest.mark.parametrize("family", ["llama", "phi3", "llama4_text"])
@pytest.mark.parametrize("change", [None, "activation", "adapters"])
def test_it_compiles_without_a_break(family, change):
    torch.compiler.reset()
    model = patched(family)
    layer = model.model.layers[1].feed_forward if family == "llama4_text" else model.model.layers[1].mlp
    if change == "activation":
        set_activation(model, LEARNED, learnable=FIRST)
    if change == "adapters":
        adapted(model, LoraConfig(target_modules=[*DENSE, "gate_up_proj"]))
    graphs = []
    compiled = torch.compile(layer, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph)
    assert_near(layer_step(compiled, rows()), layer_step(layer, rows()))
    assert "grouptile.expert_mlp" in graphs[0]


def test_autocast_and_checkpointing():
    model, reference = patched("qwen2_moe"), plain("qwen2_moe")
    model.gradient_checkpointing_enable()
    assert_same(step(model.train()), step(reference))
    with torch.autocast("cpu"):
        assert_near(*(layer_step(first_mlp(each), rows()) for each in (model, reference)))


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", LoraConfig(target_modules=DENSE, r=3)),
        ("llama", LoraConfig(target_modules=["gate_proj"], use_rslora=True)),
        ("phi3", LoraConfig(target_modules=["gate_up_proj"])),
        ("llama4_text", LoraConfig(target_modules=DENSE, target_parameters=BOTH)),
    ],
)
@pytest.mark.parametrize("is_patched_first", [True, False])
def test_lora_layers(family, config, is_patched_first, tmp_path):
    reference = adapted(plain(family), copy.deepcopy(config))
    reference.save_pretrained(tmp_path)
    model = PeftModel.from_pretrained((patched if is_patched_first else plain)(family), tmp_path, is_trainable=True)
    patch(model)
    assert_same(step(model), step(reference))
    model.merge_adapter()
    assert_same({"logits": logits(model)}, {"logits": logits(reference)})
    with model.disable_adapter():
        assert_same({"logits": logits(model)}, {"logits": logits(plain(family))})
    assert_same({"logits": logits(model.merge_and_unload())}, {"logits": logits(reference)})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LoraConfig(target_modules=["up_proj"], use_dora=True), "has the variant `DoraLinearVariant`"),
        (LoraConfig(target_modules=["up_proj"], lora_bias=True), "has `lora_bias=True`"),
        (LoraConfig(target_modules=["up_proj"], lora_dropout=0.1), "has `lora_dropout=0.1`"),
        (IA3Config(target_modules=["up_proj"], feedforward_modules=[]), "is a `peft.tuners.ia3.layer.Linear`"),
        (lora(["up_proj.weight"]), "is a `peft.tuners.lora.layer.ParamWrapper`"),
    ],
)
def test_other_adapters_are_refused_before_or_after(config, message):
    with pytest.raises(ValueError, match=f"`up_proj` of `LlamaMLP`, which {re.escape(message)}"):
        logits(get_peft_model(patched(), config).train())
    with pytest.raises(ValueError, match=f"cannot patch `.*layers.0.mlp`.*{re.escape(message)}"):
        patch(get_peft_model(plain(), config).train())


def test_an_adapters_dropout_does_nothing_in_evaluation():
    models = (adapted(each, LoraConfig(target_modules=DENSE, lora_dropout=0.5)) for each in (patched(), plain()))
    assert_same(*(step(model.eval()) for model in models))


@pytest.mark.parametrize("layout", ["float32 scales", "mxfp8"])
@pytest.mark.parametrize("has_adapters", [False, True])
def test_fp8_linear_layers_stay_quantised(layout, has_adapters, tmp_path, device):
    write(tmp_path, layout, mlp_only_layers=[0], intermediate_size=384)
    model = load(tmp_path, device)
    assert patch(model) == ["model.layers.0.mlp", "model.layers.1.mlp.experts"]
    mlp, x = first_mlp(model), rows(device, model.dtype, 256)
    format, precision = ("mxfp8", None) if layout == "mxfp8" else ("fp8_128x128", "fp8_block")
    gate, up, down = (gt.Quantized(format, each.weight, each.weight_scale_inv) for each in list(mlp.children())[:3])
    if has_adapters:
        adapted(nn.Sequential(mlp), LoraConfig(target_modules=["up_proj"]))  # or an older PEFT looks for experts
        up = gt.LoRA(up, mlp.up_proj.lora_A["default"].weight, mlp.up_proj.lora_B["default"].weight)
    expected = gt.expert_mlp(x, gt.Pair(gate, up), down, precision=precision)
    leaves = [x, *(parameter for parameter in mlp.parameters() if parameter.requires_grad)]
    assert_near(with_gradients(mlp(x), leaves), with_gradients(expected, leaves))


def test_an_mlp_that_is_partly_in_fp8_is_refused(tmp_path):
    write(tmp_path, "float32 scales", mlp_only_layers=[0], intermediate_size=384)
    patch(model := load(tmp_path))
    first_mlp(model).up_proj = nn.Linear(256, 384)
    with pytest.raises(ValueError, match="only some linear layers of `Qwen3MoeMLP` are in block FP8"):
        logits(model)


@pytest.mark.parametrize(
    "hook",
    [
        lambda model: first_mlp(model).up_proj.register_forward_hook(lambda *_: None),
        lambda model: vars(first_mlp(model).up_proj).update(forward=torch.neg),
        lambda model: accelerate.cpu_offload(model, "cpu"),
    ],
)
def test_a_linear_layer_with_hooks_is_refused_before_or_after(hook):
    before, after = plain(), patched()
    hook(before), hook(after)
    with pytest.raises(ValueError, match="cannot patch `model.layers.0.mlp`, a `LlamaMLP`.*which has hooks"):
        patch(before)
    with pytest.raises(ValueError, match="_proj` of `LlamaMLP`, which has hooks"):
        logits(after)


def test_the_hooks_of_a_device_map_are_kept():
    model = plain()
    accelerate.dispatch_model(model, {"model": "cpu", "lm_head": "cpu"}, main_device="cpu", force_hooks=True)
    forward = first_mlp(model).forward
    patch(model)
    set_activation(model, gt.geglu)
    assert first_mlp(model).forward is forward
    assert_same(step(model), step(plain(hidden_act="gelu")))


class Leaky(Odd):
    def forward(self, x):
        return self.c(self.b(x) * self.a(x) * (1 + len(x)))


@pytest.mark.parametrize(
    ("module", "message"),
    [(lambda: Odd(lambda x: x.cumsum(-1)), "cannot trace `cumsum`"), (Leaky, "its own forward differs by")],
)
def test_an_mlp_that_would_differ_is_refused_and_can_be_excluded(module, message):
    model = nn.ModuleDict({"good": Odd(), "bad": module()})
    with pytest.raises(ValueError, match=f"cannot patch `bad`, a `.*`, so name it in `exclude`: .*{message}"):
        patch(model)
    assert "forward" not in vars(model["good"])
    assert patch(model, exclude=["b*"]) == ["good"]


def test_other_modules_with_an_mlps_shapes_are_left_alone():
    class Bottleneck(nn.Module):
        def __init__(self):
            super().__init__()
            self.narrow, self.wide = nn.Linear(HIDDEN, 8), nn.Linear(8, 2 * HIDDEN)

        def forward(self, x):
            return self.wide(self.narrow(x))

    attention = build("bert", None).bert.encoder.layer[0].attention
    assert patch(nn.Sequential(Odd(), Bottleneck(), attention)) == ["0"]


def test_a_module_with_a_gated_mlps_names_is_not_skipped():
    model = plain()
    first_mlp(model).extra = nn.Linear(HIDDEN, HIDDEN)
    with pytest.raises(ValueError, match="`model.layers.0.mlp`.*not just the linear layers of a gated MLP"):
        patch(model)


def test_an_activation_does_not_replace_a_norm():
    patch(model := build("bitnet", None))
    assert_same(step(model), step(build("bitnet", None)))
    with pytest.raises(ValueError, match="`BitNetMLP` is not linear in the second half of its product"):
        set_activation(model, gt.geglu)


@pytest.mark.parametrize(
    ("family", "exclude", "message"),
    [
        ("jetmoe", [], "a `JetMoeParallelExperts`, so name it in `exclude`: it is not behind"),
        ("gpt2", [], "`GPT2LMHeadModel` has no experts and no gated MLPs"),
        ("mixtral", ["*.visual"], "`exclude` has '*.visual', which is the name of no module"),
        ("mixtral", ["model.layers.0"], "routed experts share one implementation"),
    ],
)
def test_other_refusals(family, exclude, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        patch(build(family, None), exclude=exclude)


@pytest.mark.parametrize(
    "change",
    [
        lambda router: vars(router).update(top_k=3),
        lambda router: router.register_forward_hook(lambda _, __, found: (found[0].roll(1, 1), found[1])),
    ],
)
def test_llama_4s_router_chooses_the_experts(change):
    blocks = [model.model.layers[1].feed_forward for model in (patched("llama4_text"), plain("llama4_text"))]
    for block in blocks:
        change(block.router)
    assert_near(*(layer_step(block, rows()) for block in blocks))


def test_an_adapters_dropout_can_be_set_to_zero():
    models = [adapted(each, LoraConfig(target_modules=DENSE, lora_dropout=0.5)) for each in (patched(), plain())]
    for module in nn.ModuleList(models).modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    assert_same(*(step(model.train()) for model in models))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: vars(layer.lora_A["default"]).update(forward=torch.neg), "a replaced forward"),
        (lambda layer: layer.lora_dropout["default"].register_forward_hook(print), "hooks on"),
        (lambda layer: layer.lora_dropout.update({"default": nn.Tanh().eval()}), "a `Tanh` as its `lora_dropout`"),
    ],
)
def test_an_adapter_that_does_more_than_its_factors_is_refused(change, message):
    mlp = first_mlp(adapted(patched(), LoraConfig(target_modules=DENSE)))
    change(mlp.up_proj)
    with pytest.raises(ValueError, match=f"on `up_proj` of `LlamaMLP`, which has .*{message}"):
        mlp(rows())


def test_a_parametrisation_runs_once_in_a_call():
    patch(mlp := Odd())
    calls = []
    nn.utils.parametrize.register_parametrization(mlp.a, "weight", counted := nn.Identity())
    counted.register_forward_hook(lambda *_: calls.append(1))
    mlp(rows())
    assert calls == [1]


@pytest.mark.parametrize("family", ["llama", "llama4_text"])
def test_a_replica_for_data_parallel_has_its_own_weights(family):
    def replica(module):
        other = module._replicate_for_data_parallel()
        other._modules = {name: replica(child) for name, child in module.named_children()}
        vars(other).update({name: 2 * each for name, each in module.named_parameters(recurse=False)})
        vars(other).update({name: None for name, each in module._parameters.items() if each is None})
        return other

    assert_same(*({"logits": logits(replica(model))} for model in (patched(family), plain(family))))


def test_the_input_may_be_a_keyword():
    assert_near(*(first_mlp(model)(hidden_states=rows()) for model in (patched("phi3"), plain("phi3"))))


class Delegates(Odd):
    def hidden(self, x):
        return self.b(x) * self.gate(self.a(x))

    def forward(self, x):
        return self.c(self.hidden(self.norm(x)))


def test_a_forward_may_call_other_methods():
    assert patch(model := nn.Sequential(Delegates())) == ["0"]
    assert_near(layer_step(model, rows()), layer_step(Delegates(), rows()))
    assert_near(torch.compile(model, fullgraph=True, backend="eager")(rows()), model(rows()))
    set_activation(model, gt.geglu)
    assert_near(layer_step(model, rows()), layer_step(Delegates(F.gelu), rows()))


class Tells(Odd):
    def forward(self, x):
        h = self.b(x) * self.a(x)
        return self.gate(self, self.c(h), h)


@pytest.mark.parametrize(
    ("tell", "message"),
    [
        (lambda _, y, h: (y, h), "returns a value from between"),
        (lambda mlp, y, h: {"y": y, "l1": h.abs().sum(-1) if mlp.training else None}, "returns a value from between"),
        (lambda mlp, y, h: setattr(mlp, "l1", h.abs().sum(-1)) or y, "sets `l1` in its forward"),
    ],
)
def test_an_mlp_that_passes_on_its_activation_is_refused(tell, message):
    with pytest.raises(ValueError, match=f"cannot patch `0`, a `Tells`.*{message}"):
        patch(nn.Sequential(Tells(tell)))


@pytest.mark.parametrize("name", ["norm", "gate"])
@pytest.mark.parametrize("register", [nn.Module.register_forward_hook, nn.Module.register_full_backward_hook])
def test_a_hook_inside_an_mlp_is_refused(name, register):
    patch(mlp := Odd(nn.SiLU()))
    with register(getattr(mlp, name), print), pytest.raises(ValueError, match=f"`Odd`, which has hooks on `{name}`"):
        mlp(rows())
    assert_near(mlp(rows()), Odd()(rows()))


def test_an_activation_does_not_replace_a_dropout():
    mlp = Odd(nn.Sequential(nn.SiLU(), nn.Dropout(0.5)))
    state = torch.get_rng_state()
    patch(mlp)
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(mlp(rows()), mlp(rows()))
    set_activation(mlp, gt.swiglu)
    with pytest.raises(ValueError, match="would lose the dropout `gate`"):
        mlp(rows())
    assert_near(mlp.eval()(rows()), Odd(lambda gate: F.silu(gate) / 2)(rows()))


def test_an_activation_does_not_replace_a_later_use_of_act_fn():
    mlp = Tells(lambda mlp, y, _: mlp.act_fn(y))
    mlp.act_fn = nn.SiLU()
    patch(mlp)
    set_activation(mlp, gt.swiglu)
    with pytest.raises(ValueError, match="also uses the `act_fn` that `set_activation` replaced"):
        mlp(rows())


def test_the_gate_is_found_through_a_container():
    patch(mlp := Odd(nn.Sequential(nn.SiLU())))
    set_activation(mlp, gt.swiglu)
    assert_near(mlp(rows()), Odd(lambda gate: F.silu(gate) / 2)(rows()))
