"""Everything that grouptile changes in transformers. Each public function runs once a module of it is imported.

The table of experts implementations is a public extension point. There is none for adding to a model as it is built,
loaded or saved, or for refusing a model, so those methods are wrapped. A model that does not use grouptile passes
through them unchanged.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

import wrapt

from . import _config
from ._activation import Activation
from ._forward import experts_forward
from ._layers import device_of, experts_of, is_experts

Method = Callable[..., Any]


def register(moe: Any) -> None:
    moe.ALL_EXPERTS_FUNCTIONS.register("grouptile", experts_forward)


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
        method(*args, **kwargs)
        if choice == "grouptile":  # transformers skips a model whose class is defined apart from its experts
            for layer in layers:
                layer.config._experts_implementation_internal = choice

    @wrapt.patch_function_wrapper(base, "post_init")
    def build(method: Method, model: Any, args: Any, kwargs: Any) -> Any:
        _refuse_if_unused(model, base)
        _config.restore(model)
        return method(*args, **kwargs)

    @wrapt.patch_function_wrapper(base, "initialize_weights")  # which also ends the loading of a checkpoint
    def initialize(method: Method, model: Any, args: Any, kwargs: Any) -> Any:
        _refuse_if_unused(model, base)  # a quantiser may have replaced the experts
        for layer in filter(is_experts, model.modules()):
            for activation in layer.modules():
                if isinstance(activation, Activation):
                    activation._initialize(device_of(layer))
        return method(*args, **kwargs)

    @wrapt.patch_function_wrapper(base, "save_pretrained")
    def save(method: Method, model: Any, args: Any, kwargs: Any) -> Any:
        with _config.recorded(model):
            return method(*args, **kwargs)


def _refuse_if_unused(model: Any, base: type) -> None:
    """Refuses a model that selects grouptile and has no experts for it, unless it is a part, such as a vision tower."""
    chosen = [getattr(config, "_experts_implementation", None) for config in _config.configs_in(model.config)]
    if "grouptile" not in chosen:
        return
    # A part has no link to the model that is building it, but for that model's constructor on the stack.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "__init__"]
    builders = [frame.f_locals.get("self") for frame in frames]
    if not any(isinstance(builder, base) and builder is not model for builder in builders):
        experts_of(model)


def extend_fusions(fusion_mapping: Any) -> None:
    """Accepts the name by which a config says that it needs grouptile."""
    if not hasattr(fusion_mapping, "_iter_enabled_fusions"):  # other models must still load
        return

    @wrapt.patch_function_wrapper(fusion_mapping, "_iter_enabled_fusions")
    def skip_grouptile(function: Method, _: None, args: Any, kwargs: Any) -> Any:
        return function({name: options for name, options in args[0].items() if name != "grouptile"})
