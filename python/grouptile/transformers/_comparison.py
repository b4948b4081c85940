"""Compares grouptile with a module's own forward, which may do more than its flags or its children say."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations
from torch.utils._pytree import tree_leaves

from .._trace.frames import TraceError
from ._activation import has_epilogue
from ._layers import is_experts, sizes_of
from ._weights import is_quantized, like_plain, weight_names

_SCALES = (0.05, 1.0, 30.0)  # of the tokens: where an epsilon counts, where activations curve, and where they clamp
_TOKENS, _TOP, _HIDDEN, _FFN = 2, 2, 16, 12
_TOLERANCE = 1e-4  # of a token's largest output, in float32

Patch = Callable[[Any], None]  # changes a module, or a small copy of it
_Result = TypeVar("_Result")


def on_new_thread(function: Callable[..., _Result], *args: Any) -> _Result:
    """Out of reach of the caller's autograd, autocast, default device and dispatch modes."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(torch.no_grad()(function), *args).result()


def compare_with_own_forward(layer: Any, ours: Callable[..., Tensor]) -> None:
    """Raises `ValueError` unless `ours(layer, tokens, ids, weights)` is what the layer's class computes.

    Both run on a small float32 copy on the CPU, with random weights, so the real ones can be anywhere.
    """
    name, advice = type(layer).__name__, "choose another `experts_implementation`"
    try:
        error = on_new_thread(_relative_error, layer, ours)
    except TraceError as cause:
        raise ValueError(
            f"grouptile cannot run `{name}`; {advice}, or pass an activation to "
            f"`grouptile.transformers.set_activation`. It {cause}"
        ) from cause
    except Exception as cause:
        raise ValueError(f"grouptile cannot compare `{name}` with its own forward ({cause}); {advice}") from cause
    if not error <= _TOLERANCE:
        raise ValueError(
            f"`{name}` computes something that grouptile does not: on a small test, its own forward differs "
            f"by {error:.2g} of the largest output; {advice}"
        )


def compare_patched(module: Any, hidden: int, ffn: int, find: Callable[[Any, Tensor], Patch | None]) -> Patch | None:
    """The patch that `find` gives for a small copy and its input. It is an error if that changes the copy's outputs.

    In training only their shapes are compared, as grouptile's random numbers are not PyTorch's.
    """

    @torch.random.fork_rng(devices=[])
    def compare() -> Patch | None:
        generator, sizes = torch.Generator().manual_seed(0), _smaller(hidden, ffn)
        evaluated, trained = (_small_copy(module, sizes, generator, is_training) for is_training in (False, True))
        if (patch := find(evaluated, x := _tokens(sizes[hidden], generator)[None])) is None:
            return None
        for small in evaluated, trained:
            expected = _tensors(small(x))
            patch(small)
            for ours, theirs in zip(_tensors(small(x)), expected, strict=True):
                if ours.shape != theirs.shape:
                    raise ValueError("its own forward returns a value from between its linear layers")
                if small is evaluated and not (error := _difference(ours, theirs)) <= _TOLERANCE:
                    raise ValueError(f"its own forward differs by {error:.2g} of the largest output")
        return patch

    try:
        return on_new_thread(compare)
    except Exception as cause:
        raise ValueError(f"on a small copy, with stand-ins for its linear layers: {cause}") from cause


def _tensors(outputs: Any) -> list[Tensor]:
    return [each.float() for each in tree_leaves(outputs) if isinstance(each, Tensor)]


def _smaller(hidden: int, ffn: int) -> dict[int, int]:
    """An attribute is taken for a size by its value, so sizes that are equal stay equal."""
    return {hidden: _HIDDEN, ffn: _FFN, 2 * ffn: 2 * _FFN}


def _tokens(hidden: int, generator: torch.Generator) -> Tensor:
    scales = torch.tensor(_SCALES, dtype=torch.float32).repeat_interleave(_TOKENS)[:, None]
    return scales * torch.randn(len(scales), hidden, dtype=torch.float32, generator=generator)


def _difference(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)).max())


def _relative_error(layer: Any, ours: Callable[..., Tensor]) -> float:
    generator = torch.Generator().manual_seed(0)
    _, hidden, ffn = sizes_of(layer)
    small = _small_copy(layer, _smaller(hidden, ffn), generator)
    if has_epilogue(layer):
        small.act_fn, small._apply_gate = nn.SiLU(), partial(_swiglu, small.is_concatenated)

    groups, hidden, _ = sizes_of(small)
    tokens = _tokens(hidden, generator)
    weights, ids = torch.rand(len(tokens), groups, dtype=torch.float32, generator=generator).topk(min(_TOP, groups))
    weights *= torch.rand(weights.shape, dtype=torch.float32, generator=generator) + 0.5

    found = ours(small, tokens, ids, weights)
    # The method that the interface wraps. A subclass's code around it runs under every implementation.
    forwards = [vars(cls)["forward"] for cls in type(small).__mro__ if "forward" in vars(cls)]
    own_forward = next((each for each in forwards if hasattr(each, "__wrapped__")), forwards[0])
    with torch.random.fork_rng(devices=[]):
        expected = own_forward(small, tokens, ids, weights)
    return _difference(found, expected)


def _small_copy(
    module: nn.Module, smaller: Mapping[int, int], generator: torch.Generator, is_training: bool = True
) -> Any:
    """The module without its hooks, with each size made `smaller`, and with random, unquantised tensors."""

    def shrunk(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return _small_copy(value, smaller, generator, is_training)
        if isinstance(value, Tensor):
            shape = [smaller.get(size, size) for size in value.shape]
            if not value.is_floating_point():
                return torch.zeros(shape, dtype=value.dtype)
            return torch.randn(shape, dtype=torch.float32, generator=generator) / 3
        if type(value) is tuple:  # such as a norm's `normalized_shape`
            return tuple(map(shrunk, value))
        return smaller.get(value, value) if type(value) is int else value

    small: Any = object.__new__(type_before_parametrizations(module))
    nn.Module.__init__(small)
    small.training = is_training
    members: dict[str, Any] = vars(module) | module._parameters | module._buffers | module._modules
    # A parametrisation keeps the shape of its tensor, and computing it could launch a kernel.
    members |= {name: each.original for name, each in members.pop("parametrizations", {}).items()}
    if is_experts(module):
        members |= {name: like_plain(module, name) for name in weight_names(module) if is_quantized(module, name)}
    for name in sorted(members.keys() - vars(small).keys() - {"forward", "_old_forward", "_hf_hook"}):
        vars(small)[name] = None if name == "act_fn" and has_epilogue(module) else shrunk(members[name])
    small._modules.update({name: vars(small)[name] for name in module._modules if name in members})  # for containers
    if hasattr(getattr(module, "config", None), "_experts_implementation"):
        small.config = copy.copy(module.config)
        vars(small.config).update({name: shrunk(value) for name, value in vars(module.config).items()})
        small.config._experts_implementation_internal = "eager"
    return small


def _swiglu(is_concatenated: bool, product: Tensor) -> Tensor:
    gate, up = product.chunk(2, dim=-1) if is_concatenated else (product[..., ::2], product[..., 1::2])
    return nn.functional.silu(gate) * up
