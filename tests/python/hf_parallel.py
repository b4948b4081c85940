"""Run on two ranks by test_transformers_parallel.py: transformers' own expert and tensor parallelism."""

import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from hf_models import FIRST, LEARNED, VOCABULARY, assert_same, experts_of, logits
from ranks import leave
from torch.distributed.tensor import DTensor
from torch.nn import functional as F
from transformers import AutoModelForCausalLM, Qwen3MoeConfig
from transformers.distributed import DistributedConfig

import grouptile as gt
from grouptile.transformers import set_activation

FOLDER = Path(sys.argv[1])
HAS_EP_SIZE = "ep_size" in {field.name for field in fields(DistributedConfig)}
EXPERT = {"tp_size": 2} | ({"ep_size": 2, "tp_plan": {}} if HAS_EP_SIZE else {"enable_expert_parallel": True})
TENSOR = {"tp_size": 2}
SPLITS_COLUMNS = "layers.*.mlp.experts" in Qwen3MoeConfig.base_model_tp_plan  # newer releases leave the experts whole


def load(family, parallelism=None):
    options = {"experts_implementation": "grouptile", "distributed_config": DistributedConfig(**parallelism or {})}
    model = AutoModelForCausalLM.from_pretrained(FOLDER / family, **options if parallelism else {})
    assert isinstance(experts_of(model)[0].down_proj, DTensor) == bool(parallelism)
    return model


def step(model):
    tokens = torch.randint(VOCABULARY, (2, 18), generator=torch.Generator().manual_seed(1))
    model(tokens, labels=tokens).loss.backward()
    found = {"logits": logits(model)} | {name: each.grad for name, each in model.named_parameters() if ".mlp." in name}
    return {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}


def normed(gate, up):
    return F.normalize(gate * up, dim=-1)


def check_activations(parallelism, accepted, refused, message, learnable=None):
    models = load("qwen3_moe", parallelism), load("qwen3_moe")
    for model in models:
        set_activation(model, accepted)
    assert_same(*({"logits": logits(model)} for model in models))
    set_activation(models[0], refused, learnable=learnable)
    with pytest.raises(ValueError, match=message):
        logits(models[0])


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for family in ("qwen3_moe", "gpt_oss"):
        assert_same(step(load(family, EXPERT)), step(load(family)))
    check_activations(EXPERT, normed, LEARNED, "expert parallelism cannot run `learned`, which has learnable", FIRST)
    if SPLITS_COLUMNS:
        check_activations(TENSOR, gt.geglu, normed, "tensor parallelism cannot run `normed`, which has row statistics")
    leave()
