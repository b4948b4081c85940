"""The forward of a patched MLP, as one `expert_mlp`.

The class's own forward still runs, with stand-ins for its linear layers. The first ones return no rows, and the last
returns the fused result. So whatever comes before or after them, such as a norm or dropout, is the class's own code.
A second run, in which the first ones return the tracer's placeholders, gives the activation.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

import grouptile as gt

from ._activation import has_epilogue
from ._adapters import has_hooks, is_dropping
from ._linears import linear_weight, unwrapped
from ._outputs import keep
from ._weights import precision_for


class _StandIn:
    """A module with some attributes replaced, or with `call` in the place of its forward."""

    def __init__(self, module: Any, replaced: Mapping[str, Any], call: Any = None) -> None:
        for name, value in ("_module", module), ("_replaced", replaced), ("_call", call):
            object.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in self._replaced:
            return self._replaced[name]
        value = getattr(self._module, name)
        is_method = isinstance(value, MethodType) and value.__self__ is self._module
        return partial(value.__func__, self) if is_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        raise _refusal(self._module, f"sets `{name}` in its forward")

    def __call__(self, *args: Any) -> Any:
        return self._call(*args)


def _refusal(mlp: Any, reason: str) -> ValueError:
    return ValueError(f"grouptile cannot run `{type(mlp).__name__}`, which {reason}; name it in `patch`'s `exclude`")


def own_forward(mlp: Any, calls: Mapping[str, Callable[..., Any]], /, *args: Any, **kwargs: Any) -> Any:
    """The class's forward, with `calls` in the place of the children that it names."""
    children = {name: _StandIn(getattr(mlp, name), {}, call) for name, call in calls.items()}
    return type(mlp).forward(_StandIn(mlp, children), *args, **kwargs)


def mlp_forward(mlp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not args and (key := type(mlp).forward.__code__.co_varnames[1]) in kwargs:
        args = (kwargs.pop(key),)
    *firsts, down = mlp._grouptile_linears
    others = _other_children(mlp)
    inputs = []  # of the first linear layers, until the last is called

    def first(name: str, rows: Tensor) -> Tensor:
        inputs.append(rows)
        return rows.new_empty(0, unwrapped(getattr(mlp, name)).out_features)

    def last(_: Tensor) -> Tensor:
        if len(inputs) != len(firsts) or inputs[0] is not inputs[-1]:
            raise ValueError(f"`{type(mlp).__name__}` no longer calls its linear layers as it did when it was patched")
        x = inputs[0]
        inputs.clear()
        if has_epilogue(mlp):
            return _fused(mlp, x, mlp.act_fn(x.device))
        gate = partial(hidden, mlp, (args[0].new_empty(0, args[0].shape[-1]), *args[1:]), kwargs)
        return _fused(mlp, x, partial(_of_pair if len(firsts) == 2 else _of_product, gate))

    def old_activation(x: Tensor, *_: Tensor) -> Tensor:
        if not inputs:
            raise _refusal(mlp, "also uses the `act_fn` that `set_activation` replaced outside its linear layers")
        return x

    def dropout(name: str, x: Tensor) -> Any:
        if inputs:
            raise _refusal(mlp, f"would lose the dropout `{name}` to `set_activation`, unless its `p` is 0")
        return others[name](x)

    calls: dict[str, Callable[..., Tensor]] = {name: partial(first, name) for name in firsts}
    calls[down] = last
    if has_epilogue(mlp):
        calls.update({name: partial(dropout, name) for name in others if any(map(is_dropping, others[name].modules()))})
        calls["act_fn"] = old_activation
    return own_forward(mlp, calls, *args, **kwargs)


def _other_children(mlp: Any) -> dict[str, Any]:
    """All but the linear layers and an epilogue. They also run without data, which a hook would take for the truth."""
    ours = (*mlp._grouptile_linears, "act_fn") if has_epilogue(mlp) else mlp._grouptile_linears
    others = {name: child for name, child in mlp.named_children() if name not in ours}
    for name, child in others.items():
        if any(has_hooks(each) for each in child.modules()):
            raise _refusal(mlp, f"has hooks on `{name}`")
    return others


def hidden(mlp: Any, args: Any, kwargs: Any, *products: Tensor) -> Tensor:
    """What the last linear layer is given if the first ones return `products`. `args` has an input without rows."""
    *firsts, down = mlp._grouptile_linears
    found: list[Tensor] = []

    def last(h: Tensor) -> Any:
        found.append(h)
        return args[0].new_empty(0, unwrapped(getattr(mlp, down)).out_features)

    calls: dict[str, Any] = {name: partial(_same, product) for name, product in zip(firsts, products)}
    own_forward(mlp, calls | {down: last}, *args, **kwargs)
    return found[0]


def _same(x: Tensor, *_: Tensor) -> Tensor:
    return x


def _of_pair(function: Callable[..., Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return function(gate, up)


def _of_product(function: Callable[..., Tensor], product: Tensor) -> Tensor:
    return function(product)


def _fused(mlp: Any, x: Tensor, act: Any) -> Tensor:
    owner = type(mlp).__name__
    *firsts, (w2, bias2) = [
        linear_weight(getattr(mlp, name), f"`{name}` of `{owner}`") for name in mlp._grouptile_linears
    ]
    w1, bias1 = firsts[0]
    if any(precision_for(w) != precision_for(w2) for w, _ in firsts):
        raise ValueError(f"only some linear layers of `{owner}` are in block FP8; name it in `patch`'s `exclude`")
    if len(firsts) == 2:
        up, up_bias = firsts[1]
        w1, bias1 = gt.Pair(w1, up), _joined(bias1, up_bias)
    precision = mlp.__dict__.get("_grouptile_precision") or precision_for(w2)
    y = gt.expert_mlp(x, w1, w2, None, act, bias1=bias1, bias2=bias2, precision=precision)
    return y if isinstance(y, Tensor) else keep(mlp, y)


def _joined(gate: Tensor | None, up: Tensor | None) -> Tensor | None:
    if gate is None:
        return None if up is None else torch.cat([torch.zeros_like(up), up])
    return torch.cat([gate, torch.zeros_like(gate) if up is None else up])
