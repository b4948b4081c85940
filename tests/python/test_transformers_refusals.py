"""Models that grouptile would not run, or would run wrongly, are refused."""

import copy

import pytest
import torch
from hf_models import HIDDEN, build, build_composite, config_of, experts_of, logits, routed
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, MixtralForCausalLM
from transformers.integrations.moe import use_experts_implementation
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import grouptile as gt
from grouptile.transformers import _forward, set_activation, set_precision

UNSUPPORTED = 'has no experts behind .* does not support `experts_implementation="grouptile"`'


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe", "dbrx", "switch_transformers", "nllb-moe", "llama"])
def test_a_model_that_would_not_use_grouptile_is_refused(family):
    def config():
        attention = {"attn_config": {"rope_theta": 1e4}} if family == "dbrx" else {}
        return AutoConfig.for_model(family, **attention)

    with torch.device("meta"):
        with pytest.raises(ValueError, match=UNSUPPORTED):
            AutoModel.from_config(config(), experts_implementation="grouptile")
        model = AutoModel.from_config(config())
    for choice in ("grouptile", {"": "grouptile"}):
        with pytest.raises(ValueError, match=UNSUPPORTED):
            model.set_experts_implementation(choice)
    assert model.config._experts_implementation == "eager"


def test_such_a_checkpoint_is_refused(tmp_path):
    build("jetmoe", "eager").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="`JetMoeForCausalLM` " + UNSUPPORTED):
        AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="grouptile")


def test_a_composite_model_needs_experts_in_only_one_part():
    torch.testing.assert_close(logits(build_composite("grouptile")), logits(build_composite("eager")))
    for choice in ("grouptile", {"text_config": "grouptile"}):
        with pytest.raises(ValueError, match="`LlavaForConditionalGeneration` " + UNSUPPORTED):
            build_composite(choice, "llama")


def test_experts_that_are_replaced_while_loading_are_refused():
    model = build("mixtral", "grouptile")
    for block in model.model.layers:
        block.mlp.experts = torch.nn.Identity()
    with pytest.raises(ValueError, match=UNSUPPORTED):
        model.initialize_weights()


def test_a_subclass_of_a_model_can_select_grouptile():
    class Mine(MixtralForCausalLM):
        _can_set_experts_implementation_cached_value = False  # as transformers finds, where no parent has asked yet

    model = Mine(config_of("mixtral"))
    model.set_experts_implementation("grouptile")
    assert experts_of(model)[0].config._experts_implementation == "grouptile"


def layer_with(change):
    """Experts whose own forward is `change(self, Mixtral's forward, *arguments)`."""

    @use_experts_implementation
    class Changed(MixtralExperts):
        def forward(self, *arguments):
            return change(self, super().forward, *arguments)

    layer = Changed(config_of("mixtral", experts_implementation="grouptile"))
    layer.scale = torch.nn.Parameter(torch.ones(HIDDEN))  # which changes nothing, until it is trained
    for weight in (layer.gate_up_proj, layer.down_proj):
        torch.nn.init.normal_(weight, std=0.1)
    return layer


