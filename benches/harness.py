"""What the benchmark scripts share: their options, timing a whole process, and Markdown tables."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weir"


class Failed(Exception):
    """A measurement has no figure: a process failed, or its answer was wrong."""


@dataclass(frozen=True)
class Cost:
    """What one process took, from its start to its exit."""

    seconds: float
    peak_mb: float
    cpu_seconds: float = 0.0


def options(description: str | None, sized: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weir", type=lambda path: str(Path(path).resolve()), help="the path of the binary")
    parser.add_argument("--data", type=Path, default=CACHE / "data", help="keeps the data (default: %(default)s)")
    if sized:
        parser.add_argument("--scale", type=float, default=1.0, help="1 is about 1 GB a workload (default: 1)")
        parser.add_argument("--runs", type=int, default=3, help="runs to take the median of (default: 3)")
    return parser


def measure(report: Callable[[argparse.Namespace, Path], None], parser: argparse.ArgumentParser) -> None:
    """Runs `report` with the parsed options and a scratch directory, on the disk that the data is on."""
    args = parser.parse_args()
    args.data.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.data) as directory:
        try:
            report(args, Path(directory).resolve())
        except Failed as error:
            sys.exit(f"FAILED: {error}")


def dataset(args: argparse.Namespace, name: str) -> Path:
    """The path of a generated file, made on first need and then read once, so that it is in the page cache."""
    path = Path(args.data).resolve() / f"scale-{args.scale:g}" / name
    if not path.exists():
        note(f"generating {path}")
        subprocess.run([sys.executable, HERE / "datasets.py", path, str(args.scale), args.weir], check=True)
    return cached(path)


def cached(path: Path) -> Path:
    """Reads a dataset once, so that it is in the page cache."""
    buffer = bytearray(1 << 20)
    for member in members(path):
        with member.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return path


def members(path: Path) -> list[Path]:
    """The files of a dataset, which is one file or a directory of them."""
    return sorted(path.iterdir()) if path.is_dir() else [path]


def megabytes(path: Path) -> float:
    return sum(member.stat().st_size for member in members(path)) / 1e6


def run(command: Sequence[str], output: Path) -> Cost:
    """Runs a command in the directory of `output`, which receives its standard output.

    A child's peak memory is never reported as less than its parent's, so the measuring process has to stay
    small: it leaves generating data and comparing answers to other processes.
    """
    with output.open("wb") as stdout, tempfile.TemporaryFile() as stderr:
        start = time.perf_counter()
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=output.parent)
        _, status, usage = os.wait4(child.pid, 0)
        seconds = time.perf_counter() - start
        child.returncode = os.waitstatus_to_exitcode(status)
        if child.returncode != 0:
            stderr.seek(0)
            said = stderr.read().decode(errors="replace").strip()[-1500:]
            raise Failed(f"{Path(command[0]).name} exited with {child.returncode}: {said}")
    peak_mb = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return Cost(seconds, peak_mb, usage.ru_utime + usage.ru_stime)


def median(costs: Sequence[Cost]) -> Cost:
    """The median times, and the highest peak."""
    return Cost(
        statistics.median(cost.seconds for cost in costs),
        max(cost.peak_mb for cost in costs),
        statistics.median(cost.cpu_seconds for cost in costs),
    )


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print()
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |", flush=True)
