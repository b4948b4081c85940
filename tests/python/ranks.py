"""For the scripts that the tests run under torchrun."""

import os

import torch.distributed as dist


def leave():
    """Ends a rank whose checks have passed.

    A device mesh keeps gloo's threads alive after `destroy_process_group`, and PyTorch aborts if one of them frees a
    tensor while Python shuts down. So this skips the shutdown.
    """
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)
