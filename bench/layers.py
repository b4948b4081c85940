"""Races `gt.moe` against other libraries' whole MoE layers, on the same tokens, routing and weights.

A training case is the forward and backward pass of a gated workload. A decoding case is the forward pass of
Qwen3-30B's layer in a CUDA graph. The peers' candidate configurations are first compiled side by side. Then one process
for each peer has the card to itself: it picks the fastest candidates, checks the results against grouptile's, and
races. grouptile runs its default schedules. pack-quack and pack-layers fetch the peers.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from layer_peers import CASES, PEERS
from layer_records import Record, load, report, save
from workloads import require_gpu

Process = subprocess.Popen[bytes]

START_S, CASE_S = 25, 10  # what a racing process may take, to start and for each case, before it counts as hung


class Workers:
    """The processes of layer_worker.py. Each peer has its own, so that one's failure costs the others nothing."""

    def __init__(self, folder: Path, limit: float) -> None:
        self.folder, self.limit, self.began = folder, limit, time.monotonic()
        self.processes: list[Process] = []

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def start(self, peer: str, task: str, *arguments: str) -> Process:
        command = [sys.executable, str(Path(__file__).with_name("layer_worker.py")), str(self.folder), peer, task]
        environment = os.environ | {"OMP_NUM_THREADS": "1", "GROUPTILE_TUNED": "0", "PYTHONUNBUFFERED": "1"}
        with (self.folder / f"{peer}-{task}.log").open("a") as log:
            process = subprocess.Popen(
                [*command, *arguments], stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )
        self.processes.append(process)
        return process

    def warm_up(self, cases: Mapping[str, Sequence[str]]) -> dict[str, Process]:
        """Compiles for at most half of the time limit, and returns each peer's racing process."""
        racers = {peer: self.start(peer, "race", *own) for peer, own in cases.items()}
        jobs = [self.start(peer, "compile", job) for peer, own in cases.items() for job in PEERS[peer].jobs(own)]

        def warming() -> list[Process]:
            unready = [racer for peer, racer in racers.items() if not (self.folder / f"{peer}.ready").exists()]
            return [process for process in [*unready, *jobs] if process.poll() is None]

        while warming() and self.elapsed() < self.limit / 2:
            time.sleep(0.25)
        late = [job for job in jobs if job.poll() is None]
        stop(late)
        for racer in warming():  # until its turn, so that it keeps off the card
            racer.send_signal(signal.SIGSTOP)
        print(f"warm after {self.elapsed():.0f} s; {len(late)} of {len(jobs)} compiling jobs cut short", flush=True)
        return racers

    def race(self, peer: str, racer: Process, cases: Sequence[str]) -> None:
        """Gives the card to one peer. If a case ends or hangs the process, a new one takes the remaining cases."""
        racer.send_signal(signal.SIGCONT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            racer.communicate(b"go\n", min(START_S + CASE_S * len(cases), self.limit - self.elapsed()))
        reason = "it ran out of time" if racer.poll() is None else f"its process ended with status {racer.returncode}"
        stop([racer])
        current = self.folder / f"{peer}.current"
        culprit = current.read_text() if current.exists() else None
        current.unlink(missing_ok=True)
        missing = [case for case in cases if not (self.folder / f"{peer}.{case}.json").exists()]
        again = [case for case in missing if culprit not in (None, case) and self.elapsed() + START_S < self.limit]
        for case in set(missing) - set(again):
            save([Record(case, peer, error=reason)], self.folder / f"{peer}.{case}.json")
        if again:
            self.race(peer, self.start(peer, "race", *again), again)

    def records(self) -> list[Record]:
        paths = [self.folder / f"{peer}.{case}.json" for case in CASES for peer in PEERS]
        return [record for path in paths if path.exists() for record in load(path)]


def stop(processes: Sequence[Process]) -> None:
    for process in processes:
        process.kill()
    for process in processes:
        process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--json", type=Path, metavar="FILE", help="writes a record for each case and peer")
    parser.add_argument("--limit", type=float, default=200, metavar="SECONDS", help="for the whole race")
    arguments = parser.parse_args()
    chosen = {peer: [case for case in PEERS[peer].cases if case in arguments.cases] for peer in arguments.peers}
    cases = {peer: own for peer, own in chosen.items() if own}
    if not cases:
        parser.error("; ".join(f"{peer} runs only {', '.join(PEERS[peer].cases)}" for peer in chosen))
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"there is no folder {arguments.json.parent}")
    require_gpu(parser)

    with tempfile.TemporaryDirectory() as folder:
        workers = Workers(Path(folder), arguments.limit)
        try:
            for peer, racer in workers.warm_up(cases).items():
                workers.race(peer, racer, cases[peer])
                print(f"{peer} done after {workers.elapsed():.0f} s", flush=True)
                if arguments.json:
                    save(workers.records(), arguments.json)
        finally:
            stop(workers.processes)
        for log in sorted(workers.folder.glob("*.log")):
            if text := log.read_text(errors="replace").strip():
                print(f"--- {log.stem}\n{text[-1500:]}")
        records = workers.records()
    report(records)
    sys.exit(0 if all(record.valid for record in records) else 1)


if __name__ == "__main__":
    main()
