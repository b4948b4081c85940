"""A layer's backward pass, composed of operations that are differentiable themselves.

They are a plain GEMM, a weight gradient, and `apply` of an epilogue's backward.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .._core.tensors import tensors_of
from .._epilogue import LINEAR, Epilogue
from .._runtime.layer import INFERENCE, Arguments, Layer, Options, Request, Wanted, layer_for

# A training pass saves these in place of the arguments that they come from. Autograd is given them as further
# outputs, which is how a second derivative reaches those arguments.
INTERMEDIATES = ("product", "product2", "route.prob")

# Gives the results of a pass, and records it in the autograd graph.
Run: TypeAlias = Callable[[Layer, Request, Arguments], Sequence[Tensor]]


def gradients(layer: Layer, arguments: Arguments, wanted: Iterable[Wanted], run: Run) -> dict[str, Tensor]:
    """The wanted gradients by name. One that nothing reaches is left out.

    `arguments` are those of the backward program, and `NAME.grad` for each intermediate that has a gradient. An
    argument of the forward pass that was not saved is `None`.
    """
    backward = _Backward(layer, arguments, wanted, run)
    getattr(backward, layer.operation)()
    return backward.found


@lru_cache(maxsize=1024)
def _experts(layer: Layer) -> list[Epilogue]:
    return [Epilogue._of(native) for native in layer.native.experts()]


@lru_cache(maxsize=1024)
def _derived(
    epilogue: Epilogue, by_product: bool, outputs: tuple[tuple[int, bool], ...]
) -> tuple[Epilogue, list[str | None]]:
    native, seeds = epilogue._native.differentiable_backward(by_product, outputs)
    return Epilogue._of(native), seeds


class _Backward:
    """Has a method for each operation, which adds to the gradients that are `found`."""

    def __init__(self, layer: Layer, arguments: Arguments, wanted: Iterable[Wanted], run: Run) -> None:
        self.layer, self.arguments, self.run = layer, arguments, run
        self.wanted = {each[0]: each for each in wanted}
        self.found = {name: arguments[f"{name}.grad"] for name in INTERMEDIATES if f"{name}.grad" in arguments}
        self.seeds: list[Any] = [arguments.get(f"grad.{name}") for name in layer.epilogue.outputs]
        # A schedule is for the layer's own kernels, and may not fit these.
        self.options = Options(layer.options.pairs, layer.options.deterministic)

    def grouped_wgrad(self) -> None:
        dw = self.arguments["dw.grad"]
        if "dy" in self.wanted:
            self._add("dy", self._multiply(self.arguments["x"], dw))
        if "x" in self.wanted:
            self._add("x", self._multiply(self.arguments["dy"], dw.mT))

    def apply(self) -> None:
        self._through_epilogue(self.layer.epilogue, self._sources("c", "act", self.layer.epilogue), self.seeds)

    def grouped_linear(self) -> None:
        act, x, w = self.layer.epilogue, self.arguments["x"], self.arguments["w"]
        self._want("product", ("x", "w"))
        if act._key == LINEAR._key:
            self._add("product", self.seeds[0])
        else:
            if "product" not in self.arguments and x is not None and w is not None:
                self.arguments["product"] = self._multiply(x, w)
            self._through_epilogue(act, self._sources("product", "act", act), self.seeds)
        self._through_gemm(self.found.get("product"), "x", "w")

    def expert_mlp(self) -> None:
        (first, second), act, post = _experts(self.layer), self.layer.epilogue, self.layer.post
        of_first = self._expert_sources("product", "act", act, first, "bias1", is_weighted=post is None)
        of_second = self._expert_sources("product2", "post", post or LINEAR, second, "bias2", is_weighted=True)
        dtype = self.arguments["product"].dtype
        self._want("product", ("x", "w1"))
        self._want("h", of_first, dtype)
        self._want("product2", ("h", "w2"), dtype)

        if post is None and "bias2" not in self.arguments:
            self._add("product2", self.seeds[0])
        else:
            self._through_epilogue(second, of_second, self.seeds[:1])
        dy = self.found.get("product2")
        dh = self._multiply(dy, _transposed(self.arguments["w2"])) if dy is not None and "h" in self.wanted else None
        needs_h = dy is not None and "w2" in self.wanted
        h = self._through_epilogue(first, of_first, [dh, *self.seeds[1:]], rebuilds=needs_h)
        if dy is not None and h is not None:
            self._weight_gradient("w2", dy, h)
        self._through_gemm(self.found.get("product"), "x", "w1")

    def moe(self) -> None:
        """`expert_mlp` between two permutations. Their gradients add nothing up, so the bits hold."""
        arguments, rows = self.arguments, self.arguments["route.rows"]

        def by_row(by_choice: Tensor) -> Tensor:
            return by_choice.index_select(0, arguments["route.choices"].flatten())

        def by_choice(by_row: Tensor) -> Tensor:
            return by_row.index_select(0, rows.flatten())

        def copied(by_token: Tensor | None) -> Tensor | None:
            return None if by_token is None else by_row(by_token[:, None].expand(*rows.shape, -1).flatten(0, 1))

        scopes = {"act": self.layer.epilogue, "post": self.layer.post or LINEAR}
        inputs = [f"{scope}.{n}" for scope, e in scopes.items() for n, axes in e._input_axes.items() if "row" in axes]
        arguments |= {name: by_row(arguments[name]) for name in inputs if name in arguments}
        arguments |= {"offs": arguments["route.offs"], "prob": arguments["route.prob"]}
        arguments["x"] = copied(arguments["tokens"]) if "w1" in self.wanted else None
        self.seeds[0] = copied(self.seeds[0])
        for at, axes in enumerate(self.layer.epilogue._output_axes):
            if at and "row" in axes and self.seeds[at] is not None:
                self.seeds[at] = by_row(self.seeds[at])
        self._want("x", ("tokens",))
        self._want("prob", ("topk_weights",))
        self._add("prob", self.found.get("route.prob"))

        self.expert_mlp()

        self.found |= {name: by_choice(self.found[name]) for name in inputs if name in self.found}
        if "x" in self.found:
            self.found["tokens"] = by_choice(self.found["x"]).unflatten(0, rows.shape).sum(1)
        if "prob" in self.found:
            self.found["topk_weights"] = by_choice(self.found["prob"]).view(rows.shape)

    def _add(self, name: str, share: Tensor | None) -> None:
        if share is not None:
            self.found[name] = self.found[name] + share if name in self.found else share

    def _want(self, name: str, sources: Iterable[str], dtype: torch.dtype | None = None) -> None:
        """Wants the gradient of a value if that of one of its `sources` is wanted, by default in the same type."""
        for source in sources:
            if source in self.wanted:
                self.wanted[name] = name, dtype or self.wanted[source][1], False

    def _sources(self, product: str, scope: str, epilogue: Epilogue) -> list[str]:
        """The argument that gives each input of an epilogue."""
        return [product, *(f"{scope}.{name}" for name in epilogue.inputs[1:])]

    def _expert_sources(
        self, product: str, scope: str, own: Epilogue, expert: Epilogue, bias: str, is_weighted: bool
    ) -> list[str]:
        """An `expert` has the inputs of its `own` epilogue, a bias, and the routing weight if that is not one."""
        sources = self._sources(product, scope, expert)
        sources[len(own.inputs)] = bias
        if is_weighted and "prob" in self.arguments:
            sources[own.inputs.index("prob") if sources[-1] == bias else -1] = "prob"
        return sources

    def _through_epilogue(
        self, epilogue: Epilogue, sources: Sequence[str], seeds: Sequence[Tensor | None], rebuilds: bool = False
    ) -> Tensor | None:
        """Finds the gradients of `sources`. If it `rebuilds`, it returns the epilogue's first output."""
        given = [seed for seed in seeds if seed is not None]
        chosen = [(at, source) for at, source in enumerate(sources) if given and source in self.wanted]
        if not chosen and not rebuilds:
            return None
        # Without the product, the pass runs over the gradient of the first output that is as large.
        product = self.arguments.get(sources[0])
        lead: Any = seeds[epilogue._native.leading_output or 0] if product is None else product
        outputs = [(at, lead.dtype not in (self.wanted[source][1], torch.float64)) for at, source in chosen]
        backward, names = _derived(epilogue, product is not None, (*outputs, *[(len(sources), False)] * rebuilds))

        inputs = {name: seed for name, seed in zip(names, seeds) if seed is not None}
        for at, (name, source) in enumerate(zip(epilogue.inputs, sources)):
            if name in backward.inputs and (at == 0 or source in self.arguments):
                if (value := self.arguments.get(source)) is None:
                    raise RuntimeError(
                        f"`{epilogue.name}` has no second derivative here: that needs `{name}`, which the backward "
                        "pass does not save, as only the proxy of a `surrogate` reads it"
                    )
                inputs[name] = value
        shared = ("offs", "seed", "route.choices") if backward._is_random else ("offs",)
        arguments = {"c": lead} | {name: self.arguments[name] for name in shared if name in self.arguments}
        arguments |= {f"act.{name}": inputs[name] for name in backward.inputs[1:] if name in inputs}
        results = self.run(layer_for("apply", backward, self.options), INFERENCE, arguments)
        for (_, source), share in zip(chosen, results):
            self._add(source, share)
        return results[-1] if rebuilds else None

    def _through_gemm(self, dc: Tensor | None, x: str, w: str) -> None:
        if dc is not None and x in self.wanted:
            weights = self.arguments[w]
            self._add(x, self._multiply(dc.to(tensors_of(weights)[0].dtype), _transposed(weights)))
        if dc is not None and w in self.wanted:
            self._weight_gradient(w, dc.to(self.arguments[x].dtype), self.arguments[x])

    def _multiply(self, x: Tensor, w: Tensor | list[Tensor]) -> Tensor:
        arguments = {"x": x, "w": w, "offs": self.arguments["offs"]}
        return self.run(layer_for("grouped_linear", LINEAR, self.options), INFERENCE, arguments)[0]

    def _weight_gradient(self, w: str, dy: Tensor, x: Tensor) -> None:
        request = Request("inference", [("dw", *self.wanted[w][1:])])
        arguments = {"dy": dy, "x": x, "offs": self.arguments["offs"]}
        self._add(w, self.run(layer_for("grouped_wgrad", LINEAR, self.options), request, arguments)[0])


def _transposed(w: Tensor | list[Tensor]) -> Tensor | list[Tensor]:
    return [matrix.mT for matrix in w] if isinstance(w, list) else w.mT
