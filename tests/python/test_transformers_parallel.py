"""transformers' own parallelism on two CPU processes, against one."""

from pathlib import Path

from hf_models import build
from test_distributed import torchrun


def test_expert_parallelism_gives_one_processs_logits_and_gradients(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or transformers would want a GPU for each rank
    for family in ("qwen3_moe", "gpt_oss"):
        build(family, "eager").save_pretrained(tmp_path / family)
    torchrun(2, Path(__file__).with_name("hf_parallel.py"), tmp_path)
