from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, final

import torch

VERSION: str

# The pass, the wanted gradients, and the weights that have a `main_grad`.
_Request: TypeAlias = tuple[str, Sequence[tuple[str, torch.dtype, bool]], Sequence[str]]
# A result's name, any format, its rows for each row of the first argument, and each part's type, shape and strides.
_Inferred: TypeAlias = tuple[str, str | None, int | None, list[tuple[torch.dtype, list[int], list[int]]]]

@final
class Epilogue:
    @staticmethod
    def parse(text: str, name: str | None) -> Epilogue: ...
    @staticmethod
    def load(path: str | PathLike[str], name: str | None) -> Epilogue: ...
    @staticmethod
    def built_in(name: str) -> Epilogue: ...
    @staticmethod
    def linear() -> Epilogue: ...
    @property
    def name(self) -> str: ...
    @property
    def signature(self) -> str: ...
    @property
    def text(self) -> str: ...
    @property
    def inputs(self) -> list[tuple[str, str]]: ...
    @property
    def outputs(self) -> list[tuple[str, str, bool]]: ...
    @property
    def formats(self) -> list[str | None]: ...
    @property
    def leading_output(self) -> int | None: ...
    @property
    def is_random(self) -> bool: ...
    def quote(self, line: int) -> str | None: ...
    def grad(self) -> Epilogue: ...
    def differentiable_backward(
        self, by_product: bool, wanted: Sequence[tuple[int, bool]]
    ) -> tuple[Epilogue, list[str | None]]: ...
    def backward_reads(self, input: str) -> bool: ...

@final
class Torch:
    """What the package lends to Rust."""

    def __new__(
        cls,
        *,
        dtypes: Sequence[torch.dtype],  # in the order of Rust's `DType`
        quantized: type,
        transposed: type,
        readable: Callable[[str, object, torch.device, bool], torch.Tensor],  # raises, or copies a lazy tensor
        stacked: Callable[[list[torch.Tensor]], torch.Tensor],
        current_stream: Callable[[int], int] | None,
    ) -> Torch: ...

@final
class Enqueued:
    @property
    def kernels(self) -> list[tuple[str, str, str, str | None]]: ...
    @property
    def workspace(self) -> int: ...
    @property
    def device(self) -> int: ...
    def problem(self) -> str | None: ...
    def tune(
        self, name: str, remember: bool, progress: bool
    ) -> tuple[str, str, float, list[tuple[str, float, float]], str]: ...

@final
class Layer:
    def __new__(
        cls,
        torch: Torch,
        operation: str,
        act: Epilogue,
        post: Epilogue | None,
        pairs: str,
        deterministic: bool | None,
        schedule: str,
        precision: str | None,
    ) -> Layer: ...
    @property
    def weight_format(self) -> str | None: ...
    def experts(self) -> list[Epilogue]: ...
    def infer(self, request: _Request, arguments: Sequence[tuple[str, Any]]) -> list[_Inferred]: ...
    def kernel_keys(
        self, request: _Request, arguments: dict[str, Any], device: torch.device, arch: str
    ) -> list[str]: ...
    def run(
        self,
        request: _Request,
        arguments: dict[str, Any],
        device: torch.device,
        ordinal: int | None,
        strict: bool,
        searches: bool,
        allocate: Callable[..., torch.Tensor],
        observer: Callable[[Enqueued], None] | None,
    ) -> dict[str, Any]: ...

def format_types(format: str) -> tuple[str, str]: ...
def check_quantized(format: str, parts: Sequence[tuple[str, Sequence[int]]]) -> None: ...
def check_offsets(torch: Torch, arguments: Mapping[str, torch.Tensor], device: torch.device, rows: int) -> None: ...
def synchronize(device: int) -> None: ...
def main(arguments: Sequence[str]) -> int: ...
