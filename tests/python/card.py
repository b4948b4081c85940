"""The GPU that the tests run on."""

import os

import torch

HOPPER, BLACKWELL = ["sm_90"], ["sm_100", "sm_103"]


def arch():
    return "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else None


def backend():
    return os.environ.get("GROUPTILE_BACKEND") or ("hopper" if arch() in HOPPER else "portable")
