"""examples/tutorial.py, and the page that walks through it."""

import re
import statistics
import subprocess
import sys

import pytest
import torch
from activations import EXAMPLES

# The entropy of the text's bytes is about 3.3 nats: a model that ignores what came before can do no better.
WITHOUT_CONTEXT = 3.3


def test_both_models_learn_and_the_page_shows_the_real_backward(device, tmp_path):
    script = EXAMPLES / "tutorial.py"
    command = [sys.executable, script, "--device", device, "--steps", "100"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert ("the GPU in bf16" if device == "cuda" else "the CPU in float32") in done.stdout

    losses = dict(re.findall(r"^(\w+): loss \S+ -> (\S+)$", done.stdout, re.MULTILINE))
    assert list(losses) == ["swiglu", "ripple"]
    assert all(float(loss) < WITHOUT_CONTEXT - 0.5 for loss in losses.values()), losses
    depths = " ".join(re.findall(r"depth: (.*)", done.stdout)).split()
    assert len(depths) == 16 and len(set(depths)) > 4
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")

    page = (EXAMPLES.parent / "docs/tutorial.md").read_text()
    forward, backward = re.findall(r"^epilogue .*?^}", page, re.MULTILINE | re.DOTALL)
    assert forward in script.read_text()
    assert done.stdout.startswith(backward)


@pytest.mark.gpu
def test_block_fp8_ends_within_a_hundredth_of_the_bf16_loss(monkeypatch):
    """A start that differs by a rounding error moves the final loss by about 0.4%, so this takes the mean of eight."""
    monkeypatch.syspath_prepend(EXAMPLES)
    from tutorial import ripple, train

    def loss(precision):
        starts = [{"depth": 0.5 + run * 1e-5} for run in range(8)]
        return statistics.mean(train(ripple, start, 300, torch.device("cuda"), precision)[-1] for start in starts)

    bf16, fp8 = loss(None), loss("fp8_block")
    assert 0 < abs(fp8 - bf16) < 0.01 * bf16
