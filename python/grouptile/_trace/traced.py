"""The epilogue that tracing gives."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from torch import Tensor
from torch.nn import Module

from .._epilogue import Bound, Epilogue, Value


class Member(NamedTuple):
    """A module's parameter or buffer, or one element of it."""

    path: str
    element: int | None = None

    def tensor_in(self, module: Any) -> Tensor:
        for name in self.path.split("."):
            module = getattr(module, name)
        return cast(Tensor, module)

    def of(self, module: Any) -> Tensor:
        tensor = self.tensor_in(module)
        return tensor if self.element is None else tensor[self.element]


def paths_of(module: Module | None) -> dict[int, str]:
    """The path of each parameter and buffer of a module, by the tensor's `id`."""
    members = [] if module is None else [*module.named_parameters(), *module.named_buffers()]
    return {id(tensor): path for path, tensor in members}


class Traced(Epilogue):
    """An epilogue with what its text cannot say: the layout that it assumes, and the module that has its inputs."""

    def __init__(
        self, text: str, pairs: str | None, module: Module | None = None, members: Mapping[str, Member] | None = None
    ) -> None:
        super().__init__(text)
        self._text, self._pairs, self._module, self._members = text, pairs, module, dict(members or {})

    def __call__(self, /, **inputs: Value | None) -> Bound:
        """Binds inputs by name. Those that came from a module and are not given are the module's own tensors."""
        own = {name: member.of(self._module) for name, member in self._members.items() if name not in inputs}
        return super().__call__(**own, **inputs)

    def __str__(self) -> str:
        return self._text

    def __reduce__(self) -> Any:
        return Traced, (str(self), self._pairs, self._module, self._members)
