"""The quantisers that load a checkpoint for grouptile, in the place of transformers' own.

Those dequantise the model wherever their own kernels cannot run, and rearrange MXFP4 weights where they can. These keep
the checkpoint's tensors on any device.
"""

from __future__ import annotations

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.integrations.finegrained_fp8 import FP8Experts, FP8Linear
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer
from transformers.quantizers.quantizer_mxfp4 import Mxfp4HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from . import _config
from ._dense import fp8_linear_forward
from ._layers import is_experts
from ._weights import DEQUANTIZE_ADVICE, fp8_format, weight_names


class Fp8Quantizer(FineGrainedFP8HfQuantizer):
    is_trainable = True
    is_compileable = False  # `generate` would compile a graph that breaks at every layer

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        fp8_format(self.quantization_config.weight_block_size, self.quantization_config.activation_scheme)

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        own = {name: layer for name, layer in model.named_modules() if is_experts(layer)}
        super()._process_model_before_weight_loading(model, **kwargs)
        for name, layer in own.items():
            for flag in ("is_transposed", "is_concatenated", "has_post_expert_norm"):
                if getattr(model.get_submodule(name), flag, False) != (value := getattr(layer, flag, False)):
                    raise ValueError(
                        f"`{type(layer).__name__}` has `{flag}={value}`, which transformers' `FP8Experts` does not "
                        f"keep; {DEQUANTIZE_ADVICE}"
                    )
        _config.restore(model)  # on the experts that have just replaced the model's own
        for module in model.modules():
            if isinstance(module, FP8Linear):
                vars(module)["forward"] = partial(fp8_linear_forward, module)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        super()._process_model_after_weight_loading(model, **kwargs)  # type: ignore[no-untyped-call]
        for module in model.modules():  # or DDP would wait for gradients that never come
            if isinstance(module, FP8Experts | FP8Linear):
                for name, parameter in module.named_parameters(recurse=False):
                    if parameter.itemsize == 1 or name.endswith("_scale_inv"):
                        parameter.requires_grad_(False)


class Mxfp4Quantizer(Mxfp4HfQuantizer):
    """gpt-oss keeps its own experts class, with parameters that have the checkpoint's names and shapes."""

    is_trainable = True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not self.pre_quantized:
            raise ValueError(
                "grouptile loads MXFP4 checkpoints, but does not quantise a model to MXFP4 while it loads; "
                'leave out `quantization_config`, and call `grouptile.transformers.set_precision(model, "mxfp4")`'
            )

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        skipped = self.get_modules_to_not_convert(model, self.quantization_config.modules_to_not_convert)
        for name, layer in model.named_modules():
            if is_experts(layer) and should_convert_module(name, skipped):
                if type(layer).__name__ != "GptOssExperts":
                    raise ValueError(
                        f"grouptile loads MXFP4 for `GptOssExperts`, and `{name}` is `{type(layer).__name__}`"
                    )
                for weight in weight_names(layer):
                    _replace_with_blocks(layer, weight)
                vars(layer)["_is_hf_initialized"] = True  # or the model would initialise the weights that are gone

    def get_weight_conversions(self) -> list[Any]:
        return []


def _replace_with_blocks(layer: nn.Module, name: str) -> None:
    experts, k, n = getattr(layer, name).shape
    delattr(layer, name)
    for suffix, shape in (("blocks", (experts, n, k // 32, 16)), ("scales", (experts, n, k // 32))):
        empty = torch.empty(shape, dtype=torch.uint8, device="meta")
        layer.register_parameter(f"{name}_{suffix}", nn.Parameter(empty, requires_grad=False))


_OURS: dict[type, Any] = {FineGrainedFP8HfQuantizer: Fp8Quantizer, Mxfp4HfQuantizer: Mxfp4Quantizer}


def in_place_of(theirs: Any) -> Any:
    """The quantiser for a model that selects grouptile, given the one that transformers chose."""
    config, ours = theirs.quantization_config, _OURS.get(type(theirs))
    return theirs if ours is None or config.dequantize else ours(config, pre_quantized=theirs.pre_quantized)


def check_method(config: Any, requested: Any) -> None:
    """Refuses a checkpoint whose experts transformers would load wrongly, and warns if it would dequantise them."""
    found = (getattr(each, "quantization_config", None) for each in _config.configs_in(config))
    if not (stored := next(filter(None, found), None)):
        return
    stored = stored if isinstance(stored, dict) else stored.to_dict()
    method, groups = stored.get("quant_method"), (stored.get("config_groups") or {}).values()
    if method == "compressed-tensors":
        if any((group.get("weights") or {}).get("strategy") == "tensor_group" for group in groups):
            raise ValueError(
                "transformers loads compressed-tensors' NVFP4 experts without their global scales; wrap the "
                "checkpoint's tensors with `grouptile.Quantized.from_compressed_tensors`, and call `grouptile.moe`"
            )
        if not getattr(requested, "dequantize", False):
            message = (
                "transformers dequantises the experts of a compressed-tensors checkpoint before grouptile runs them"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)
    elif method not in (None, "bitsandbytes", *AUTO_QUANTIZER_MAPPING):
        raise ValueError(
            f"neither transformers nor grouptile loads checkpoints whose `quant_method` is `{method}`; for Model "
            "Optimizer's NVFP4, wrap the tensors with `grouptile.Quantized.from_modelopt`, and call `grouptile.moe`"
        )
