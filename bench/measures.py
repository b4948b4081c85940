"""The command line of a script that is a list of independent measures."""

import argparse
import os
import traceback
from collections.abc import Callable

import torch

from workloads import require_gpu


def run(description: str | None, *measures: Callable[[], None]) -> None:
    """Runs the measures that `--only` names, or all. One that fails is reported, and the rest still run."""
    named = {measure.__name__: measure for measure in measures}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=named, default=list(named))
    chosen = parser.parse_args().only
    require_gpu(parser)
    os.environ["GROUPTILE_TUNED"] = "0"  # or a remembered schedule would stand in for the default
    print(torch.cuda.get_device_name(), "torch", torch.__version__, flush=True)
    failed = []
    for name in chosen:
        try:
            named[name]()
        except Exception:
            traceback.print_exc(-4)
            failed.append(name)
    if failed:
        parser.exit(1, f"failed: {', '.join(failed)}\n")
