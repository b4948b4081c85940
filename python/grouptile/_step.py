"""The six GEMMs of an expert MLP's training step, one at a time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _gradients as gradients
from . import _native
from ._epilogue import FC2, Bound, Epilogue, Value, bound
from ._gathered import Rows
from ._launch import Settings, launch
from ._quantized import Quantized, dequantize, dtype_of
from ._tensors import calling, require_memory
from ._weights import AnyOperand, transposed
from ._wgrad import plain, weight_gradient


class Step:
    """The kernels behind `expert_mlp`, for those who write their own backward pass. Nothing here records autograd.

    `offs` must be on the operands' device. The other arguments are those of `expert_mlp`. Any operand may be
    `Quantized`; if the first one is, results are bf16.
    """

    def __init__(
        self,
        offs: Tensor,
        act: Epilogue | Bound,
        *,
        prob: Tensor | None = None,
        bias1: Tensor | None = None,
        bias2: Tensor | None = None,
        pairs: str = "halves",
        deterministic: bool | None = None,
        schedule: str | None = None,
        precision: str | None = None,
    ) -> None:
        act = bound(act)
        if prob is not None and "prob" in act.inputs:
            raise ValueError("`prob` is passed and also bound in `act`, which would apply it twice; keep one")
        require_memory(offs=offs, prob=prob, bias1=bias1, bias2=bias2)
        require_memory(**act.inputs)
        self._offs, self._bias2, self._prob = offs, bias2, prob
        self._settings = Settings.of(act.epilogue, pairs, deterministic, schedule, precision)
        self._expert = act.epilogue._expert
        # The epilogue's own names come first, so ours may have a number after them.
        self._ours = dict(zip(self._expert.inputs[-2:], ("bias1", "prob")))
        self._inputs = act.inputs | {name: given for name, given in zip(self._ours, (bias1, prob)) if given is not None}

    def fc1(self, x: Rows | Quantized, w1: AnyOperand, keep_product: bool = True) -> list[Any]:
        """`prob * act(x @ w1.T + bias1)`, then any further outputs of `act`, then the product if it is kept.

        The first is `Quantized` if `act` gives it a format, and in every precision but nvfp4.
        """
        require_memory(x=x, w1=w1)
        epilogue = self._expert._keeping_product if keep_product else self._expert
        dtypes = dict.fromkeys(epilogue.outputs) | {epilogue.outputs[0]: self._h_format() or dtype_of(x)}
        with calling(w="w1", **self._ours):
            return launch(
                "linear", epilogue, {"x": x, "w": w1}, self._offs, self._inputs, self._settings, "fc1", dtypes
            )

    def _h_format(self) -> str | None:
        """nvfp4's tensor scale is not known until all of `h` is, so `fc2` quantises that."""
        declared, precision = self._expert._formats[0], self._settings.precision
        return declared if declared or precision in (None, "nvfp4") else _native.precision_formats(str(precision))[0]

    def fc2(self, h: Tensor | Quantized, w2: AnyOperand, dtype: torch.dtype | None = None) -> Tensor:
        """`h @ w2.T + prob * bias2`, in `dtype` if that is given."""
        require_memory(h=h, w2=w2)
        inputs, wanted = self._fc2_inputs(), {FC2.outputs[0]: dtype}
        with calling(w="w2", x="act(x @ w1.T)"):
            y: Tensor = launch("linear", FC2, {"x": h, "w": w2}, self._offs, inputs, self._settings, "fc2", wanted)[0]
        return y

    def _fc2_inputs(self) -> dict[str, Value]:
        given = {} if self._bias2 is None else {"bias2": self._bias2, "prob": self._prob}
        return {name: value for name, value in given.items() if value is not None}

    def dact(
        self,
        dy: Tensor | Quantized,
        w2: AnyOperand,
        product: Tensor,
        wanted: Collection[str],
        further: Sequence[Tensor | None] = (),
    ) -> dict[str, Tensor]:
        """`dy @ w2`, fused with the derivative of `fc1`'s epilogue. It returns what is `wanted`, by name:

        `"dc"`, the product's gradient; `"h"`, the first output of `fc1`, computed again; `"dbias1"`, `"dprob"` and
        `"dbias2"`; and `"act.NAME"`, the gradient of an input of `act`. `further` holds the gradients of the further
        outputs of `act`. With `bias2`, its own gradient and its share of `dprob` take one more pass over `dy`.
        """
        require_memory(dy=dy, w2=w2, product=product)
        for gradient in further:
            require_memory(further=gradient)
        backward, acc = self._expert._fused_backward, self._expert.inputs[0]
        labels = ["dc", *(f"act.{name}" for name in self._expert.inputs[1:-2]), "dbias1", "dprob", "h"]
        owners = [
            product,
            *(self._inputs.get(name) for name in self._expert.inputs[1:]),
            product if isinstance(dy, Quantized) else dy,
        ]
        tensors = {label: owner for label, owner in zip(labels, owners) if isinstance(owner, Tensor)}
        tensors |= {} if self._bias2 is None else {"dbias2": self._bias2}
        for label in wanted:
            if label not in tensors:
                raise ValueError(f"`wanted` has `{label}`; expected some of {', '.join(tensors)}")
        dtypes = {label: tensors[label].dtype for label in wanted}
        shares = {"bias2": dtypes["dbias2"]} if "dbias2" in wanted else {}
        if "dprob" in wanted and self._bias2 is not None:
            shares["prob"] = dtypes["dprob"] = torch.promote_types(dtype_of(dy), torch.float32)

        found = {}
        if chosen := {label: name for label, name in zip(labels, backward.epilogue.outputs) if label in wanted}:
            inputs = backward.arguments(self._inputs | {acc: product}, (None, *further))
            outputs = {name: dtypes[label] for label, name in chosen.items()}
            operands = {"dy": dy, "w2": transposed(w2, self._settings.precision)}
            found = dict(
                zip(
                    chosen,
                    launch("linear", backward.epilogue, operands, self._offs, inputs, self._settings, "dact", outputs),
                )
            )
        if shares:
            dy = dequantize(dy.detach()) if isinstance(dy, Quantized) else dy
            second = gradients.through_epilogue(FC2, self._fc2_inputs(), [dy], shares, self._offs, self._settings)
            found |= {"dbias2": second["bias2"]} if "bias2" in second else {}
            if "prob" in second and self._settings.rehearsal is None:
                found["dprob"] = found["dprob"].add_(second["prob"]).to(tensors["dprob"].dtype)
        return {
            label: gradient.view(tensors[label].shape) if "." in label else gradient
            for label, gradient in found.items()
        }

    def dx(self, dc: Tensor | Quantized, w1: AnyOperand) -> Tensor:
        """`dc @ w1`."""
        require_memory(dc=dc, w1=w1)
        return gradients.input_gradient(dc, w1, self._offs, self._settings)

    def dw1(self, dc: Tensor | Quantized, x: Tensor | Quantized, transposed: bool = False) -> Tensor:
        """`dc.T @ x` for each group. It is `transposed` for weights whose `n` is contiguous."""
        require_memory(dc=dc, x=x)
        return weight_gradient(*plain(dc, x), self._offs, transposed, self._settings, "dw1")

    def dw2(self, dy: Tensor | Quantized, h: Tensor | Quantized, transposed: bool = False) -> Tensor:
        """`dy.T @ h` for each group."""
        require_memory(dy=dy, h=h)
        return weight_gradient(*plain(dy, h), self._offs, transposed, self._settings, "dw2")
