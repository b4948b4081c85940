"""`grouptile doctor --self-test`, with sound kernels and with faults planted in them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

MODULE = [sys.executable, "-m", "grouptile"]


def self_test(*options, status, launcher=MODULE, **variables):
    variables = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run([*launcher, "doctor", "--self-test", *options], env=variables, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def entries(report):
    """What follows each case's name, with its verdict in front."""
    found = re.findall(r"^(ok|FAILED) +(\w+) +(.*(?:\n +.*)*)", report, re.MULTILINE)
    return {name: f"{verdict} {text}" for verdict, name, text in found}


def test_without_a_gpu_a_script_says_so(tmp_path):
    """It is the child that finds no GPU, so the script has been started again."""
    script = tmp_path / "command"
    script.write_text("from grouptile.__main__ import main\nmain()\n")
    done = self_test(status=1, launcher=[sys.executable, script], CUDA_VISIBLE_DEVICES="")
    assert done.stderr.startswith("error: the self-test cannot start: it needs a GPU: ") and not done.stdout


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [pytest.param("hopper", marks=pytest.mark.hopper), "portable"])
def test_it_passes(backend):
    report = self_test("--time-limit", "300", status=0, GROUPTILE_BACKEND=backend).stdout  # for a debug build
    print(report)
    found = entries(report)
    assert f"back end   {backend}\n" in report and report.endswith(f"All {len(found)} cases passed.\n")
    assert found["moe"] == "ok exact" and re.search(r" [1-9]\d* TFLOP/s", found["time_fc1"])
    assert "/" not in report.replace("TFLOP/s", "").replace("GB/s", "")


@pytest.mark.gpu
def test_planted_faults_are_named_and_the_other_cases_still_run(tmp_path):
    real, faulty = Path(load_nvidia_dynamic_lib("nvrtc").abs_path), tmp_path / "faulty.so"
    source = Path(__file__).parents[1] / "support/faulty_nvrtc.c"
    linked = ["-Wl,--no-as-needed", real, f"-Wl,-rpath,{real.parent}", "-ldl"]
    subprocess.run(["cc", "-shared", "-fPIC", f'-DREAL="{real}"', source, *linked, "-o", faulty], check=True)

    options = ["--only", "fc1,fc1_f16,interleave_1,unaligned,dw,decoding,apply", "--time-limit", "15"]
    report = self_test(*options, status=1, GROUPTILE_NVRTC=faulty, GROUPTILE_CACHE_DIR=tmp_path).stdout
    print(report)
    expected = {
        "compile": r"ok \d+ kernels",
        "fc1": r"FAILED `h\[\d+, \d+\]` has other bits in a repeat on 2 SMs",
        "fc1_f16": "FAILED it hangs: no answer within 15 s",
        "interleave_1": r"FAILED CUDA could not (?s:.*)planted",
        "unaligned": r"FAILED `h\[\d+, \d+\]` is \S+ on the GPU and \S+ on the CPU",
        "dw": "ok relative error",
        "decoding": r"FAILED `out.h\[0, \d+\]` is NaN on the GPU",
        "apply": "ok exact",
    }
    found = entries(report)
    assert list(found) == list(expected)
    assert all(re.match(expected[name], entry) for name, entry in found.items()), report
