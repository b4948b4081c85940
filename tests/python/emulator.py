"""Runs the small GPU tests on the Blackwell back end, on a Hopper card: `python tests/python/emulator.py -n 8`.

Arguments go to pytest, unless they are a command line, such as `grouptile doctor --self-test --no-timing`.

Two small libraries stand between grouptile and NVIDIA's: one says that the card is sm_100, and the other swaps the
header of tcgen05 instructions for `tests/support/tcgen05.cu` and compiles for sm_90a.
"""

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORT = ROOT / "tests/support"
HEADER = ROOT / "src/backend/blackwell/templates/tcgen05.cu"

# Between them they have every form of GEMM, layout, format and part of an epilogue.
FILES = """
    blackwell ragged layouts wgrad reductions data weights lora decoding moe determinism timeline row_statistics
    quantized_gemms nvfp4_checkpoints precision
""".split()  # noqa: SIM905
TOO_LONG = ["two_to_the_31", "100_runs", "bits_of_a_step", "compile"]


def shared_library(path, *arguments):
    """It is renamed into place, since another run may have the old one loaded."""
    built = path.with_suffix(f".{os.getpid()}")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,--no-as-needed", *arguments, "-ldl", "-o", built], check=True)
    built.replace(path)
    return str(path)


def real_nvrtc():
    report = subprocess.run([sys.executable, "-m", "grouptile", "doctor"], capture_output=True, text=True).stdout
    found = re.search(r"^NVRTC +[\d.]+, (.+)$", report, re.MULTILINE)
    assert found, report
    return found[1]


def environment(folder, *faults):
    """The variables of a process that runs the emulator. A fault is a text of the kernel, and what replaces it."""
    edits = [(HEADER.read_text(), (SUPPORT / "tcgen05.cu").read_text()), *faults]
    edits = "".join(f"{{{json.dumps(old)}, {json.dumps(new)}}},\n" for old, new in edits)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "edits.h").write_text(edits)
    nvrtc = real_nvrtc()
    nvrtc = [f"-I{folder}", SUPPORT / "emulator_nvrtc.c", nvrtc, f"-Wl,-rpath,{Path(nvrtc).parent}"]
    # The linker needs only the driver's name. grouptile calls whichever library is already loaded as libcuda.so.
    name = shared_library(folder / "name.so", "-Wl,-soname,libcuda.so.1", "-xc", os.devnull)
    driver = ["-Wl,-soname,libcuda.so", SUPPORT / "emulator_driver.c", name]
    return os.environ | {
        "LD_PRELOAD": shared_library(folder / "driver.so", *driver),
        "GROUPTILE_NVRTC": shared_library(folder / "nvrtc.so", *nvrtc),
        # A kernel's key is a hash of its text before the edits, so each list of them has a cache of its own.
        "GROUPTILE_CACHE_DIR": str(folder / hashlib.sha256(edits.encode()).hexdigest()),
        "GROUPTILE_BACKEND": "blackwell",
    }


def small_tests(arguments):
    chosen = any(".py" in argument for argument in arguments)
    files = [] if chosen else [str(ROOT / f"tests/python/test_{name}.py") for name in FILES]
    small = " and ".join(f"not {name}" for name in TOO_LONG)
    return ["pytest", "-m", "gpu", "-k", small, *files, *arguments]


if __name__ == "__main__":
    module = sys.argv[1:] if sys.argv[1:2] == ["grouptile"] else small_tests(sys.argv[1:])
    os.execve(sys.executable, [sys.executable, "-m", *module], environment(ROOT / "target/emulator"))
