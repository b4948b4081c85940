"""The examples for torchtitan and megatron-core, in the real packages. `scripts/test-engines` installs those."""

import importlib.util
from pathlib import Path

import pytest
from test_distributed import torchrun


@pytest.mark.parametrize("engine", ["torchtitan", "megatron"])
def test_an_engines_layer_gives_what_its_own_experts_do(engine, device):
    if importlib.util.find_spec(engine) is None:
        pytest.skip(f"needs {engine}")
    torchrun(2 if device == "cpu" else 1, Path(__file__).with_name("engines.py"), engine, device)
