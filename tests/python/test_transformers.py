"""grouptile as the experts of transformers' models, against their own eager experts."""

import copy

import pytest
import torch
from activations import EXAMPLES
from hf_models import (
    EXPERTS,
    FAMILIES,
    FFN,
    FIRST,
    HIDDEN,
    LEARNED,
    assert_same,
    build,
    experts_of,
    python,
    routed,
    step,
)
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

import grouptile as gt
from grouptile.transformers import experts_forward, set_activation, set_precision
from layers import with_gradients


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        *((family, {}) for family in FAMILIES),
        ("mixtral", {"hidden_act": "gelu_pytorch_tanh"}),
        ("nemotron_h", {"moe_latent_size": 24}),
        ("lfm2_moe", {"num_dense_layers": 0, "layer_types": ["full_attention"] * 2, "moe_intermediate_size": FFN}),
    ],
    ids=str,
)
def test_float32_gives_the_logits_and_gradients_of_eager_experts(family, changes):
    assert_same(step(build(family, "grouptile", **changes)), step(build(family, "eager", **changes)))


def test_a_precision_reaches_every_layer_and_can_be_taken_back():
    model = build("gpt_oss", "eager")
    with pytest.raises(ValueError, match="unknown precision `fp8`"):
        set_precision(model, "fp8")
    set_precision(model, "mxfp8")
    routed = torch.randn(5, HIDDEN), torch.arange(10).view(5, 2) % EXPERTS, torch.rand(5, 2)
    for experts in experts_of(model):
        weights, act = (experts.gate_up_proj.mT, experts.down_proj.mT), gt.clamped_swiglu(alpha=1.3, limit=1.5)
        options = {"bias1": experts.gate_up_proj_bias, "bias2": experts.down_proj_bias, "pairs": "interleave:1"}
        expected = gt.moe(routed[0], *weights, *routed[1:], act, **options, precision="mxfp8")
        assert torch.equal(experts(*routed), expected)
    set_precision(model, None)
    assert_same(step(model), step(build("gpt_oss", "eager")))


class Routing(TorchFunctionMode):
    """Notes what each `torch.topk` chooses, or repeats earlier choices: one that rounding flips swamps all else."""

    def __init__(self, repeated=None):
        super().__init__()
        self.chosen, self.repeated = [], repeated

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is not torch.topk:
            return result
        self.chosen.append(self.repeated[len(self.chosen)] if self.repeated else result.indices)
        return args[0].gather(-1, self.chosen[-1]), self.chosen[-1]


@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_no_further_from_float32_than_eager_experts_are(family, device):
    with Routing() as routing:
        exact = step(build(family, "eager").bfloat16().float().to(device), batch=8)
    assert len(routing.chosen) >= 2

    def distances(implementation):
        with Routing(routing.chosen):
            found = step(build(family, implementation).bfloat16().to(device), batch=8)
        errors = {name: (found[name] - exact[name]).flatten() for name in exact}
        # The error of a few elements is a matter of luck, so the small tensors count as one.
        small = torch.cat([errors.pop(name) for name in exact if exact[name].numel() < 512])
        return {name: error.norm().item() for name, error in (errors | {"small tensors": small}).items()}

    ours, eager = distances("grouptile"), distances("eager")
    assert eager["logits"] < 0.05 * exact["logits"].norm()
    ratios = {name: ours[name] / eager[name] for name in eager}
    assert not {name: ratio for name, ratio in ratios.items() if not ratio <= 1.5}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_backward_reads_the_weights_where_they_lie(family):
    experts = experts_of(build(family, "grouptile"))[0]
    tokens = torch.randn(5, HIDDEN, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        experts(tokens, torch.randint(EXPERTS, (5, 2)), torch.rand(5, 2))
    weights = {parameter.data_ptr() for parameter in experts.parameters() if parameter.dim() == 3}
    assert {tensor.data_ptr() for tensor in saved if tensor.numel() >= EXPERTS * HIDDEN * FFN} == weights


def test_an_expert_on_another_rank_adds_nothing():
    experts = experts_of(build("gpt_oss", "eager"))[0]
    tokens, ids, weights = torch.randn(3, HIDDEN), torch.tensor([[0, 8], [8, 8], [9, 3]]), torch.rand(3, 2)
    expected = experts(tokens, ids % EXPERTS, weights * (ids < EXPERTS))
    torch.testing.assert_close(experts_forward(experts, tokens, ids, weights), expected)


def test_a_checkpoint_loads_with_grouptile(tmp_path):
    eager = build("mixtral", "eager")
    eager.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="grouptile")
    assert experts_of(loaded)[0].config._experts_implementation == "grouptile"
    assert_same(step(loaded), step(eager))


def test_a_gate_that_cannot_be_traced_is_refused_by_its_line():
    model = build("gpt_oss", "grouptile")
    experts_of(model)[0]._apply_gate = lambda product: product[:, ::2].cumsum(-1)
    with pytest.raises(ValueError, match=r"(?s)cannot run `GptOssExperts`.*set_activation.*`cumsum`.*lambda product"):
        step(model)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("types", [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)], ids=str)
