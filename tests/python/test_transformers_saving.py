"""A model's activation and precision come back from `save_pretrained`, and from what version 0.1.0 stored."""

import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
import transformers
from hf_models import (
    EXPERTS,
    FFN,
    FIRST,
    LEARNED,
    build,
    build_composite,
    config_of,
    experts_of,
    learnables,
    logits,
    python,
    routed,
    train,
)
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import grouptile as gt
from grouptile.transformers import set_activation, set_precision


def changed(model):
    set_activation(model, LEARNED(lift=0.5), learnable=FIRST)
    return train(model)


def reloaded(model, folder, **options):
    model.save_pretrained(folder, max_shard_size="200KB")
    loaded, report = type(model).from_pretrained(
        folder, attn_implementation=model.config._attn_implementation, output_loading_info=True, **options
    )
    assert not any(report.values())
    return loaded


def assert_equal(loaded, model):
    assert list(learnables(loaded)) == list(learnables(model))  # an optimiser's state goes by this order
    torch.testing.assert_close(learnables(loaded), learnables(model), rtol=0, atol=0)
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "olmoe", "gpt_oss"])
def test_a_trained_activation_comes_back_from_shards_again_and_again(family, tmp_path):
    model = changed(build(family, "eager"))
    once = reloaded(model, tmp_path / "once")
    assert len(list((tmp_path / "once").glob("*.safetensors"))) > 1
    assert_equal(once, model)
    assert_equal(reloaded(train(once), tmp_path / "twice"), once)


def test_an_activation_without_a_gate_or_parameters_comes_back(tmp_path):
    model = build("nemotron_h", "eager")
    set_activation(model, gt.gelu)
    assert_equal(reloaded(model, tmp_path), model)


def test_bound_numbers_and_tensors_come_back_as_they_are_when_saved(tmp_path):
    model = build("mixtral", "eager")
    gain, shift = torch.rand(EXPERTS, FFN), torch.randn(2 * FFN).bfloat16()
    set_activation(model, LEARNED(beta=math.pi, gain=gain, shift=shift))
    before = logits(model)
    gain *= 2
    assert not torch.equal(logits(model), before)
    assert_equal(reloaded(model, tmp_path), model)

    set_activation(model, gt.clamped_swiglu(alpha=1.1, limit=math.inf))
    assert_equal(reloaded(model, tmp_path / "infinite"), model)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_loading_in_16_bits_keeps_every_bit_of_the_learnable_inputs(dtype, tmp_path):
    model = changed(build("mixtral", "eager"))
    loaded = reloaded(model, tmp_path, dtype=dtype)
    assert experts_of(loaded)[0].down_proj.dtype == dtype
    torch.testing.assert_close(learnables(loaded), learnables(model), rtol=0, atol=0)


def test_a_model_comes_back_with_a_layer_on_disk(tmp_path):
    model = changed(build("olmoe", "eager"))
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_folder": tmp_path / "offload"}
    loaded = reloaded(model, tmp_path / "saved", **options)
    assert experts_of(loaded)[1].act_fn.beta.is_meta
    assert torch.equal(logits(loaded), logits(model))


@pytest.mark.gpu
def test_a_model_comes_back_on_the_gpu_and_copies_nothing_there_when_called(tmp_path):
    model = build("mixtral", "eager")
    set_activation(model, LEARNED(gain=torch.rand(EXPERTS, FFN)), learnable={"beta": 1.1, "shift": 0.1})
    loaded = reloaded(model, tmp_path, dtype=torch.bfloat16, device_map="cuda")
    layers = [experts_of(each)[0] for each in (loaded, model.to("cuda", torch.bfloat16))]
    assert all(layer.act_fn._act.inputs["gain"].is_cuda for layer in layers)
    assert torch.equal(*(layer(*routed(torch.bfloat16, "cuda")) for layer in layers))


def test_a_precision_comes_back_until_it_is_taken_away(tmp_path):
    model = build("mixtral", "grouptile")
    plain, plain_config = logits(model), model.config.to_dict()
    set_precision(model, "mxfp8")
    assert not torch.equal(logits(model), plain)
    loaded = reloaded(copy.deepcopy(model), tmp_path)
    assert_equal(loaded, model)
    assert_equal(reloaded(changed(loaded), tmp_path / "both"), loaded)

    set_precision(model, None)
    assert model.config.to_dict() == plain_config
    assert torch.equal(logits(reloaded(model, tmp_path, experts_implementation="grouptile")), plain)


def test_a_precision_is_not_saved_while_another_implementation_runs(tmp_path):
    model = build("mixtral", "eager")
    set_precision(model, "mxfp8")
    model.set_experts_implementation("eager")
    model.save_pretrained(tmp_path)
    assert "grouptile" not in (tmp_path / "config.json").read_text()


