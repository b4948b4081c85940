"""`python -m grouptile`, on files that PyTorch writes and reads."""

import subprocess
import sys

import card
import pytest
import safetensors.numpy
import torch
from activations import EXAMPLES
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import grouptile as gt
from grouptile import _native

SIZES, ROWS, K, N = [5, 0, 130], 140, 40, 48
OUTPUT_FORMATS = ["fp8_tensor", "fp8_row", "fp8_1x128", "mxfp8", "mxfp4", "nvfp4"]
PRECISIONS = ["fp8_block", "mxfp8", "mxfp4", "nvfp4"]
RAGGED = ["--groups", "5", "--rows", "333", "--k", "136", "--n", "200"]


def grouptile(*arguments, status=0):
    done = subprocess.run([sys.executable, "-m", "grouptile", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def problem(dtype):
    """Small whole numbers over a power of two, so that the product is exact."""
    generator = torch.Generator().manual_seed(0)

    def drawn(*shape):
        return torch.randint(-8, 9, shape, generator=generator) / 16

    return {
        "x": drawn(ROWS, K).to(dtype),
        "w": drawn(len(SIZES), N, K).to(dtype),
        "offs": torch.tensor(SIZES).cumsum(0),
        "bias": drawn(len(SIZES), N).to(dtype),
        "prob": drawn(ROWS),
    }


def swiglu(x, w, offs, bias, prob):
    owner = torch.repeat_interleave(torch.tensor(SIZES))
    rows = int(offs[-1])
    gate, up = (torch.einsum("rk,rnk->rn", x[:rows].double(), w[owner].double()) + bias[owner]).chunk(2, dim=1)
    h = prob[:rows, None] * torch.nn.functional.silu(gate) * up
    return torch.cat([h, h.new_zeros(ROWS - rows, N // 2)])


@pytest.fixture
def in_process(capfd):
    """The same command without a new process, which takes seconds to import PyTorch."""

    def run(*arguments, status=0):
        returned = _native.main(["grouptile", *map(str, arguments)], [])
        done = subprocess.CompletedProcess(arguments, returned, *capfd.readouterr())
        assert returned == status, done.stdout + done.stderr
        return done

    return run


@pytest.fixture
def run(tmp_path, in_process):
    def run(tensors, *options, status=0):
        save_file(tensors, tmp_path / "in.safetensors", metadata={"format": "pt"})
        files = ["--inputs", tmp_path / "in.safetensors", "--outputs", tmp_path / "out.safetensors"]
        done = in_process("run", EXAMPLES / "swiglu.gt", *files, *options, status=status)
        assert (tmp_path / "out.safetensors").exists() == (status == 0)
        return done, load_file(tmp_path / "out.safetensors") if status == 0 else None

    return run


@pytest.mark.parametrize(("dtype", "weights"), [(torch.bfloat16, "k"), (torch.float16, "n")])
def test_a_file_from_pytorch_gives_what_pytorch_does(dtype, weights, device, run):
    tensors = problem(dtype)
    stored = tensors["w"].mT.contiguous() if weights == "n" else tensors["w"]
    done, outputs = run(tensors | {"w": stored}, "--device", device, "--weights", weights)
    assert f"ran on the {'GPU' if device == 'cuda' else 'CPU'}" in done.stdout
    assert done.stderr == ""
    assert list(outputs) == ["h"]
    assert outputs["h"].dtype == dtype
    torch.testing.assert_close(outputs["h"].double(), swiglu(**tensors), rtol=torch.finfo(dtype).eps, atol=1e-6)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_file_from_numpy_gives_what_pytorch_does(dtype, tmp_path):
    tensors = problem(dtype)
    tensors["prob"] = tensors["prob"] > 0
    safetensors.numpy.save_file({name: tensor.numpy() for name, tensor in tensors.items()}, tmp_path / "вход")
    grouptile("run", "swiglu", "--inputs", tmp_path / "вход", "--outputs", tmp_path / "出力", "--device", "cpu")
    h = torch.from_numpy(safetensors.numpy.load_file(tmp_path / "出力")["h"])
    torch.testing.assert_close(h, swiglu(**tensors).to(dtype))


def parts(name, quantized):
    named = {name: quantized.values, f"{name}.scales": quantized.scales, f"{name}.tensor_scale": quantized.tensor_scale}
    return {key: part for key, part in named.items() if part is not None}


def widened(tensors, k=256):
    """The problem with several blocks in a row."""
    generator = torch.Generator().manual_seed(1)
    x, w = (torch.randn(*tensors[name].shape[:-1], k, generator=generator) for name in "xw")
    return tensors | {"x": x.bfloat16(), "w": (w / 16).bfloat16()}


def assert_near(h, expected):
    """Within bf16's rounding, and what FP8 tensor cores lose."""
    torch.testing.assert_close(h.double(), expected, rtol=2**-7, atol=2**-7 * float(expected.abs().max()))


@pytest.mark.parametrize("format", [*OUTPUT_FORMATS, "fp8_128x128"])
def test_quantised_operands_are_recognised_without_metadata(format, device, run):
    tensors = widened(problem(torch.bfloat16))
    x, w = gt.quantize(tensors["x"], format.replace("128x", "1x")), gt.quantize(tensors["w"], format)
    done, outputs = run(tensors | parts("x", x) | parts("w", w), "--device", device)
    assert done.stderr == ""
    assert_near(outputs["h"], swiglu(**tensors | {"x": gt.dequantize(x), "w": gt.dequantize(w)}))


@pytest.mark.parametrize("layout", ["gpt-oss", "float4", "transposed"])
def test_mxfp4_weights_are_read_as_checkpoints_have_them(layout, device, run):
    tensors = widened(problem(torch.bfloat16))
    w = gt.quantize(tensors["w"].mT if layout == "transposed" else tensors["w"], "mxfp4")
    stored = parts("w", w)
    if layout == "gpt-oss":
        stored = {"w": w.values.unflatten(-1, (-1, 16)), "w.scales": w.scales.view(torch.uint8)}
    if layout == "float4":
        stored["w"] = w.values.view(torch.float4_e2m1fn_x2)
    options = "--device", device, "--weights", "n" if layout == "transposed" else "k"
    if layout == "transposed" and device == "cuda":  # its halves of 24 columns split a block
        done, _ = run(tensors | stored, *options, status=1)
        assert "or halves of a multiple of 32 columns" in done.stderr
        return
    _, outputs = run(tensors | stored, *options)
    wide = gt.dequantize(w).mT if layout == "transposed" else gt.dequantize(w)
    assert_near(outputs["h"], swiglu(**tensors | {"w": wide}))


@pytest.mark.parametrize("format", OUTPUT_FORMATS)
def test_pytorch_reads_a_quantised_output(format, device, tmp_path, in_process):
    tensors = {name: problem(torch.bfloat16)[name] for name in ("x", "w", "offs")}
    save_file(tensors, tmp_path / "in")
    body = f"out h[row, col]: {format} = acc; out wide[row, col]: f32 = acc"
    (tmp_path / "f.gt").write_text(f"epilogue f(acc[row, col]) {{ {body} }}")
    in_process("run", tmp_path / "f.gt", "--inputs", tmp_path / "in", "--outputs", tmp_path / "out", "--device", device)
    with safe_open(tmp_path / "out", "pt") as file:
        assert file.metadata() == {"h.format": format}
    outputs = load_file(tmp_path / "out")
    expected = parts("h", gt.quantize(outputs.pop("wide"), format))
    assert outputs.keys() == expected.keys()
    for name, part in expected.items():
        assert (outputs[name].dtype, outputs[name].shape) == (part.dtype, part.shape)
        assert torch.equal(outputs[name].flatten().view(torch.uint8), part.flatten().view(torch.uint8))


def test_a_truncated_file_from_pytorch_is_named_as_such(tmp_path):
    save_file(problem(torch.bfloat16), tmp_path / "in")
    (tmp_path / "in").write_bytes((tmp_path / "in").read_bytes()[:-100])
    done = grouptile("run", "swiglu", "--inputs", tmp_path / "in", "--outputs", tmp_path / "out", status=1)
    assert "is truncated" in done.stderr


def test_a_misspelt_tensor_is_warned_of(run):
    tensors = problem(torch.float32)
    tensors["probs"] = tensors.pop("prob")
    done, _ = run(tensors)
    assert "the tensor `probs` is not read; did you mean `prob`?" in done.stderr
    assert "on the CPU, because the operands are f32" in done.stdout


def test_sizes_in_place_of_offsets_are_refused(device, run):
    done, _ = run(problem(torch.bfloat16) | {"offs": torch.tensor(SIZES)}, "--device", device, status=1)
    assert "`offs` decreases from 5 to 0 at index 1" in done.stderr


def test_the_exit_status_reaches_the_shell():
    assert grouptile("check", "swiglu").stdout.startswith("swiglu(")
    assert "missing.gt" in grouptile("check", "missing.gt", status=1).stderr
    assert "Usage: grouptile check" in grouptile("check", status=2).stderr


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        *(["swiglu", "--kernel", kernel] for kernel in ["fc1", "fc2", "dact", "dx", "dw1"]),
        ["clamped_swiglu", "--pairs", "interleave:1", "--dtype", "f16", "--set", "limit=0.5"],
        ["srelu", "--kernel", "dact", "--schedule", "reduce atomic"],
        [EXAMPLES / "statistics.gt"],
        *(["swiglu", "--kernel", kernel, "--precision", name] for name in PRECISIONS for kernel in ["fc1", "dw1"]),
        ["srelu", "--kernel", "dact", "--precision", "fp8_block"],
        [EXAMPLES / "statistics.gt", "--precision", "fp8_block"],
        [EXAMPLES / "swiglu_fp8.gt"],
        [EXAMPLES / "swiglu_fp8.gt", "--precision", "fp8_block"],
    ],
    ids=lambda options: " ".join(getattr(option, "name", option) for option in options),
)
def test_the_gpu_agrees_with_the_reference_on_random_data(options):
    printed = grouptile("run", *options, *RAGGED).stdout
    assert "ran on the GPU" in printed
    assert "error against the CPU reference" in printed


@pytest.mark.gpu
def test_a_gpu_without_nvrtc_is_an_error_and_not_a_reason_for_the_cpu(monkeypatch):
    monkeypatch.setenv("GROUPTILE_NVRTC", "missing.so")
    done = grouptile("run", "swiglu", status=1)
    assert "missing.so" in done.stderr
    assert done.stdout == ""


@pytest.mark.gpu
def test_a_trace_is_for_the_whole_card():
    assert "--sms 4" in grouptile("schedule", "swiglu", "--sizes", "5", "--trace", "--sms", "4", status=1).stderr


PREAMBLE = """
import sys, torch, grouptile as gt

from grouptile._runtime.layer import Layer

def run(layer, request, arguments, first, original=Layer.run):
    print(*layer.native.kernel_keys(request, arguments, first.device, sys.argv[2]))
    return original(layer, request, arguments, first)

Layer.run = run

def drawn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=sys.argv[1]).to(dtype).requires_grad_()

def step(x, w1, w2, act, prob_type, **options):
    offs, ids = torch.tensor([5, 5, 135], device=x.device), torch.randint(3, (140, 2), device=x.device)
    gt.expert_mlp(x, w1, w2, offs, act, prob=drawn(140, dtype=prob_type), **options).sum().backward()
    gt.moe(x, w1, w2, ids, drawn(140, 2, dtype=prob_type), act, **options).sum().backward()
    with torch.no_grad():
        gt.expert_mlp(x, w1, w2, offs, act, prob=drawn(140, dtype=prob_type), **options)
"""

LEARNABLE = f"""
act = gt.Epilogue.load({str(EXAMPLES / "starrelu.gt")!r})
act = act(scale=drawn(3, dtype=torch.float32), shift=drawn(3, dtype=torch.float32))
for prob_type in torch.float32, torch.bfloat16:
    step(drawn(140, 64), drawn(3, 96, 64), drawn(3, 64, 96), act, prob_type, bias1=drawn(3, 96), bias2=drawn(3, 64))
"""

LISTED = """
w1, w2 = [drawn(192, 64) for _ in range(3)], [drawn(64, 96) for _ in range(3)]
for w in w1 + w2:
    w.main_grad = torch.zeros_like(w, dtype=torch.float32)
step(drawn(140, 64), w1, w2, gt.swiglu, torch.float32, main_grad=True)
"""

LOW_PRECISION = """
step(drawn(140, 64), drawn(3, 256, 64), drawn(3, 64, 128), gt.swiglu, torch.float32, precision="{}")
"""
BARE = ["swiglu", "--without", "bias,bias1,bias2", "--type", "prob=f32"]


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (LEARNABLE, [EXAMPLES / "starrelu.gt", "--type", "scale=f32,shift=f32,bias1=bf16,bias2=bf16"]),
        (LISTED, [*BARE, "--listed", "--main-grad"]),
        *((LOW_PRECISION.format(name), [*BARE, "--precision", name]) for name in ["fp8_block", "nvfp4"]),
    ],
    ids=["learnable", "listed", "fp8_block", "nvfp4"],
)
def test_a_step_asks_only_for_kernels_that_were_compiled_ahead(script, options, device, monkeypatch):
    arch = card.arch() if device == "cuda" else "sm_90"
    ahead = {line.split()[0] for line in grouptile("compile", *options, "--step", "--arch", arch).stdout.splitlines()}
    monkeypatch.setenv("GROUPTILE_LOG", "1")
    done = subprocess.run([sys.executable, "-c", PREAMBLE + script, device, arch], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    asked = set(done.stdout.split())
    assert len(asked) >= 8 and asked <= ahead
    assert "grouptile: compiled" not in done.stderr