def test_types_mix_as_under_grouped_mm(types, autocast, device):
    if device == "cuda" and types[0] == torch.float32 and not autocast:
        pytest.skip("the GPU multiplies no float32 weights")
    found = []
    for implementation in ("grouptile", "grouped_mm"):
        layer = experts_of(build("gpt_oss", implementation))[0].to(device, types[0])
        layer.limit = 100  # a rounding that crosses it would outweigh all else
        tokens, ids, weights = routed(types[1], device)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            y = layer(tokens.requires_grad_(), ids, weights.requires_grad_())
        found.append(with_gradients(y, [tokens, weights, *layer.parameters()]))
    for ours, theirs in zip(*found, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=3e-2 * float(theirs.abs().max()))


def test_an_activation_can_come_from_a_file():
    model = build("nemotron_h", "eager", mlp_hidden_act="mish")
    expected = step(model)
    assert set_activation(model, EXAMPLES / "mish.gt") == []
    assert_same(step(model), expected)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_learnable_inputs_become_parameters_with_autograds_gradients(family):
    model = build(family, "eager")
    parameters = set_activation(model, LEARNED(lift=0.5), learnable=FIRST | {"gain": torch.linspace(1, 2, FFN)})
    assert [tuple(parameter.shape) for parameter in parameters] == [(1,), (EXPERTS, FFN), (2 * FFN,)] * 2
    assert {"model.layers.1.mlp.experts.act_fn." + name for name in FIRST} < set(model.state_dict())

    def in_pytorch(experts, tokens, ids, weights):
        act, oss = experts.act_fn, family == "gpt_oss"
        w1, w2 = (experts.gate_up_proj.mT, experts.down_proj.mT) if oss else (experts.gate_up_proj, experts.down_proj)
        acc = torch.einsum("th,tknh->tkn", tokens, w1[ids]) + act.shift + (experts.gate_up_proj_bias[ids] if oss else 0)
        gate, up = (acc[..., ::2], acc[..., 1::2]) if oss else acc.chunk(2, dim=-1)
        h = act.gain[ids] * gate * torch.sigmoid(act.beta * gate) * (up + 0.5)
        y = torch.einsum("tkf,tkhf->tkh", h, w2[ids]) + (experts.down_proj_bias[ids] if oss else 0)
        return (weights[..., None] * y).sum(1)

    plain = copy.deepcopy(model)
    for experts in experts_of(plain):
        experts.forward = in_pytorch.__get__(experts)
    assert_same(step(model), step(plain))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
def test_no_other_implementation_runs_the_old_activation_after_a_swap(family, implementation):
    model = build(family, "eager")
    set_activation(model, gt.geglu)
    model.set_experts_implementation(implementation)
    with pytest.raises(RuntimeError, match='`geglu` needs `experts_implementation="grouptile"`'):
        step(model)


@pytest.mark.parametrize(
    ("act", "learnable", "message"),
    [
        (gt.srelu, {}, r"`MixtralExperts` is gated, so `srelu` needs `acc\[row, 2\*col\]`"),
        (LEARNED, {"betta": 1.0}, "no input `betta`"),
        (LEARNED(beta=2.0), FIRST, "`beta` is learnable and also bound"),
        (LEARNED, FIRST | {"gain": torch.ones(3)}, r"`gain` does not broadcast to \[8, 48\]"),
        (LEARNED, FIRST | {"gain": torch.ones(FFN, device="meta")}, "`gain` is on the meta device"),
        (gt.swiglu, {"prob": 1.0}, "`prob` varies by row"),
    ],
)
def test_a_swap_that_cannot_work_is_refused_and_changes_nothing(act, learnable, message):
    model = build("mixtral", "eager")
    before = repr(model)
    with pytest.raises(ValueError, match=message):
        set_activation(model, act, learnable=learnable)
    assert (repr(model), model.config._experts_implementation) == (before, "eager")


def test_a_model_without_experts_is_refused():
    with pytest.raises(ValueError, match="`Linear` has no experts"):
        set_activation(torch.nn.Linear(2, 2), gt.swiglu)


@pytest.mark.parametrize(
    "imports",
    [
        "import grouptile; assert 'transformers' not in sys.modules",
        "import transformers.integrations.moe, grouptile",
        "import grouptile.transformers",
    ],
)
def test_importing_grouptile_registers_it_in_any_order(imports):
    registry = "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as known"
    script = f"import sys; {imports}; {registry}; print(known['grouptile'].__module__)"
    assert python(script) == "grouptile.transformers\n"


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("swapped", [False, True])
def test_the_experts_compile_as_one_graph(family, swapped):
    model = build(family, "grouptile")
    if swapped:
        set_activation(model, LEARNED, learnable=FIRST)
    experts = experts_of(model)[0]
    arguments = torch.randn(5, HIDDEN), torch.randint(EXPERTS, (5, 2)), torch.rand(5, 2)
    compiled = torch.compile(experts, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), experts(*arguments))
