"""Small transformers models, and how the tests compare them."""

import subprocess
import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import grouptile as gt

EXPERTS, HIDDEN, FFN, VOCABULARY = 8, 64, 48, 96
LAYERS = {"num_hidden_layers": 2, "intermediate_size": FFN}
FAMILIES = {
    "mixtral": LAYERS | {"num_local_experts": EXPERTS},
    "qwen3_moe": LAYERS | {"num_experts": EXPERTS, "moe_intermediate_size": FFN, "norm_topk_prob": True},
    "olmoe": LAYERS | {"num_experts": EXPERTS},
    "gpt_oss": LAYERS | {"num_local_experts": EXPERTS},
    "nemotron_h": {
        "layers_block_type": ["moe", "full_attention", "moe"],
        "n_routed_experts": EXPERTS,
        "moe_intermediate_size": FFN,
        "moe_shared_expert_intermediate_size": FFN,
    },
}
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "pad_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.1,  # so that the activations leave their linear range
    "use_cache": False,
}
LEARNED = gt.Epilogue("""
epilogue learned(acc[row, 2*col], beta, gain[group, col], shift[2*col], lift = 0) {
    let gate, up = acc + shift
    out h[row, col] = gain * gate * sigmoid(beta * gate) * (up + lift)
}""")
FIRST = {"beta": 1.0, "gain": 1.0, "shift": 0.0}  # at which it is SwiGLU


def experts_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def config_of(family, **changes):
    return AutoConfig.for_model(family, **(COMMON | FAMILIES.get(family, LAYERS) | changes))


def build(family, implementation, **changes):
    torch.manual_seed(0)
    config = config_of(family, **changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=implementation, attn_implementation="eager")
    if family == "gpt_oss":  # its biases start at zero, and its own limit would clamp nothing
        for experts in experts_of(model):
            experts.alpha, experts.limit = 1.3, 1.5
            torch.nn.init.normal_(experts.gate_up_proj_bias, std=0.1)
            torch.nn.init.normal_(experts.down_proj_bias, std=0.1)
    return model


def step(model, batch=2):
    """The logits and every gradient, in float32."""
    tokens = torch.randint(VOCABULARY, (batch, 37), generator=torch.Generator().manual_seed(1)).to(model.device)
    model.zero_grad()
    output = model(tokens, labels=tokens)
    output.loss.backward()
    gradients = {
        name: parameter.grad.float() for name, parameter in model.named_parameters() if parameter.requires_grad
    }
    return {"logits": output.logits.detach().float()} | gradients


def assert_same(ours, theirs):
    for name, expected in theirs.items():
        assert expected.any(), name
        error = (ours[name] - expected).abs().max() / expected.abs().max()
        assert error < 2e-5, name


def build_composite(implementation=None, family="mixtral"):
    """A language model, and a vision tower that has no experts."""
    torch.manual_seed(0)
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    vision = AutoConfig.for_model("clip_vision_model", image_size=4, patch_size=2, **tower)
    config = AutoConfig.for_model("llava", text_config=config_of(family), vision_config=vision)
    return AutoModelForImageTextToText.from_config(config, experts_implementation=implementation)


@torch.no_grad()
def logits(model):
    return model(input_ids=torch.arange(40).view(2, 20)).logits


def routed(dtype=torch.float32, device="cpu"):
    """Arguments for a layer of experts."""
    generator = torch.Generator().manual_seed(2)
    tokens, weights = torch.randn(5, HIDDEN, generator=generator), torch.rand(5, 2, generator=generator)
    return tokens.to(device, dtype), torch.arange(10, device=device).view(5, 2) % EXPERTS, weights.to(device, dtype)


def learnables(model):
    return {name: parameter for name, parameter in model.named_parameters() if ".act_fn." in name}


@torch.no_grad()
def train(model):
    """Moves the learnable inputs, differently in each layer, to values that 16 bits cannot hold."""
    for parameter in learnables(model).values():
        parameter += 0.3 * torch.rand_like(parameter)
    return model


def python(script, *arguments):
    """What a new process prints."""
    done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
