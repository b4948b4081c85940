"""Every experts class and every activation of the installed transformers, against the class's own forward."""

import importlib
import inspect
import re
from pathlib import Path

import accelerate
import pytest
import torch
import transformers
from hf_models import EXPERTS, FFN, HIDDEN, config_of, routed
from torch import nn
from transformers import PreTrainedConfig
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import grouptile as gt
from grouptile.transformers import set_activation
from layers import assert_near, with_gradients

pytestmark = pytest.mark.usefixtures("one_thread")
CLASSES = {
    name: f"transformers.models.{path.parent.name}.{path.stem}"
    for path in sorted(Path(transformers.__file__).parent.glob("models/*/modeling_*.py"))
    for name in re.findall(r"(?ms)^@use_experts_implementation.*?^class (\w+)", path.read_text())
}
# Fields of a config, by the end of their names. The limits are low enough to clamp.
SMALL = {
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "_experts": EXPERTS,
    "swiglu_limit": 1.5,
    "swiglu_limits": [1.5],
    "_softcap": 2.0,
}


class SmallConfig:
    """Small sizes, and for the rest the defaults of a family's configs."""

    _experts_implementation = property(lambda self: self._experts_implementation_internal)

    def __init__(self, module):
        kinds = [each for each in vars(module).values() if inspect.isclass(each) and issubclass(each, PreTrainedConfig)]
        kinds = sorted(set(kinds) - {PreTrainedConfig}, key=lambda kind: ("Text" not in kind.__name__, kind.__name__))
        self.defaults, self._experts_implementation_internal = [kind() for kind in kinds], "eager"

    def __getattr__(self, name):
        found = [value for end, value in SMALL.items() if name.endswith(end)]
        configs = [] if found or name.startswith("_") else self.defaults
        found += [getattr(config, name) for config in configs if hasattr(config, name)]
        if not found:
            raise AttributeError(name)
        return found[0]


def randomized(layer):
    torch.manual_seed(0)
    for parameter in layer.parameters():
        nn.init.normal_(parameter, std=0.15) if parameter.ndim == 3 else nn.init.uniform_(parameter, 0.25, 1)
    return layer


def built(name):
    module = importlib.import_module(CLASSES[name])
    kind = getattr(module, name)
    others = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind.__init__).parameters else {}
    return randomized(kind(SmallConfig(module), **others))


def step(layer, implementation, device="cpu", dtype=torch.float32, call=None):
    layer.config._experts_implementation_internal = implementation
    tokens, ids, weights = routed(dtype, device)
    y = (layer if call is None else call)(tokens.requires_grad_(), ids, weights.requires_grad_())
    return with_gradients(y, [tokens, weights, *layer.parameters()])


def test_the_classes_are_found():
    assert len(CLASSES) >= 55 and "GptOssExperts" in CLASSES


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_matches_its_own_forward(name):
    layer = built(name)
    assert_near(step(layer, "grouptile"), step(layer, "eager"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CLASSES)
def test_a_class_matches_its_own_forward_on_the_gpu(name):
    layer = built(name).to("cuda", torch.bfloat16)
    got = step(layer, "grouptile", "cuda", torch.bfloat16)
    layer.cpu().float()

    def rounded(tokens, ids, weights):
        return layer(tokens.bfloat16().float(), ids, weights.bfloat16().float())

    # By the norm, as a product that rounds across a limit changes a few elements of a gradient wholly.
    for ours, theirs in zip(got, step(layer, "eager", call=rounded), strict=True):
        assert (ours.cpu() - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("name", ACT2FN)
def test_every_activation(name):
    layer = randomized(MixtralExperts(config_of("mixtral", hidden_act=name))).float()
    assert_near(step(layer, "grouptile"), step(layer, "eager"))


class Norm(nn.Module):
    """With a gain of its own for each expert."""

    def __init__(self, shape):
        super().__init__()
        self.inner, self.gain = nn.RMSNorm(HIDDEN, 1e-6), nn.Parameter(torch.ones(shape))

    def forward(self, y, ids):
        return self.inner(y) * (self.gain[ids] if self.gain.ndim == 2 else self.gain[ids][:, None])


@use_experts_implementation
class Normed(MixtralExperts):
    def forward(self, tokens, ids, weights):
        flat = ids.flatten()
        y = super().forward(tokens.repeat_interleave(ids.shape[1], 0), flat[:, None], torch.ones(len(flat), 1))
        return (self._apply_post_expert_norm(y, flat).unflatten(0, ids.shape) * weights[..., None]).sum(1)

    def _apply_post_expert_norm(self, y, ids):
        return self.norm(y, ids)


def normed(shape=(EXPERTS, HIDDEN)):
    layer = Normed(config_of("mixtral"))
    layer.has_post_expert_norm, layer.norm = True, Norm(shape)
    return randomized(layer)


@pytest.mark.parametrize("shape", [(EXPERTS,), (EXPERTS, 1), (EXPERTS, HIDDEN)], ids=str)
def test_a_norm_after_each_expert(shape):
    layer = normed(shape)
    expected = step(layer, "eager")
    assert_near(step(layer, "grouptile"), expected)
    torch.compiler.reset()
    assert_near(step(layer, "grouptile", call=torch.compile(layer, fullgraph=True, backend="aot_eager")), expected)
    set_activation(layer, gt.swiglu)
    assert_near(step(layer, "grouptile"), expected)


@torch.no_grad()
def test_a_norm_and_an_activation_with_accelerates_hooks():
    layer = normed()
    layer.config._experts_implementation_internal = "grouptile"
    expected = layer(*routed())
    accelerate.cpu_offload(layer, torch.device("cpu"))
    accelerate.hooks.add_hook_to_module(layer.act_fn, accelerate.hooks.AlignDevicesHook("cpu"))
    assert layer.norm.gain.is_meta
    assert_near([layer(*routed())], [expected])


def test_a_norm_that_its_flag_hides_or_that_computes_with_the_indices_is_refused():
    layer = normed()
    layer.has_post_expert_norm = False
    with pytest.raises(ValueError, match="`Normed` computes something that grouptile does not"):
        step(layer, "grouptile")
    layer.has_post_expert_norm, layer._apply_post_expert_norm = True, lambda y, ids: y * ids[:, None]
    with pytest.raises(ValueError, match="the experts' indices can only index a tensor"):
        step(layer, "grouptile")


@pytest.mark.parametrize("name", list(filter(re.compile("Ergo|Muse|Inkling2E|DeepseekV4|Lfm2|Gemma4").match, CLASSES)))
def test_compiled(name):
    layer = built(name)
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert_near(step(layer, "grouptile", call=compiled), step(layer, "eager"))
