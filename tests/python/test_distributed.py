"""Training under torchrun, against one process that knows nothing of torch.distributed."""

import os
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest
import torch
from activations import EXAMPLES

MODES, STEPS = ["ddp", "fsdp", "experts"], 3


def torchrun(ranks, *script):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launcher, f"--master-port={port}", *script],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def alone(device):
    """The first and last weights."""
    from distributed import BATCH, experts
    from tiny_lm import Model, batches

    torch.manual_seed(0)
    model = Model(experts)
    first = {name: weight.clone() for name, weight in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.3)
    for batch in islice(batches(BATCH, device), STEPS):
        optimizer.zero_grad()
        model(batch).backward()
        optimizer.step()
    return first, model.cpu().state_dict()


# In bf16, rounding flips a few of the routers' choices.
@pytest.mark.parametrize(
    ("ranks", "where", "tolerance"), [(2, "cpu", 1e-3), pytest.param(1, "cuda", 0.1, marks=pytest.mark.gpu)]
)
def test_every_mode_moves_the_weights_as_one_process_does(ranks, where, tolerance, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    example = [EXAMPLES / "distributed.py", *MODES, f"--steps={STEPS}", f"--device={where}", f"--save={tmp_path}"]
    assert f"world size {ranks}, on {where} over {'nccl' if where == 'cuda' else 'gloo'}" in torchrun(ranks, *example)
    first, last = alone(where)
    for mode in MODES:
        weights = torch.load(tmp_path / f"{mode}.pt")
        assert weights.keys() == last.keys(), mode
        for name, expected in last.items():
            assert (weights[name] - expected).norm() < tolerance * (expected - first[name]).norm(), (mode, name)


def test_learnable_inputs_and_block_fp8_under_ddp_and_fsdp():
    torchrun(2, Path(__file__).with_name("sharded.py"))


def test_weights_that_are_sharded_by_expert():
    torchrun(2, Path(__file__).with_name("dtensors.py"))
