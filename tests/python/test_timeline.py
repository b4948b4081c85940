"""`grouptile run --timeline`: a trace in which every element is computed once, and shares that make sense."""

import itertools
import json
import re

import pytest
import torch

from grouptile import _native

GROUPS, ROWS, K, N = 5, 3000, 200, 328
SHAPE = ["--groups", str(GROUPS), "--rows", str(ROWS), "--k", str(K), "--n", str(N)]


@pytest.mark.gpu
@pytest.mark.parametrize(("kernel", "schedule"), [("fc1", "spare 120"), ("dact", "tile 64 x 256"), ("dw1", "spare 0")])
def test_the_trace_has_every_tile_once(kernel, schedule, tmp_path, capfd):
    path = tmp_path / 'a "trace".json'
    options = ["--kernel", kernel, "--schedule", schedule, "--timeline", str(path)]
    status = _native.main(["grouptile", "run", "swiglu", *SHAPE, *options])
    printed = capfd.readouterr()
    assert status == 0, printed.err
    shares = [float(share) for share in re.findall(r"([\d.]+)% to", printed.out)]
    assert len(shares) == 3 and min(shares) > 0 and sum(shares) < 100

    slices = [event for event in json.loads(path.read_text())["traceEvents"] if event["ph"] == "X"]
    covered = torch.zeros((GROUPS, N, K) if kernel == "dw1" else (1, ROWS, N))
    for tile in (event["args"] for event in slices if event["name"] != "epilogue"):
        covered[tile["group"] if kernel == "dw1" else 0, slice(*tile["rows"]), slice(*tile["cols"])] += 1
    assert (covered == 1).all()
    assert len({event["pid"] for event in slices}) > 1
    for earlier, later in itertools.pairwise(sorted(slices, key=lambda event: (event["tid"], event["ts"]))):
        assert earlier["tid"] != later["tid"] or earlier["ts"] + earlier["dur"] <= later["ts"] + 1e-6


def test_it_needs_a_gpu(tmp_path, capfd):
    assert _native.main(["grouptile", "run", "swiglu", "--device", "cpu", "--timeline", str(tmp_path / "t.json")]) == 1
    assert "--timeline needs a GPU" in capfd.readouterr().err
    assert not any(tmp_path.iterdir())


def test_it_overwrites_neither_inputs_nor_outputs(tmp_path, capfd):
    (tmp_path / "in").touch()
    files = ["--inputs", str(tmp_path / "in"), "--outputs", str(tmp_path / "out")]
    for name, cause in [("in", "would overwrite the input"), ("./out", "--timeline and --outputs both name")]:
        assert _native.main(["grouptile", "run", "swiglu", *files, "--timeline", f"{tmp_path}/{name}"]) == 1
        assert cause in capfd.readouterr().err
