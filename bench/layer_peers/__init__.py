"""Other libraries' whole MoE layers. Each imports its library only when it is made (see pack-layers)."""

from .liger import Liger
from .peer import CASES, DECODING, TRAINING, Peer
from .sonic import Sonic
from .vllm import Vllm

PEERS: dict[str, type[Peer]] = {"sonic": Sonic, "vllm": Vllm, "liger": Liger}

__all__ = ["CASES", "DECODING", "PEERS", "TRAINING", "Peer"]
