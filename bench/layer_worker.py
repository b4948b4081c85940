"""One process of layers.py, for one peer: `FOLDER PEER compile JOB`, or `FOLDER PEER race CASE ...`.

A racing process warms up, writes PEER.ready, and waits for a line on its input before it times anything. Each case's
records are in PEER.CASE.json as soon as they exist, and PEER.current names the case that is running.
"""

import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

import torch

import layer_races
from layer_peers import CASES, PEERS, TRAINING, Peer
from layer_races import Result
from layer_records import Record, save
from problem import Problem


def race(name: str, peer: Peer, cases: Sequence[str]) -> None:
    current, card = peer.folder / f"{name}.current", torch.cuda.get_device_name()

    def attempt(case: str) -> list[Result]:
        current.write_text(case)
        try:
            peer.retune()
            problem = Problem(CASES[case])
            found = (
                layer_races.training(name, peer, problem) if case in TRAINING else layer_races.decoding(peer, problem)
            )
        except Exception as error:
            traceback.print_exc(-4)
            found, reason = [], f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            save([Record(case, name, card, reason)], peer.folder / f"{name}.{case}.json")
        torch.cuda.synchronize()  # ends the process if the failure has left CUDA unusable
        current.unlink()
        return found

    def keep(case: str, results: Sequence[Result]) -> None:
        for result in results:
            result.record.card = card
        save([result.record for result in results], peer.folder / f"{name}.{case}.json")

    for case in cases:
        attempt(case)
    torch.cuda.empty_cache()
    (peer.folder / f"{name}.ready").touch()
    if not sys.stdin.readline():
        return

    peer.compiled, raced = True, {}
    for case in cases:
        if results := attempt(case):
            raced[case] = results
            keep(case, results)
        torch.cuda.empty_cache()
    for case, results in raced.items():
        try:
            peer.retune()
            for result in results:
                result.profile()
            keep(case, results)
        except Exception:
            traceback.print_exc(-4)


def main() -> None:
    folder, name, task, *arguments = sys.argv[1:]
    peer = PEERS[name](Path(folder))
    if task == "compile":
        peer.compile(*arguments)
    else:
        race(name, peer, arguments)


if __name__ == "__main__":
    main()
