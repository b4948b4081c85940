"""Learnable inputs of `nn.Experts` are float32 beside 16-bit weights, whatever is done to the module."""

import copy
import pickle
from pathlib import Path

import accelerate
import pytest
import torch

import grouptile as gt
from layers import GROUPS, STARRELU, assert_identical, batch, experts, step

INITIAL = {"scale": torch.linspace(0.8, 0.9, GROUPS), "shift": -0.45}
STORED = Path(__file__).parent / "stored" / "experts-0.1.0.pt"


def layer_on(device, dtype=torch.bfloat16, learnable=INITIAL):
    return experts(device, STARRELU, learnable=learnable, dtype=dtype)


def assert_initial(layer):
    expected = {name: torch.as_tensor(value) for name, value in INITIAL.items()}
    assert_identical({name: value.cpu() for name, value in layer.act_inputs.items()}, expected)


def test_small_steps_move_them(device):
    layer, arguments = layer_on(device), batch(device, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-4, weight_decay=0)
    layer(*arguments).float().square().sum().backward()
    optimizer.step()
    moved = (layer.act_inputs["scale"].cpu() - INITIAL["scale"]).abs()
    torch.testing.assert_close(moved, torch.tensor([1e-4, 1e-4, 1e-4, 0]), rtol=0.01, atol=0)


@pytest.mark.parametrize(
    "convert",
    [
        lambda module: module.bfloat16(),
        lambda module: module.half(),
        lambda module: module.to("cpu", torch.bfloat16),
        lambda module: module.type(torch.float16),
        lambda module: module.double().half(),
        lambda module: copy.deepcopy(module).half(),
        lambda module: pickle.loads(pickle.dumps(module)).half(),
    ],
)
def test_conversions_do_not_round_them(convert, device):
    layer = layer_on(device, torch.float32)
    layer.act_inputs["scale"].grad = torch.ones(GROUPS, device=device)
    [layer] = convert(torch.nn.Sequential(layer))
    scale = layer.act_inputs["scale"]
    assert layer.w1.itemsize == 2 and scale.device == layer.w1.device
    assert scale.grad is None or scale.grad.dtype == torch.float32
    assert_initial(layer)


def test_they_are_float64_beside_float64():
    for layer in (layer_on("cpu", torch.float64), layer_on("cpu").double()):
        assert {parameter.dtype for parameter in layer.parameters()} == {torch.float64}


def test_meta_initialisation(device):
    with torch.device("meta"):
        layer = layer_on(None)
    assert all(parameter.is_meta for parameter in layer.parameters())
    layer.to_empty(device=device).reset_parameters()
    assert_initial(layer)


def test_an_initial_value_without_data_is_refused_when_it_is_needed():
    with torch.device("meta"):
        layer = layer_on(None, learnable={"scale": torch.ones(GROUPS), "shift": 0})
    with pytest.raises(ValueError, match="the initial value of `scale` is on the meta device"):
        layer.to_empty(device="cpu").reset_parameters()


@torch.no_grad()
def test_offloading(device):
    arguments = batch(device, dtype=torch.bfloat16)
    expected = layer_on("cpu").to(device)(*arguments)
    layer = accelerate.cpu_offload(layer_on("cpu"), torch.device(device))
    for _ in range(2):
        assert_identical(layer(*arguments), expected)
        assert all(parameter.is_meta for parameter in layer.parameters())


def test_a_compiled_layer_gives_float32_gradients():
    layer, arguments = layer_on("cpu"), batch("cpu", dtype=torch.bfloat16)
    got = step(layer, *arguments, torch.compile(layer, fullgraph=True, backend="aot_eager"))
    assert_identical(got, step(layer, *arguments))
    assert got[-1].dtype == torch.float32


@pytest.mark.parametrize("how", ["pickle", "copied", "assigned"])
def test_what_version_0_1_0_stored_loads(how):
    """The file has a bf16 `Experts(2, 8, 8, STARRELU)`, its `state_dict`, and the state of AdamW after one step."""
    stored = torch.load(STORED, weights_only=False)
    layer = stored["module"]
    if how != "pickle":
        layer = gt.nn.Experts(2, 8, 8, STARRELU, learnable={"scale": 0.89, "shift": -0.45}, dtype=torch.bfloat16)
        layer.load_state_dict(stored["state"], assign=how == "assigned")
    expected = {name: value.float() if "act_inputs" in name else value for name, value in stored["state"].items()}
    assert_identical(dict(layer.state_dict()), expected)

    optimizer = torch.optim.AdamW(layer.parameters())
    optimizer.load_state_dict(stored["optimizer"])
    layer.forward_sorted(torch.ones(2, 8, dtype=torch.bfloat16), gt.offsets([1, 1])).sum().backward()
    optimizer.step()
    assert layer.act_inputs["shift"] != expected["act_inputs.shift"]
    layer.half().reset_parameters()
    assert_identical(layer.act_inputs["shift"].data, torch.tensor(-0.45))
