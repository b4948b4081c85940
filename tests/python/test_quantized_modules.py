"""`gt.Quantized` as an attribute of a module: it moves, is saved and is loaded with the module."""

import copy
import io
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from test_formats import BLOCKS, spread
from test_quantized_operands import assert_same_parts, swiglu

import grouptile as gt
from layers import assert_identical

pytestmark = pytest.mark.usefixtures("one_thread")
every_format = pytest.mark.parametrize("format", BLOCKS)
STORED = Path(__file__).parent / "stored" / "quantized-0.1.0.pt"


class Frozen(torch.nn.Module):
    def __init__(self, format="nvfp4", factor=1):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.ones(2, 64))
        self.w = gt.quantize(factor * spread(2, 64, 64, binades=2), format)

    def forward(self, x):
        offs = gt.offsets([2, 3], x.device)
        return gt.grouped_linear(gt.grouped_linear(x, self.w, offs, gt.silu(bias=self.bias)), self.w.mT, offs)


@every_format
def test_it_moves_with_its_module_and_keeps_its_types(format, device):
    module, expected = Frozen(format), Frozen(format).w
    module.to(device, torch.bfloat16).half().double().type(torch.float16)
    assert [(part.device.type, part.dtype) for part in module.w.parts] == [(device, p.dtype) for p in expected.parts]
    assert_same_parts(module.w, expected)
    assert module.to("meta").w.scales.is_meta


def test_its_own_methods_leave_it_where_it_is(device):
    w = Frozen().w.to(device)
    assert w.to("meta").values.is_meta and w.cpu().values.is_cpu and w.values.device.type == device


@every_format
@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_fills_a_module_that_was_on_the_meta_device(format, assign, tmp_path):
    source, target = Frozen(format), Frozen(format, factor=3).to("meta")
    save_file(source.state_dict(), tmp_path / "state")
    state = load_file(tmp_path / "state")
    assert set(state) == {"bias", "w.values", "w.scales", *(["w.tensor_scale"] if format == "nvfp4" else [])}
    (target if assign else target.to_empty(device="cpu")).load_state_dict(state, assign=assign)
    assert_same_parts(target.w, source.w)
    assert (target.w.values.data_ptr() == state["w.values"].data_ptr()) == assign


def test_a_transpose_follows_too():
    source, target = (torch.nn.ModuleDict({"w": Frozen(factor=factor).w.mT}) for factor in (1, 3))
    target.to("meta").to_empty(device="cpu").load_state_dict(source.state_dict())
    assert_same_parts(target["w"].mT, source["w"].mT)
    assert all(part.is_meta for part in copy.deepcopy(target).to("meta")["w"].parts)


def test_a_state_dict_that_does_not_fit_is_refused():
    state = Frozen().state_dict()
    with pytest.raises(RuntimeError, match="`w.scales` has type torch.float8_e4m3fn; expected torch.float8_e8m0fnu"):
        Frozen("mxfp4").load_state_dict(state)
    with pytest.raises(RuntimeError, match="size mismatch for w.values"):
        Frozen().load_state_dict(state | {"w.values": state["w.values"][:1]})
    for name in ("w.values", "w.scales", "w.tensor_scale"):
        del state[name]
        with pytest.raises(RuntimeError, match=f'Missing key.*"{name}"'):
            Frozen().load_state_dict(state)


def test_ddp_and_optimisers_see_no_part_of_it():
    module = Frozen()
    assert [*module.parameters()] == [module.bias] and not [*module.buffers()]


def test_a_module_that_holds_one_pickles_and_compiles():
    module, x, file = Frozen(), spread(5, 64, binades=2), io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    with torch.serialization.safe_globals([Frozen, gt.Quantized]):
        loaded = torch.load(file)
    for other in (loaded, copy.deepcopy(module).eval(), torch.compile(module, backend="aot_eager")):
        assert_identical(other(x), module(x))


def test_an_output_that_a_module_keeps_still_passes_its_gradient_on(device):
    c, module = spread(4, 64, binades=2).requires_grad_(), torch.nn.Module()
    module.h = gt.apply(swiglu("mxfp8"), c)
    got = torch.autograd.grad(gt.dequantize(module.to(device).h).sum(), c)
    assert_identical(got, torch.autograd.grad(gt.apply(swiglu(""), c).sum(), c))


def test_what_version_0_1_0_stored_loads():
    """The file has a `Quantized`, its `mT`, a `Linear(2, 2)` with it as `w`, and that module's `state_dict`."""
    stored = torch.load(STORED, weights_only=False)
    values, scales = torch.arange(128, dtype=torch.uint8).view(2, 4, 16), torch.full((2, 4, 2), 1.5)
    expected = gt.Quantized("nvfp4", values, scales.to(torch.float8_e4m3fn), torch.tensor([0.5, 3.0]))
    for w in (stored["quantized"], stored["transposed"].mT, stored["module"].w):
        assert_identical(gt.dequantize(w), gt.dequantize(expected))

    module = torch.nn.Linear(2, 2)
    module.w = stored["quantized"]
    with pytest.warns(UserWarning, match="the state dict has no `w.values`"):
        module.load_state_dict(stored["state"])
    assert_identical(module.weight, stored["module"].weight)
    assert_same_parts(module.w, expected)
    with pytest.raises(RuntimeError, match='Missing key.*"w.values"'):
        module.to("meta").load_state_dict(stored["state"], assign=True)
