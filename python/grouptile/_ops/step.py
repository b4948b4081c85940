"""The six GEMMs of an expert MLP's training step, one at a time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from .._core.tensors import require_tensor
from .._quantized import Quantized
from .._runtime.launch import launch
from .._runtime.layer import Arguments, Request, Wanted, checked_options, layer_for
from .._trace.calls import Act
from .._weights import Weight
from .arguments import operand, optional
from .epilogues import checked_epilogues
from .weights import weight


def _operands(x_name: str, x: Tensor | Quantized, w_name: str, w: Weight) -> Arguments:
    operands = {x_name: operand(x_name, x)} | weight(w_name, w, x)
    if "w1.gate" in operands:
        raise TypeError("`w1` is a Pair, which takes two GEMMs; a Step runs one at a time")
    return operands


class Step:
    """The kernels behind `expert_mlp`, for those who write their own backward pass. Nothing here records autograd.

    `offs` must be on the operands' device. The other arguments are those of `expert_mlp`. Any operand may be
    `Quantized`; if the first one is, results are bf16.
    """

    def __init__(
        self,
        offs: Tensor,
        act: Act,
        *,
        prob: Tensor | None = None,
        bias1: Tensor | None = None,
        bias2: Tensor | None = None,
        seed: int | Tensor | None = None,
        pairs: str = "halves",
        deterministic: bool | None = None,
        schedule: str | None = None,
        precision: str | None = None,
    ) -> None:
        self._offs, self._options = (
            require_tensor("offs", offs),
            checked_options(pairs, deterministic, schedule, precision),
        )
        epilogues = checked_epilogues(act, None, seed, offs, pairs, precision)
        self._epilogue = epilogues.act.epilogue
        self._inputs = optional(prob=prob, bias1=bias1, bias2=bias2) | epilogues.arguments()
        layer_for("fc1", self._epilogue, self._options)  # refuses wrong options

    def _run(self, kernel: str, operands: Arguments, wanted: Sequence[Wanted] = (), saves: bool = False) -> Arguments:
        inputs = self._inputs if kernel in ("fc1", "fc2", "dact") else optional(seed=self._inputs.get("seed"))
        arguments = operands | {"offs": self._offs} | inputs
        request = Request("training" if saves else "inference", wanted)
        return launch(layer_for(kernel, self._epilogue, self._options), request, arguments)

    def fc1(self, x: Tensor | Quantized, w1: Weight, keep_product: bool = True) -> list[Any]:
        """`prob * act(x @ w1.T + bias1)`, then any further outputs of `act`, then the product if it is kept.

        The first is `Quantized` if `act` gives it a format, and in every precision but nvfp4.
        """
        return [*self._run("fc1", _operands("x", x, "w1", w1), saves=keep_product).values()]

    def fc2(self, h: Tensor | Quantized, w2: Weight, dtype: torch.dtype | None = None) -> Tensor:
        """`h @ w2.T + prob * bias2`, in `dtype` if that is given."""
        operands = _operands("h", h, "w2", w2)
        y: Tensor = self._run("fc2", operands, [] if dtype is None else [("y", dtype, False)])["y"]
        return y

    def dact(
        self,
        dy: Tensor | Quantized,
        w2: Weight,
        product: Tensor,
        wanted: Collection[str],
        further: Sequence[Tensor | None] = (),
    ) -> dict[str, Tensor]:
        """`dy @ w2`, fused with the derivative of `fc1`'s epilogue. It returns what is `wanted`, by name:

        `"dc"`, the product's gradient; `"h"`, the first output of `fc1`, computed again; `"dbias1"`, `"dprob"` and
        `"dbias2"`; and `"act.NAME"`, the gradient of an input of `act`. `further` holds the gradients of the further
        outputs of `act`. With `bias2`, its own gradient and its share of `dprob` take one more pass over `dy`.
        """
        operands = _operands("dy", dy, "w2", w2) | {"product": require_tensor("product", product)}
        for name, gradient in zip(self._epilogue.outputs[1:], further):
            operands |= {} if gradient is None else {f"grad.{name}": require_tensor("further", gradient)}
        # For each label, the program's name for it and a tensor of its type.
        known = {"dc": ("product", product), "h": ("h", product if isinstance(dy, Quantized) else dy)}
        for name, value in self._inputs.items():
            if isinstance(value, Tensor) and name != "seed":
                known[name if "." in name else f"d{name}"] = name, value
        for label in wanted:
            if label not in known:
                raise ValueError(f"`wanted` has `{label}`; expected some of {', '.join(known)}")
        chosen = {label: pair for label, pair in known.items() if label in wanted}
        found = self._run("dact", operands, [(name, like.dtype, False) for name, like in chosen.values()])
        return {
            label: found[name].view(like.shape) if "." in name else found[name]
            for label, (name, like) in chosen.items()
        }

    def dx(self, dc: Tensor | Quantized, w1: Weight) -> Tensor:
        """`dc @ w1`."""
        dx: Tensor = self._run("dx", _operands("dc", dc, "w1", w1))["x"]
        return dx

    def dw1(self, dc: Tensor | Quantized, x: Tensor | Quantized, transposed: bool = False) -> Tensor:
        """`dc.T @ x` for each group. It is `transposed` for weights whose `n` is contiguous."""
        return self._wgrad("dw1", {"dc": operand("dc", dc), "x": operand("x", x)}, transposed)

    def dw2(self, dy: Tensor | Quantized, h: Tensor | Quantized, transposed: bool = False) -> Tensor:
        """`dy.T @ h` for each group."""
        return self._wgrad("dw2", {"dy": operand("dy", dy), "h": operand("h", h)}, transposed)

    def _wgrad(self, kernel: str, operands: Arguments, transposed: bool) -> Tensor:
        dtype = next((each.dtype for each in operands.values() if isinstance(each, Tensor)), torch.bfloat16)
        dw: Tensor = self._run(kernel, operands, [("w", dtype, bool(transposed))])["w"]
        return dw
