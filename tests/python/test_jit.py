"""What the JIT asks of Python: to find NVRTC, and to show warnings. Each test has a process of its own."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

from grouptile import _native

SERIALIZED = "ptxas info : (C7515) wgmma.mma_async instructions are serialized due to a whim in the function 'k'"

# The package would import PyTorch, whose CUDA builds load an NVRTC of their own.
PRELUDE = f"""
import importlib.util, sys, warnings
def load():
    spec = importlib.util.spec_from_file_location("_native", {_native.__file__!r})
    native = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(native)
    return native
"""


def run(arguments, **variables):
    variables = {name: str(value) for name, value in variables.items()}
    done = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def script(text):
    return ["-c", PRELUDE + textwrap.dedent(text)]


@pytest.fixture
def serializing(tmp_path):
    """The variables that choose an NVRTC which serialises every kernel. It lies in `tmp_path` as a wheel's would."""
    library = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    library.parent.mkdir(parents=True)
    source = Path(__file__).parents[1] / "support/nvrtc.c"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-DTOGETHER=1", f'-DLOG="{SERIALIZED}"', source, "-o", library], check=True
    )
    return {"GROUPTILE_NVRTC": library, "GROUPTILE_CACHE_DIR": tmp_path / "cache"}


def test_serialized_kernels_give_one_runtime_warning_even_from_the_cache(serializing):
    text = """
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert load().main(["grouptile", "compile", "swiglu", "--step", "--arch", "sm_90a"]) == 0
        (warning,) = caught
        assert warning.category is RuntimeWarning
        assert "due to a whim" in str(warning.message) and "GROUPTILE_NVRTC=" in str(warning.message)
    """
    for outcome in ("miss", "hit"):
        done = run(script(text), **serializing)
        assert done.stdout.split()[1] == outcome and not done.stderr


def test_a_filter_can_make_the_warning_an_error(serializing):
    text = """
        native, command = load(), ["grouptile", "compile", "swiglu", "--arch", "sm_90a"]
        warnings.simplefilter("error")
        assert native.main(command) == native.main(command) == 1
        warnings.simplefilter("ignore")
        assert native.main(command) == 0
    """
    assert run(script(text), **serializing).stderr.count("will be slow") == 2


def test_the_command_prints_the_warning_as_one_line(serializing):
    (line,) = run(["-m", "grouptile", "compile", "swiglu", "--arch", "sm_90a"], **serializing).stderr.splitlines()
    assert line.startswith("grouptile: warning: k will be slow")


def test_a_wheel_on_sys_path_comes_first(serializing, tmp_path):
    done = run(script("load().main(['grouptile', 'doctor'])"), PYTHONPATH=tmp_path, GROUPTILE_NVRTC="")
    assert f"12.99, {serializing['GROUPTILE_NVRTC']}\n" in done.stdout


def test_pathfinder_is_asked_next(serializing, tmp_path):
    text = """
        import cuda.pathfinder
        path, sys.path = sys.path, []
        native, sys.path = load(), path
        native.main(["grouptile", "doctor"])
    """
    (tmp_path / "lib/python3").mkdir(parents=True)
    (tmp_path / "lib/python3/site-packages").symlink_to(tmp_path)
    found = run(script(text), VIRTUAL_ENV=tmp_path, GROUPTILE_NVRTC="").stdout
    assert f"{load_nvidia_dynamic_lib('nvrtc').abs_path}\n" in found