CHANGES = {
    "a scale": lambda self, plain, *routed: plain(*routed) * self.scale,
    "a slight factor": lambda self, plain, *routed: plain(*routed) * 1.001,
    "a clamp": lambda self, plain, x, *routing: plain(x.clamp(-20, 20), *routing),
    "weights on the input": lambda self, plain, x, ids, weights: plain(x * weights[:, :1], ids, weights**0),
    "normalised weights": lambda self, plain, x, ids, weights: plain(x, ids, weights / weights.sum(1, keepdim=True)),
    "dropout": lambda self, plain, *routed: torch.dropout(plain(*routed), 0.5, self.training),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_class_that_does_more_than_its_flags_say_is_refused_at_every_call(change):
    layer, arguments = layer_with(CHANGES[change]).eval(), routed()
    state = torch.get_rng_state()
    for _ in range(2):
        with pytest.raises(ValueError, match="`Changed` computes something that grouptile does not"):
            layer(*arguments)
    assert torch.equal(torch.get_rng_state(), state)


def test_it_is_refused_with_another_activation_too():
    model = build("mixtral", "eager")
    model.model.layers[1].mlp.experts = layer_with(CHANGES["a scale"])
    set_activation(model, gt.geglu)
    with pytest.raises(ValueError, match="`Changed` computes something"):
        logits(model)


def test_it_is_refused_when_the_first_call_is_compiled():
    torch.compiler.reset()
    with pytest.raises(Exception, match="`Changed` computes something"):
        torch.compile(layer_with(CHANGES["a scale"]), backend="eager", fullgraph=True)(*routed())


def test_a_forward_that_cannot_be_compared_is_refused():
    with pytest.raises(ValueError, match=r"cannot compare `Changed` with its own forward \(division by zero\)"):
        layer_with(lambda *_: 1 / 0)(*routed())


def test_a_forward_that_reads_its_sizes_is_accepted_and_runs_only_once():
    calls = []

    def reshaped(self, plain, x, *routing):
        calls.append(x.shape)
        return plain(x.view(-1, self.hidden_dim), *routing).view(-1, self.config.hidden_size)

    layer = layer_with(reshaped)
    assert torch.equal(layer(*routed()), layer(*routed()))
    assert len(calls) == 1


def test_an_activation_that_is_changed_after_the_first_call_is_followed():
    ours, eager = (experts_of(build("mixtral", each))[0] for each in ("grouptile", "eager"))
    before = ours(*routed())
    ours.act_fn = eager.act_fn = torch.nn.ReLU()
    assert not torch.equal(ours(*routed()), before)
    torch.testing.assert_close(ours(*routed()), eager(*routed()))
    ours._apply_gate = lambda product: product.chunk(2, -1)[0]  # which its own forward does not call
    with pytest.raises(ValueError, match="`MixtralExperts` computes something"):
        ours(*routed())

    ours, eager = (experts_of(build("gpt_oss", each))[0] for each in ("grouptile", "eager"))
    ours(*routed())
    ours.limit = eager.limit = 0.2
    torch.testing.assert_close(ours(*routed()), eager(*routed()))


def test_the_first_call_looks_like_any_other():
    layer, arguments = experts_of(build("gpt_oss", "grouptile"))[0], routed()

    def observed():
        saved, hooked, state = [], [], torch.get_rng_state()
        with (
            layer.register_forward_pre_hook(lambda *_: hooked.append(1)),
            torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape), lambda _: None),
            torch.autocast("cpu", torch.bfloat16),
            FlopCounterMode(display=False) as counter,
        ):
            output = layer(*arguments)
        assert torch.equal(torch.get_rng_state(), state)
        return output.tolist(), saved, hooked, counter.get_total_flops()

    assert layer not in _forward._checked
    assert observed() == observed()
    assert layer in _forward._checked and all(parameter.grad is None for parameter in layer.parameters())


def test_the_comparison_needs_neither_real_weights_nor_time_for_large_ones():
    with torch.device("meta"):
        layer = MixtralExperts(config_of("mixtral", hidden_size=2**20, intermediate_size=2**20 + 1))
        _forward._check_once(layer)
    assert layer in _forward._checked


def test_layers_that_are_compiled_one_by_one_share_a_graph():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    for layer in experts_of(build("mixtral", "grouptile")):
        compiled = torch.compile(layer, backend=backend, fullgraph=True)
        torch.testing.assert_close(compiled(*routed()), layer(*routed()))
    assert len(graphs) == 1


@pytest.mark.gpu
def test_a_layers_first_call_can_be_captured_in_a_cuda_graph():
    warm = experts_of(build("mixtral", "grouptile").to("cuda", torch.bfloat16))[0].requires_grad_(False)
    cold, arguments = copy.deepcopy(warm), routed(torch.bfloat16, "cuda")
    expected = warm(*arguments)  # which compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = cold(*arguments)
    graph.replay()
    assert torch.equal(output, expected)


def test_a_wrapper_around_a_model_is_refused():
    for change in (lambda model: set_activation(model, gt.swiglu), lambda model: set_precision(model, "mxfp8")):
        with pytest.raises(TypeError, match="`model` is a DataParallel around a transformers model"):
            change(torch.nn.DataParallel(build("mixtral", "eager")))
