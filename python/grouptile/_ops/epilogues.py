"""A call's epilogues, with their inputs and their seed."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._core.tensors import require_memory, require_number, require_tensor, tensors_of
from .._epilogue import Bound
from .._quantized import Quantized
from .._runtime.layer import Arguments, Layer, Options, layer_for
from .._trace.calls import Act, resolve


class Epilogues(NamedTuple):
    act: Bound
    post: Bound | None
    seed: Tensor | None  # if either draws random numbers, or the precision does

    def layer(self, operation: str, options: Options) -> Layer:
        return layer_for(operation, self.act.epilogue, options, None if self.post is None else self.post.epilogue)

    def arguments(self, rows: Sequence[int] | None = None, owner: str = "") -> Arguments:
        """The inputs and the seed, by a program's names for them.

        If `rows` is given, the inputs that vary by `row` start with those dimensions, which are those of the argument
        `owner`. They become one.
        """
        arguments: Arguments = {} if self.seed is None else {"seed": self.seed}
        for scope, each in (("act", self.act), ("post", self.post)):
            if each is None:
                continue
            for name, value in each.inputs.items():
                if not isinstance(value, Tensor):
                    value = require_number(name, value)
                elif rows is not None and "row" in (axes := each.epilogue._input_axes[name]):
                    value = flattened(name, value, axes, rows, owner)
                arguments[f"{scope}.{name}"] = value
        return arguments

    def unflattened(self, outputs: Sequence[Any], rows: Sequence[int]) -> list[Any]:
        """The last outputs of `act`, with those dimensions again. A quantised one stays a matrix."""
        axes = self.act.epilogue._output_axes
        return [
            output.view((*rows, *output.shape[1:])) if "row" in own and isinstance(output, Tensor) else output
            for output, own in zip(outputs, axes[len(axes) - len(outputs) :])
        ]


def flattened(name: str, value: Tensor, axes: Sequence[str], rows: Sequence[int], owner: str) -> Tensor:
    require_memory(name, value)
    if value.shape[: len(rows)] != rows or value.ndim != len(rows) + len(axes) - 1:
        expected = ", ".join([*map(str, rows), *axes[1:]])
        raise ValueError(f"`{name}` has shape {list(value.shape)}; expected [{expected}], as `{owner}` has those rows")
    return value.reshape(math.prod(rows), *value.shape[len(rows) :])


def checked_epilogues(
    act: Act, post: Act | None, seed: object, first: Tensor | Quantized, pairs: str, precision: str | None
) -> Epilogues:
    """`first` is the call's first operand."""
    act, post = resolve(act, first, pairs), None if post is None else resolve(post, first, pairs, "post")
    is_random = act.epilogue._is_random or (post is not None and post.epilogue._is_random)
    return Epilogues(act, post, checked_seed(seed, first, precision, is_random))


def checked_seed(seed: object, first: Tensor | Quantized, precision: str | None, is_random: bool) -> Tensor | None:
    """PyTorch's generator advances only if a seed is needed and not given.

    nvfp4 needs one to round gradients. It draws even under `no_grad`, so that a checkpoint's two passes draw alike.
    """
    if seed is not None and (isinstance(seed, bool) or not isinstance(seed, (int, torch.SymInt, Tensor))):
        raise TypeError(f"`seed` is a {type(seed).__name__}; expected an int, or an int64 tensor of one element")
    if not is_random and precision != "nvfp4":
        return None
    device = tensors_of(first)[0].device
    if seed is None:
        return torch.randint(2**63 - 1, (), device=device)
    if isinstance(seed, Tensor):
        return require_tensor("seed", seed)
    if not -(2**63) <= seed < 2**64:
        raise ValueError(f"`seed` is {seed}; expected one that fits in 64 bits")
    signed: Any = seed - 2**64 if seed >= 2**63 else seed
    return torch.full((), signed, dtype=torch.int64, device=device)
