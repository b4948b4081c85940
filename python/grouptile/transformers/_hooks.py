"""Everything that grouptile changes in transformers. Each public function runs once a module of it is imported.

The tables of experts implementations are public extension points. There is none for adding to a model as it is built,
loaded or saved, for replacing a quantiser, or for refusing a model, so those methods are wrapped. A model that does not
use grouptile passes through them unchanged.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import wrapt

from . import _config
from ._activation import Activation
from ._forward import experts_forward
from ._layers import device_of, experts_of, is_experts, is_layer

Method = Callable[..., Any]

# transformers chooses a quantiser where the model's config is out of sight, and at once lets it change the settings.
_replace_quantizer: ContextVar[Method] = ContextVar("grouptile_replace_quantizer", default=lambda theirs: theirs)


def register(moe: Any) -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register("grouptile", experts_forward)


def register_fp8(finegrained_fp8: Any) -> None:
    if hasattr(finegrained_fp8, "ALL_FP8_EXPERTS_FUNCTIONS"):  # a transformers from before it must still import
        finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS.register("grouptile", experts_forward)


def extend_models(modeling_utils: Any) -> None:
    base = modeling_utils.PreTrainedModel
    if not hasattr(base, "set_experts_implementation"):  # a transformers from before the experts interface
        return

    @wrapt.patch_function_wrapper(base, "get_correct_experts_implementation")
    def default_to_the_record(method: Method, model: Any, args: Any, kwargs: Any) -> Any:
        if args == (None,) and _config.record_of(model.config):
            args = ("grouptile",)
        return method(*args, **kwargs)

    @wrapt.patch_function_wrapper(base, "set_experts_implementation")
    def select(method: Method, model: Any, args: Any, kwargs: Any) -> None:
        choice = args[0] if args else kwargs.get("experts_implementation")
        layers = experts_of(model) if "grouptile" in (choice.values() if isinstance(choice, dict) else [choice]) else []
        _refuse_to_leave(model, choice)
        method(*args, **kwargs)
        if choice == "grouptile":  # transformers skips a model whose class is defined apart from its experts
            for layer in layers:
                layer.config._experts_implementation_internal = choice

    @wrapt.patch_function_wrapper(base, "post_init")
    def build(method: Method, model: Any, args: Any, kwargs: Any) -> Any:
        _refuse_if_unused(model, base)
        _config.restore(model, lambda: _is_part(model, base))
        return method(*args, **kwargs)

    @wrapt.patch_function_wrapper(base, "initialize_weights")  # which also ends the loading of a checkpoint
    def initialize(method: Method, model: Any, args: Any, kwargs: Any) -> Any:
        _refuse_if_unused(model, base)  # a quantiser may have replaced the experts
        for layer in filter(is_layer, model.modules()):
            for activation in layer.modules():
                if isinstance(activation, Activation):
                    activation._initialize(device_of(layer))
        return method(*args, **kwargs)

    @wrapt.patch_function_wrapper(base, "save_pretrained")
    def save(method: Method, model: Any, args: Any, kwargs: Any) -> Any:
        with _config.recorded(model):
            return method(*args, **kwargs)

    @wrapt.patch_function_wrapper(modeling_utils, "get_hf_quantizer")
    def load_for_grouptile(function: Method, _: None, args: Any, kwargs: Any) -> Any:
        if not _config.selects_grouptile(args[0]):
            return function(*args, **kwargs)
        from ._quantizers import check_method, in_place_of

        check_method(*args[:2])
        token = _replace_quantizer.set(in_place_of)
        try:
            return function(*args, **kwargs)
        finally:
            _replace_quantizer.reset(token)

    @wrapt.patch_function_wrapper("transformers.quantizers.auto", "AutoHfQuantizer.from_config")
    def choose_quantizer(method: Method, _: type, args: Any, kwargs: Any) -> Any:
        return _replace_quantizer.get()(method(*args, **kwargs))


def _refuse_to_leave(model: Any, choice: Any) -> None:
    """No other implementation reads MXFP4 as the checkpoint has it."""
    if isinstance(choice, dict):
        choice = choice.get("", model.config._experts_implementation)
    if choice != "grouptile" and any(
        hasattr(layer, "down_proj_blocks") for layer in filter(is_experts, model.modules())
    ):
        raise ValueError(
            f"`{type(model).__name__}` has MXFP4 experts that only grouptile can run; "
            f"load it again with `experts_implementation={choice!r}`"
        )


def _refuse_if_unused(model: Any, base: type) -> None:
    """Refuses a model that selects grouptile and has no experts for it, unless it is a part, such as a vision tower."""
    chosen = [getattr(config, "_experts_implementation", None) for config in _config.configs_in(model.config)]
    if "grouptile" in chosen and not _config.records_patches(model.config) and not _is_part(model, base):
        experts_of(model)


def _is_part(model: Any, base: type) -> bool:
    """A part has no link to the model that is building it, but for that model's constructor on the stack."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__"]
    builders = [frame.f_locals.get("self") for frame in frames]
    return any(isinstance(builder, base) and builder is not model for builder in builders)


def extend_fusions(fusion_mapping: Any) -> None:
    """Accepts the name by which a config says that it needs grouptile."""
    if not hasattr(fusion_mapping, "_iter_enabled_fusions"):  # other models must still load
        return

    @wrapt.patch_function_wrapper(fusion_mapping, "_iter_enabled_fusions")
    def skip_grouptile(function: Method, _: None, args: Any, kwargs: Any) -> Any:
        return function({name: options for name, options in args[0].items() if name != "grouptile"})
