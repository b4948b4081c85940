"""Finds the MLPs and experts that are not behind transformers' experts interface, and replaces their forward."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from inspect import Parameter, signature
from typing import Any

import torch
from torch import Tensor, nn

from . import _llama4
from ._comparison import Patch, compare_patched
from ._layers import is_experts
from ._linears import has_other_forward, is_linear, linear_weight, own_forward_key, unwrapped
from ._mlp import hidden, mlp_forward, own_forward

_USUAL_NAMES = {"gate_proj", "up_proj", "down_proj"}, {"gate_up_proj", "down_proj"}


def candidates(model: Any) -> dict[str, Any]:
    """The modules that have the children of a gated MLP, of a shared expert, or of Llama 4's block."""
    blocks = [each for each in model.modules() if any(is_experts(unwrapped(child)) for child in each.children())]
    shared = {type(child) for block in blocks for child in block.children()}
    return {
        name: module
        for name, module in model.named_modules()
        if _is_block(module) or _has_mlp_shapes(module, type(module) in shared)
    }


def layer_of(candidate: Any) -> Any:
    """The module that has the activation and the precision."""
    return unwrapped(candidate.experts) if _is_block(candidate) else candidate


def others(model: Any, found: Iterable[Any]) -> Iterator[tuple[str, Any, str]]:
    """Modules that have the names of experts or of a gated MLP and are none of those `found`, each with a reason."""
    known = {layer_of(each) for each in found}
    for name, module in model.named_modules():
        is_named = name.rpartition(".")[2] == "experts" or type(module).__name__.endswith("Experts")
        if is_named and not any(each in known or is_experts(each) for each in module.modules()):
            yield name, module, "it is not behind transformers' experts interface"
        if module not in known and any(names <= module._modules.keys() for names in _USUAL_NAMES):
            yield name, module, "it is not just the linear layers of a gated MLP on one input"


def patch_for(module: Any) -> Patch | None:
    """How to patch a candidate, once that has matched its own forward on a small copy. `None` if it is no MLP."""
    if has_other_forward(module) or has_other_forward(layer_of(module)):
        raise ValueError("something else, such as tensor parallelism or a library of kernels, has replaced its forward")
    if _is_block(module):
        _, ffn, width = layer_of(module).down_proj.shape
        children = {name: unwrapped(child) for name, child in module.named_children()} | {"shared_expert": nn.Tanh()}
        return compare_patched(_with_children(module, children), width, ffn, lambda *_: _patch_block)
    linears = _linears(module)
    width, ffn = [*_mlp_sizes(linears, False), *_mlp_sizes(linears, True)][0]
    children = {name: _plain(linear) for name, linear in linears.items()}
    patch = compare_patched(_with_children(module, children), width, ffn, partial(_mlp_patch, list(linears)))
    for name in linears if patch else ():
        linear_weight(getattr(module, name), f"`{name}`")  # refuses now what the first call would
    return patch


def _is_block(module: Any) -> bool:
    if set(module._modules) != {"experts", "router", "shared_expert"} or is_experts(
        experts := unwrapped(module.experts)
    ):
        return False
    return all(getattr(getattr(experts, name, None), "ndim", 0) == 3 for name in ("gate_up_proj", "down_proj"))


def _linears(module: Any) -> dict[str, Any]:
    return {name: unwrapped(child) for name, child in module.named_children() if is_linear(unwrapped(child))}


def _mlp_sizes(linears: Mapping[str, Any], may_lack_gate: bool) -> Iterator[tuple[int, int]]:
    """The input's width and the activation's, for each layer whose shape lets it be the last."""
    for down in reversed(list(linears.values())):  # without a gate, either fits, and the last is the likelier
        shapes = [(each.in_features, each.out_features) for each in linears.values() if each is not down]
        if shapes:
            width, ffn = shapes[0][0], down.in_features
            if shapes in ([(width, ffn)] * 2, [(width, 2 * ffn)]) or (may_lack_gate and shapes == [(width, ffn)]):
                yield width, ffn


