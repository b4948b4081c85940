"""Fused, deterministic grouped GEMMs for mixture-of-experts layers, generated from a few lines of text."""

from . import _import_hooks, _native, nn
from ._epilogue import Bound, Epilogue
from ._ops.experts import expert_mlp, moe
from ._ops.linear import apply, grouped_linear, offsets
from ._ops.quantize import dequantize, quantize
from ._ops.step import Step
from ._ops.wgrad import grouped_wgrad
from ._quantized import Quantized
from ._runtime.record import Launched, record, synchronize
from ._runtime.tune import Trial, Tuned, tune
from ._runtime.weight_cache import cache_weights, clear_weight_cache
from ._trace.explicit import trace
from ._weights import LoRA, Pair

__version__ = _native.VERSION

swiglu = Epilogue.built_in("swiglu")
geglu = Epilogue.built_in("geglu")
reglu = Epilogue.built_in("reglu")
clamped_swiglu = Epilogue.built_in("clamped_swiglu")
srelu = Epilogue.built_in("srelu")
gelu = Epilogue.built_in("gelu")
gelu_tanh = Epilogue.built_in("gelu_tanh")
silu = Epilogue.built_in("silu")
relu = Epilogue.built_in("relu")

_import_hooks.install()

__all__ = [
    "Bound",
    "Epilogue",
    "Launched",
    "LoRA",
    "Pair",
    "Quantized",
    "Step",
    "Trial",
    "Tuned",
    "apply",
    "cache_weights",
    "clamped_swiglu",
    "clear_weight_cache",
    "dequantize",
    "expert_mlp",
    "geglu",
    "gelu",
    "gelu_tanh",
    "grouped_linear",
    "grouped_wgrad",
    "moe",
    "nn",
    "offsets",
    "quantize",
    "record",
    "reglu",
    "relu",
    "silu",
    "srelu",
    "swiglu",
    "synchronize",
    "trace",
    "tune",
]
