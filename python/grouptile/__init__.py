"""Fused, deterministic grouped GEMMs for mixture-of-experts layers, generated from a few lines of text."""

from . import _import_hooks, _native, nn
from ._epilogue import Bound, Epilogue
from ._expert import expert_mlp
from ._functional import apply, grouped_linear, grouped_wgrad, offsets
from ._moe import moe
from ._quantized import Quantized, dequantize, quantize
from ._record import Launched, record, synchronize
from ._step import Step
from ._tune import Trial, Tuned, tune
from ._weight_cache import cache_weights, clear_weight_cache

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
    "tune",
]