def _has_mlp_shapes(module: Any, may_lack_gate: bool) -> bool:
    """Whether it takes one tensor, and its only matrices are linear layers with an MLP's shapes."""
    if not any(_mlp_sizes(linears := _linears(module), may_lack_gate)):
        return False
    # A query, a key and a value have those shapes too, and a container would call an `act_fn` as a further step.
    if "Attention" in type(module).__name__ or isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        return False
    rest = [child for name, child in module.named_children() if name not in (*linears, "act_fn")]
    tensors = [*module.parameters(recurse=False), *(each for child in rest for each in child.parameters())]
    _, *parameters = signature(type(module).forward).parameters.values()
    required = [each for each in parameters if each.default is Parameter.empty and each.kind < Parameter.VAR_POSITIONAL]
    return len(required) == 1 and all(each.ndim < 2 for each in tensors)


def _plain(linear: Any) -> nn.Linear:
    return nn.Linear(linear.in_features, linear.out_features, getattr(linear, "bias", None) is not None, "meta")


def _with_children(module: Any, children: Mapping[str, nn.Module]) -> Any:
    outline = copy.copy(module)
    outline._modules = module._modules | children
    return outline


def _mlp_patch(names: list[str], small: Any, x: Tensor) -> Patch | None:
    """Watches the module's own forward, to see which linear layer is which."""
    calls: list[tuple[str, Tensor]] = []

    def watched(name: str, rows: Tensor) -> Any:
        calls.append((name, rows))
        return getattr(small, name)(rows)

    try:
        own_forward(small, {name: partial(watched, name) for name in names}, x)
    except RuntimeError:
        if not calls or getattr(small, calls[0][0]).in_features == x.shape[-1]:
            raise
        return None  # it starts with the layer that would have to be last
    order = [name for name, _ in calls]
    if sorted(order) != sorted(names) or calls[0][1] is not calls[-2][1] or calls[0][1] is calls[-1][1]:
        return None
    small._grouptile_linears = order
    products = [getattr(small, name)(rows)[0, 2:4] / 4 for name, rows in calls[:-1]]
    has_gate = sum(each.shape[1] for each in products) != calls[-1][1].shape[-1]

    def is_linear_in(half: int) -> bool:
        def scaled(factor: float) -> Tensor:
            halves = list(torch.cat(products, 1).chunk(2, 1))
            halves[half] = factor * halves[half]
            return hidden(small, (x[0, :0],), {}, *torch.cat(halves, 1).chunk(len(products), 1))

        return torch.allclose(scaled(1) + scaled(-0.5), 2 * scaled(0.25), rtol=0, atol=1e-5)

    is_gate_first = not has_gate or is_linear_in(1)
    if not is_gate_first and len(products) == 2 and is_linear_in(0):
        order[:2], is_gate_first = order[1::-1], True
    return partial(_patch_mlp, tuple(order), has_gate, is_gate_first)


def _patch_mlp(linears: tuple[str, ...], has_gate: bool, is_gate_first: bool, mlp: Any) -> None:
    vars(mlp).update(_grouptile_linears=linears, _grouptile_is_gate_first=is_gate_first)
    _patch_layer(mlp, mlp_forward, has_gate)


def _patch_block(block: Any) -> None:
    experts = unwrapped(block.experts)
    vars(experts).update(has_bias=False, _apply_gate=partial(_llama4.swiglu, experts))
    _patch_layer(experts, _llama4.rows_forward, has_gate=True)
    _replace_forward(block, _llama4.block_forward)


def _patch_layer(layer: Any, forward: Callable[..., Any], has_gate: bool) -> None:
    vars(layer).update(_grouptile_is_patched=True, has_gate=has_gate, is_concatenated=True)
    _replace_forward(layer, forward)


def _replace_forward(module: Any, forward: Callable[..., Any]) -> None:
    vars(module)[own_forward_key(module)] = partial(forward, module)
    vars(module)["_replicate_for_data_parallel"] = partial(_replica, module)


def _replica(module: Any) -> Any:
    """`DataParallel`'s copy is shallow, so our methods would stay bound to the original and its weights."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if isinstance(value, partial) and len(value.args) == 1 and value.args[0] is module:
            vars(replica)[name] = partial(value.func, replica, **value.keywords)
    return replica
