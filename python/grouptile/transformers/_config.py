"""Records the activation and precision of a model's experts in its config, and restores them from there.

The record is `config.grouptile`, on the config that the experts belong to. It is JSON, with any of these keys:

    epilogue   the text
    inputs     [name, value] for each bound input
    learnable  [name, first value] for each learnable input, in the order of the parameters
    precision  its name

Where the layers differ, its one key is `layers`, with such a record for each in order.

The further key `patched` has the same for the modules that `patch` looks at. Those whose record is not empty are
patched when the model is built.

A value is a number, or {"dtype": name, "data": nested lists}.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._epilogue import named
from ..nn import Experts
from ._activation import Value, activation_for, has_epilogue, install
from ._layers import is_experts, is_patched, uses_grouptile
from ._patch import candidates, layer_of, patch_for

Record = dict[str, Any]

_WRITTEN = ("grouptile", "experts_implementation", "fusion_config")  # the attributes of a config that we write


def record_of(config: Any) -> Record:
    return vars(config).get("grouptile") or {}


def configs_in(config: Any) -> list[Any]:
    """`config` and all that are nested in it."""
    return [config, *(each for inner in _sub_configs(config).values() for each in configs_in(inner))]


def selects_grouptile(config: Any) -> bool:
    """Whether a model that is built from `config` will ask for grouptile, by name or for the sake of a record."""
    return any(
        each._experts_implementation == "grouptile" or (each._experts_implementation is None and record_of(each))
        for each in configs_in(config)
    )


def records_patches(config: Any) -> bool:
    return any("patched" in record_of(each) for each in configs_in(config))


def _sub_configs(config: Any) -> dict[str, Any]:
    found = {key: getattr(config, key, None) for key in config.sub_configs}
    return {key: inner for key, inner in found.items() if hasattr(inner, "sub_configs")}


def _layers_by_config(model: Any, is_wanted: Callable[[Any], bool] = is_experts) -> list[tuple[Any, list[Any]]]:
    """Each config that is saved with the model, and the wanted modules to which it is the nearest of those."""
    found: dict[int, tuple[Any, list[Any]]] = {id(config): (config, []) for config in configs_in(model.config)}

    def visit(module: Any, layers: list[Any]) -> None:
        _, layers = found.get(id(vars(module).get("config")), (None, layers))
        if is_wanted(module):
            layers.append(module)
        for child in module.children():
            visit(child, layers)

    visit(model, found[id(model.config)][1])
    return list(found.values())


def _candidates_by_config(model: Any) -> list[tuple[Any, list[Any]]]:
    return _layers_by_config(model, set(candidates(model).values()).__contains__)


def record(model: Any) -> None:
    """Makes the model's config say what its experts do now."""
    for config, layers in _layers_by_config(model):
        vars(config).pop("grouptile", None)
        if layers and (described := _describe_all(layers)):
            config.grouptile = described
    for config, modules in _candidates_by_config(model) if any(map(is_patched, model.modules())) else ():
        if modules and (described := _describe_all([layer_of(module) for module in modules])):
            config.grouptile = record_of(config) | {"patched": described}
    _require_grouptile(model.config)


@contextmanager
def recorded(model: Any) -> Iterator[None]:
    """`record` for the length of a save. The config then goes back, as another model may share it."""
    before = [(vars(config), dict(vars(config))) for config in configs_in(model.config)]
    record(model)
    try:
        yield
    finally:
        for attributes, old in before:
            for key in _WRITTEN:
                attributes.pop(key, None)
            attributes.update({key: old[key] for key in _WRITTEN if key in old})


def _describe_all(layers: list[Any]) -> Record:
    records = [_describe(layer) for layer in layers]
    # The first values of learnable inputs may differ, since a checkpoint has the current ones.
    kinds = {repr(each | {"learnable": list(dict(each.get("learnable", ())))}) for each in records}
    return records[0] if len(kinds) == 1 else {"layers": records}


def _describe(layer: Any) -> Record:
    described: Record = {}
    if has_epilogue(layer):
        epilogue, inputs = layer.act_fn.current()
        described = {"epilogue": str(epilogue), "inputs": _encode(inputs), "learnable": _encode(layer.act_fn._initial)}
    precision = getattr(layer, "_grouptile_precision", None)
    if precision is not None and uses_grouptile(layer):
        described["precision"] = precision
    return described


