"""The Blackwell back end in the emulator, which must notice the mistakes that such a kernel is prone to."""

import subprocess
import sys

import emulator
import pytest
import torch
from test_quantized_gemms import PRODUCT, ROWS, SIZES, assert_equal, per_group, small, wide

import grouptile as gt

OPERANDS = {"bf16": (None, None), "mxfp4": (None, "mxfp4"), "fp8": ("fp8_1x128", "fp8_128x128")}
WAIT_FOR_PRODUCT = "mbarrier_wait(multiplied(awaited), awaited / ACCUMULATOR_BUFFERS);\n"
FENCE = "    tcgen05_fence_after_thread_sync();\n"

# The operands that meet each fault, what the failure says, and the edits that plant it.
FAULTS = {
    "a_wrong_swizzle": ("bf16", "its swizzle's pattern", [("SWIZZLE = LINE == 128 ? 2 : 4", "SWIZZLE = 4")]),
    "a_wrong_stride": ("bf16", "are not equal", [("STRIDE_OFFSET = 8 * LINE / 16", "STRIDE_OFFSET = 4 * LINE / 16")]),
    "a_dropped_commit": (
        "bf16",
        "waits for ever",
        [("tcgen05_commit(smem_address(&buffers.multiplied(buffers.issued++)));", "buffers.issued++;")],
    ),
    "a_stage_released_early": (
        "bf16",
        "released early",
        [("    release(stage);\n", ""), ("    wait_full(stage);\n", "    wait_full(stage), release(stage);\n")],
    ),
    "accumulators_released_early": ("fp8", "not ordered after a load", [("    buffers.sync();\n", "")]),
    "a_dropped_fence": ("bf16", "not ordered after an MMA", [(WAIT_FOR_PRODUCT + FENCE, WAIT_FOR_PRODUCT)]),
}


@pytest.mark.gpu
@pytest.mark.parametrize("operands", OPERANDS)
def test_a_long_product_on_two_multiprocessors(operands):
    """Each block goes round its pipeline and its accumulators many times. The last column tile is partly empty."""
    (of_x, of_w), k = OPERANDS[operands], 1088
    x, w = small(of_x, ROWS, k, device="cuda"), small(of_w, len(SIZES), 264, k, device="cuda", seed=1)
    spare = torch.cuda.get_device_properties().multi_processor_count - 2
    for lines in ["cluster 2", "cluster 1", "tile 96 x 256; stages 2; cluster 2"]:
        got = gt.grouped_linear(x, w, gt.offsets(SIZES, "cuda"), PRODUCT, schedule=f"{lines}; spare {spare}")
        assert_equal(got, per_group(wide(x), wide(w)))


def emulated(folder, operands, edits):
    test = f"{__file__}::{test_a_long_product_on_two_multiprocessors.__name__}[{operands}]"
    command = [sys.executable, "-m", "pytest", "-qs", "--tb=short", "-p", "no:cacheprovider", test]
    variables = emulator.environment(folder, *edits)
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("operands", ["bf16", "fp8"])
def test_it_passes_without_a_planted_fault(operands, tmp_path):
    outcome = emulated(tmp_path, operands, [])
    assert "1 passed" in outcome.stdout, outcome.stdout + outcome.stderr


@pytest.mark.gpu
@pytest.mark.hopper
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_it(fault, tmp_path):
    operands, symptom, edits = FAULTS[fault]
    outcome = emulated(tmp_path, operands, edits)
    assert "1 failed" in outcome.stdout and symptom in outcome.stdout, outcome.stdout + outcome.stderr


# These need no GPU, and keep the tests above from falling behind the kernel.


def fc2(command, *options, variables=None):
    line = [sys.executable, "-m", "grouptile", command, "relu", "--kernel", "fc2", "--arch", "sm_100a", *options]
    line += ["--schedule", "backend blackwell"]
    return subprocess.run(line, env=variables, capture_output=True, text=True, check=True).stdout


def test_each_fault_has_one_place_in_the_kernel():
    cuda = fc2("emit", "--precision", "fp8_block")
    for _, _, edits in FAULTS.values():
        assert [cuda.count(old) for old, _ in edits] == [1] * len(edits), edits


def test_the_emulator_stands_in_for_every_instruction(tmp_path):
    """ptxas would refuse any that was left, as sm_90a has none."""
    fc2("compile", variables=emulator.environment(tmp_path) | {"LD_PRELOAD": ""})
    assert any(b"for 'sm_90a'" in entry.read_bytes() for entry in tmp_path.glob("*/**/*") if entry.is_file())
