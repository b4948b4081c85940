"""The private parts of PyTorch that the package uses. They exist in every version that it allows."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from traceback import StackSummary, walk_stack
from types import CodeType, FunctionType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.utils import _python_dispatch

_Function = TypeVar("_Function", bound=Callable[..., Any])

dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
is_any_autocast_enabled: Callable[[], bool] = torch._C._is_any_autocast_enabled
is_deterministic: Callable[[], bool] = torch._C._get_deterministic_algorithms
has_storage: Callable[[Tensor], bool] = torch._C._has_storage
is_alias: Callable[[Tensor, Tensor], bool] = torch._C._is_alias_of  # type: ignore[attr-defined]
without_dispatch_modes: Callable[[], Any] = _python_dispatch._disable_current_modes
is_func_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
# The number of the backward pass that this thread is running, or -1.
backward_pass: Callable[[], int] = torch._C._current_graph_task_id
# A device's current `cudaStream_t`. A build without CUDA has none.
current_stream: Callable[[int], int] | None = getattr(torch._C, "_cuda_getCurrentRawStream", None)


def is_transformed() -> bool:
    """Whether forward-mode differentiation or a transform of `torch.func` is under way."""
    return forward_ad._current_level >= 0 or is_func_active()


def is_zero_tensor(tensor: Tensor) -> bool:
    """Whether it is one of autograd's zeros, which have no memory."""
    return tensor._is_zerotensor()


def is_below_subclass() -> bool:
    """Whether a tensor subclass has handed an operator on to the real kernels."""
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def has_saved_tensor_hooks() -> bool:
    """Whether `saved_tensors_hooks` are in force, as under non-reentrant checkpointing or `save_on_cpu`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def will_run(node: Any) -> bool:
    """Whether the current backward pass reaches this node of the autograd graph."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # PyTorch's answer for a leaf whose gradient `autograd.grad` returns
        return True


def example_size(size: Any) -> int:
    """The value that a symbolic size had when tracing began, read without a guard. Unknown symbols count as 1."""
    if isinstance(size, int):
        return size
    node = size.node
    return int(node.expr.subs(dict.fromkeys(node.expr.free_symbols, 1)) if node.hint is None else node.hint)


def constant_to_dynamo(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without the second that importing Dynamo takes."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def dynamo_stack() -> StackSummary:
    """The frames that Dynamo is tracing, if it is."""
    return TracingContext.extract_stack()


def dynamo_inlined() -> list[CodeType]:
    """The code of each call that Dynamo has traced so far in this graph."""
    return TracingContext.get_traced_code() or []


def dynamo_overridable() -> set[Callable[..., Any]]:
    """The functions for which Dynamo honours `__torch_function__`."""
    from torch._dynamo.variables.torch import get_overridable_functions

    return get_overridable_functions()


def required_positional(function: FunctionType) -> tuple[str, ...]:
    """The positional parameters without a default. In 2.8, Dynamo hides those of a function that it has itself made."""
    if torch.compiler.is_dynamo_compiling():
        from torch._dynamo.comptime import comptime

        comptime(_read_parameters)
        if (names := _take_parameters()) is not None:
            return names
    return function.__code__.co_varnames[: function.__code__.co_argcount - len(function.__defaults__ or ())]


_parameters: list[tuple[str, ...]] = []  # `comptime` can read a variable but return nothing; Dynamo holds a lock


def dynamo_local(context: Any, name: str) -> Any:
    """Dynamo's own record of a local variable, inside `comptime`."""
    return context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()


def _read_parameters(context: Any) -> None:
    made = dynamo_local(context, "function")
    if type(made).__name__ == "NestedUserFunctionVariable":
        code, defaults = made.get_code(), () if made.defaults is None else made.defaults.items
        _parameters.append(code.co_varnames[: code.co_argcount - len(defaults)])


@constant_to_dynamo
def _take_parameters() -> tuple[str, ...] | None:
    return _parameters.pop() if _parameters else None


def decomposition(name: str, overload: str) -> Callable[..., Any]:
    """An ATen operator in terms of simpler ones."""
    from torch._decomp import decomposition_table

    return decomposition_table[getattr(getattr(torch.ops.aten, name), overload)]


def unknown_floats() -> Callable[[], torch.SymFloat]:
    """Makes symbolic numbers. To branch on one is an error."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return ShapeEnv().create_unbacked_symfloat  # type: ignore[no-any-return]


def has_registered_hooks(module: torch.nn.Module) -> bool:
    forward = module._forward_hooks or module._forward_pre_hooks
    return bool(forward or module._backward_hooks or module._backward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether it has hooks of its own, or a `forward` that a library has put round its class's."""
    return has_registered_hooks(module) or "forward" in vars(module)


def only_calls_forward(value: Any) -> bool:
    """Whether it is a module whose call runs its class's `forward` and nothing else."""
    if not isinstance(value, torch.nn.Module) or type(value).__call__ is not torch.nn.Module.__call__:
        return False
    shared = torch.nn.modules.module
    return not (has_hooks(value) or shared._global_forward_hooks or shared._global_forward_pre_hooks)


def is_being_called(module: torch.nn.Module) -> bool:
    """Whether this thread is inside the module's `forward`."""
    forward = inspect.unwrap(type(module).forward).__code__
    frames = (frame for frame, _ in walk_stack(inspect.currentframe()) if frame.f_code is forward)
    return any(value is module for frame in frames for value in frame.f_locals.values())
