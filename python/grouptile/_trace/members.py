"""Records a module with its parameters and buffers as inputs, so that what it computes from them is in the text."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .graph import Input
from .recording import Proxy, Recording, Token
from .traced import Member, paths_of

_METADATA = (Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point)


class ModuleRecording(Recording):
    def __init__(self, arity: int, module: Module | None) -> None:
        super().__init__(arity, torch.get_default_device(), torch.float32, with_lines=True)
        self.paths = paths_of(module)
        self.members: dict[Member, int] = {}  # the step of each

    def token(self, value: Any) -> Token:
        return self.member(value)._index if id(value) in self.paths else super().token(value)

    def member(self, tensor: Tensor, element: int | None = None) -> Proxy:
        member = Member(self.paths[id(tensor)], element)
        if member not in self.members:
            is_single = element is not None or tensor.numel() == 1
            if not is_single and tensor.ndim != 1:
                raise ValueError(f"`{member.path}` has shape {list(tensor.shape)}; expected one element, or [cols]")
            name = member.path if element is None else f"{member.path}_{element}"
            declared = Input(name, () if is_single else ("col",), None, tensor.dtype)
            self.members[member] = self.add(declared, (), ())._index
        return Proxy(self, self.members[member])


class Members(TorchFunctionMode):
    """Records the calls that involve a member but no proxy, and those that make a constant."""

    def __init__(self, recording: ModuleRecording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Any, _: Any, arguments: Any = (), keywords: Any = None) -> Any:
        recording, keywords = self._recording, keywords or {}
        first = arguments[0] if arguments else None
        if function is torch.tensor and type(first) in (int, float):
            return recording.call(torch.scalar_tensor, (first,), {"device": recording.device})
        if function in _METADATA or not any(id(leaf) in recording.paths for leaf in tree_leaves((arguments, keywords))):
            return function(*arguments, **keywords)
        if isinstance(first, Tensor) and id(first) in recording.paths:
            if function.__name__ == "__get__":
                found = function(first)
                return getattr(recording.member(first), function.__self__.__name__) if torch.is_tensor(found) else found
            if first.ndim == 1 and function is Tensor.__getitem__ and type(arguments[1]) is int:
                return recording.member(first, range(len(first))[arguments[1]])
            if first.ndim == 1 and function is Tensor.unbind:  # which iteration calls
                return tuple(recording.member(first, element) for element in range(len(first)))
        return recording.call(function, arguments, keywords)