def _require_grouptile(config: Any) -> str | dict[str, Any]:
    """Makes a config that has an epilogue, or holds one that has, fail to load where grouptile is not imported.

    transformers refuses an experts implementation that it does not know. That alone would not do, as the caller can
    ask for another. So the config also lists grouptile as a fusion, which `from_pretrained` checks in any case.
    """
    inner = {key: needed for key, each in _sub_configs(config).items() if (needed := _require_grouptile(each))}
    parts = record_of(config), record_of(config).get("patched", {})
    records = [each for part in parts for each in part.get("layers", [part])]
    implementation = "grouptile" if any("epilogue" in each for each in records) else inner
    fusions = dict(vars(config).get("fusion_config") or {})
    if implementation:
        config.experts_implementation, config.fusion_config = implementation, fusions | {"grouptile": True}
    elif fusions.pop("grouptile", False):
        vars(config).pop("experts_implementation", None)
        config.fusion_config = fusions
        if not fusions:
            del config.fusion_config
    return implementation


def restore(model: Any, is_part: Callable[[], bool] = lambda: False) -> None:
    """Gives the experts of a model that is being built what its config records."""
    if not any(map(record_of, configs_in(model.config))):
        return
    try:
        for config, layers in _layers_by_config(model):
            if layers and (stored := {key: value for key, value in record_of(config).items() if key != "patched"}):
                _restore_layers(layers, stored, is_part)
        for config, modules in _candidates_by_config(model) if records_patches(model.config) else ():
            if stored := record_of(config).get("patched", {}):
                _restore_patched(modules, stored, is_part)
    except (AttributeError, TypeError, ValueError, KeyError, RuntimeError) as error:
        raise ValueError(f"cannot restore the `grouptile` entry of the model's config: {error}") from error
    _require_grouptile(model.config)  # reading a config consumes `experts_implementation`


def _paired(layers: list[Any], stored: Record, is_part: Callable[[], bool], kind: str) -> list[tuple[Any, Record]]:
    records = stored["layers"] if list(stored) == ["layers"] else [stored] * len(layers)
    if len(records) != len(layers):
        if is_part():  # the model around it has them all
            return []
        raise ValueError(f"it describes {len(records)} {kind}, and the model has {len(layers)}")
    return list(zip(layers, records))


def _restore_patched(modules: list[Any], stored: Record, is_part: Callable[[], bool]) -> None:
    for module, each in _paired(modules, stored, is_part, "MLPs"):
        if each and not is_patched(layer_of(module)):
            if (patch := patch_for(module)) is None:
                raise ValueError(f"`{type(module).__name__}` is no longer an MLP")
            patch(module)
            _restore_layer(layer_of(module), **each)


def _restore_layers(layers: list[Any], stored: Record, is_part: Callable[[], bool]) -> None:
    for layer, each in _paired(layers, stored, is_part, "layers of experts"):
        # A model inside this one has restored its own layers.
        if not has_epilogue(layer) and not hasattr(layer, "_grouptile_precision"):
            _restore_layer(layer, **each)


def _restore_layer(
    layer: Any, epilogue: str | None = None, inputs: Any = (), learnable: Any = (), precision: str | None = None
) -> None:
    check_precision(precision)
    if epilogue is not None:
        install(activation_for(layer, named(f"|{epilogue}")(**_decode(inputs)), _decode(learnable)), layer)
    layer._grouptile_precision = precision
    # A config with no model of its own has no default either.
    if is_experts(layer) and layer.config._experts_implementation is None:
        layer.config._experts_implementation = "grouptile"


def check_precision(precision: str | None) -> None:
    Experts(1, 1, 1, precision=precision, device="meta")  # refuses an unknown one


def _encode(values: Mapping[str, Value]) -> list[list[Any]]:
    def encoded(value: Value) -> Any:
        if isinstance(value, Tensor):
            return {"dtype": str(value.dtype).removeprefix("torch."), "data": value.tolist()}
        return float(value)

    return [[name, encoded(value)] for name, value in values.items()]


def _decode(pairs: Any) -> dict[str, Value]:
    def decoded(value: Any) -> Value:
        if not isinstance(value, dict):
            return float(value)
        if not isinstance(dtype := vars(torch).get(value["dtype"]), torch.dtype):
            raise ValueError(f"unknown dtype `{value['dtype']}`")
        return torch.tensor(value["data"], dtype=dtype, device="cpu")

    return {name: decoded(value) for name, value in pairs}