def test_the_config_alone_builds_the_activation_with_its_first_values(tmp_path):
    model = build("mixtral", "eager")
    model.save_pretrained(tmp_path)
    set_activation(model, LEARNED, learnable=FIRST | {"gain": torch.linspace(1, 2, FFN)})
    model.config.save_pretrained(tmp_path)
    built = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    torch.testing.assert_close(learnables(built), learnables(model), rtol=0, atol=0)
    # These weights are from before the change.
    assert_equal(AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager"), model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_saves_its_own_activation(duplicate, tmp_path):
    model = changed(build("mixtral", "eager"))
    other = duplicate(model)
    assert_equal(reloaded(other, tmp_path / "same"), model)
    set_activation(other, gt.geglu)
    assert_equal(reloaded(model, tmp_path / "model"), model)
    assert_equal(reloaded(other, tmp_path / "other"), other)


def test_models_that_share_a_config_each_save_their_own(tmp_path):
    config = config_of("mixtral")
    first, second, plain = (AutoModelForCausalLM.from_config(config) for _ in range(3))
    changed(first)
    set_activation(second, gt.geglu)
    for index, model in enumerate((first, second, plain)):
        assert_equal(reloaded(model, tmp_path / str(index), experts_implementation="grouptile"), model)
    assert "grouptile" not in (tmp_path / "2" / "config.json").read_text()
    assert config.grouptile["epilogue"] == str(gt.geglu)


def test_a_head_and_its_base_model_load_from_each_other(tmp_path):
    model = build("mixtral", "eager")
    changed(model.model)
    assert_equal(reloaded(model, tmp_path), model)
    base = AutoModel.from_pretrained(tmp_path)
    torch.testing.assert_close(learnables(base), learnables(model.model), rtol=0, atol=0)


@pytest.mark.parametrize("part", ["", "model.language_model"])
def test_a_composite_model_keeps_the_record_in_its_text_config(part, tmp_path):
    model = build_composite()
    changed(model.get_submodule(part))
    set_precision(model.get_submodule(part), "mxfp8")
    assert_equal(reloaded(model, tmp_path), model)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["text_config"]["grouptile"]["precision"] == "mxfp8"
    assert "grouptile" not in json.dumps(saved["vision_config"])


def test_layers_that_differ_come_back(tmp_path):
    model = build("mixtral", "eager", num_hidden_layers=3)
    changed(model.model.layers[0])
    set_precision(model.model.layers[2].mlp.experts, "mxfp8")
    assert_equal(reloaded(model, tmp_path), model)
    saved = json.loads((tmp_path / "config.json").read_text())
    first, *others = saved["grouptile"]["layers"]
    assert "epilogue" in first and others == [{}, {"precision": "mxfp8"}]
    assert saved["fusion_config"] == {"grouptile": True}
    with pytest.raises(ValueError, match="it describes 3 layers of experts, and the model has 2"):
        AutoModelForCausalLM.from_pretrained(tmp_path, num_hidden_layers=2)


LOAD = """
import sys
if sys.argv[1] == "first":
    import grouptile
import torch
from transformers import AutoConfig, AutoModelForCausalLM as Text, AutoModelForImageTextToText as Composite

for auto, folder in ((Text, sys.argv[2] + "/text"), (Composite, sys.argv[2] + "/composite")):
    for load in (
        lambda: auto.from_pretrained(folder),
        lambda: auto.from_pretrained(folder, experts_implementation="eager"),
        lambda: auto.from_config(AutoConfig.from_pretrained(folder)),
    ):
        try:
            print(type(load()).__name__)
        except ValueError as error:
            print("refused", "grouptile" in str(error))
Text.from_pretrained(sys.argv[2] + "/precision")

import grouptile
model = Text.from_pretrained(sys.argv[2] + "/text", attn_implementation="eager")
torch.save(model(torch.arange(40).view(2, 20)).logits, sys.argv[2] + "/logits.pt")
"""


@pytest.mark.parametrize(
    ("imported", "lines"),
    [("first", ["MixtralForCausalLM"] * 3 + ["LlavaForConditionalGeneration"] * 3), ("last", ["refused True"] * 6)],
)
def test_a_changed_activation_loads_once_grouptile_is_imported_and_not_before(imported, lines, tmp_path):
    model = build("mixtral", "eager")
    set_precision(model, "mxfp8")
    model.save_pretrained(tmp_path / "precision")
    set_precision(model, None)
    model = reloaded(changed(model), tmp_path / "before")
    model.save_pretrained(tmp_path / "text")
    changed(build_composite()).save_pretrained(tmp_path / "composite")
    assert python(LOAD, imported, tmp_path).splitlines() == lines
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), logits(model))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"epilogue": "print(1)"}, "expected"),
        ({"epilogue": "examples/mish.gt"}, "expected"),
        ({"inputs": [["lift", "1 + 1"]]}, "could not convert"),
        ({"inputs": [["lift", {"dtype": "load", "data": 1}]]}, "unknown dtype `load`"),
        ({"learnable": [["betta", 1.0]]}, "no input `betta`"),
        ({"precision": "fp7"}, "unknown precision `fp7`"),
        ({"newer": 1}, "'newer'"),
    ],
    ids=str,
)
def test_the_record_is_only_data_and_a_bad_one_is_refused(entry, message):
    config = changed(build("mixtral", "eager")).config
    config.grouptile |= entry
    with pytest.raises(ValueError, match=f"(?s)cannot restore the `grouptile` entry.*{message}"):
        AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("how", ["pickle", "state_dict", "assigned state_dict"])
def test_what_version_0_1_0_stored_opens_whole(how, tmp_path):
    stored = torch.load(Path(__file__).parent / "stored" / "mixtral-0.1.0.pt", weights_only=False)
    model = stored["model"]
    if how != "pickle":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 2, "vocab_size": 40, "num_local_experts": 2}
        model = changed(build("mixtral", "eager", **sizes).bfloat16())
        model.load_state_dict(stored["state"], assign=how != "state_dict")
    expected = {name: value.float() for name, value in stored["state"].items() if ".act_fn." in name}
    assert len(expected) == 6
    torch.testing.assert_close(learnables(model), expected, rtol=0, atol=0)
    torch.testing.assert_close([layer(*stored["arguments"]) for layer in experts_of(model)], stored["outputs"])
    if how != "pickle" or transformers.__version__ == "5.17.0":  # which made the pickle, and alone can save it
        loaded = reloaded(model, tmp_path)
        torch.testing.assert_close([layer(*stored["arguments"]) for layer in experts_of(loaded)], stored["outputs"])
