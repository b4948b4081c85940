"""The results of the whole-layer race, as JSON and as text."""

import json
import re
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

TOLERANCE = 0.05  # of a tensor's largest element


class Kernel(NamedTuple):
    name: str
    start_us: float
    us: float


@dataclass
class Record:
    """One case against one peer. With an `error` it has no figures."""

    case: str
    peer: str
    card: str = ""
    error: str = ""
    our_us: float = 0
    their_us: float = 0
    difference: float = 0
    settings: dict[str, str] = field(default_factory=dict)  # the peer's
    our_kernels: list[Kernel] = field(default_factory=list)
    their_kernels: list[Kernel] = field(default_factory=list)
    # In training only.
    our_peak_mib: float = 0
    their_peak_mib: float = 0
    their_bits_repeat: bool | None = None
    # In decoding only: the time to read the chosen experts' weights once.
    reading_us: float = 0

    @property
    def speed(self) -> float:
        return self.their_us / self.our_us

    @property
    def valid(self) -> bool:
        return not self.error and self.difference <= TOLERANCE


def save(records: Sequence[Record], path: Path) -> None:
    path.write_text(json.dumps([asdict(record) for record in records]))


def load(path: Path) -> list[Record]:
    records = [Record(**fields) for fields in json.loads(path.read_text())]
    for record in records:
        record.our_kernels = [Kernel(*kernel) for kernel in record.our_kernels]
        record.their_kernels = [Kernel(*kernel) for kernel in record.their_kernels]
    return records


def profile(kernels: Sequence[Kernel]) -> str:
    """The µs of each kernel that takes over 1.5% of the time, in order."""
    total = sum(kernel.us for kernel in kernels)
    large = [kernel for kernel in kernels if kernel.us > 0.015 * total]
    prefixes = r"^(grouptile_|kernel_cutlass_(kernel_)?|void |_)|at::native::|\(anonymous namespace\)::"
    times = [f"{re.sub(prefixes, '', kernel.name)[:12]} {kernel.us:.0f}" for kernel in large]
    rest = total - sum(kernel.us for kernel in large)
    return f"{len(kernels)} launches: {', '.join(times)}, the rest {rest:.0f}"


def summary(record: Record) -> str:
    line = f"{record.case:13}{record.peer:19}"
    if record.error:
        return f"{line}FAILED {record.error}"
    line += f"{record.our_us:8.1f}{record.their_us:9.1f}{record.speed:7.3f}x{record.difference:8.1%}"
    if record.their_peak_mib:
        ours, theirs = record.our_peak_mib, record.their_peak_mib
        line += f"  peak {ours:.0f} / {theirs:.0f} MiB = {ours / theirs:.2f}"
    if record.reading_us:
        line += f"  reading the weights {record.reading_us:.1f} µs"
    if record.our_kernels:
        others = sum(not kernel.name.startswith("grouptile_") for kernel in record.our_kernels)
        line += f"  {len(record.our_kernels)} launches, {others} of them PyTorch's"
    return line if record.valid else f"{line}  WRONG"


def report(records: Sequence[Record]) -> None:
    for case in dict.fromkeys(record.case for record in records):
        if profiled := [record for record in records if record.case == case and record.our_kernels]:
            print(f"{case}\n  grouptile, {profile(profiled[0].our_kernels)}")
            for record in profiled:
                print(f"  {record.peer}, {profile(record.their_kernels)}")
    print(f"\n{'case':13}{'peer':19}{'ours, µs':>8}{'peer, µs':>9}{'speed':>8}{'differs':>8}")
    for record in records:
        print(summary(record))
    trained = [record for record in records if record.valid and record.their_peak_mib]
    for peer in dict.fromkeys(record.peer for record in trained):
        speeds = [record.speed for record in trained if record.peer == peer]
        mean = statistics.geometric_mean(speeds)
        print(f"training over {peer}, {len(speeds)} cases: geometric mean {mean:.3f}x, worst {min(speeds):.3f}x")
