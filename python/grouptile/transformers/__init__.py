"""`experts_implementation="grouptile"` for Hugging Face transformers.

`_hooks` is loaded while transformers is only partly imported. So no file here imports transformers but `_quantizers`,
which is not loaded before a checkpoint is.
"""

from ._activation import Activation
from ._forward import experts_forward
from ._outputs import further_outputs
from ._setters import patch, set_activation, set_precision

__all__ = ["Activation", "experts_forward", "further_outputs", "patch", "set_activation", "set_precision"]

Activation.__module__ = experts_forward.__module__ = __name__  # pickles name them by their public path
