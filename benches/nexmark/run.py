#!/usr/bin/env python3
"""Runs Nexmark: checks that weir's streamed answers equal its batch answers, and times weir beside Flink.

Both engines stream the same CSV files and discard their output. Start-up is left out by subtracting the time of
the same job on empty files. With --baseline or --threads, weir is timed beside another build of itself, or at
several thread counts, in place of Flink. Prints a Markdown table, and exits with 1 if a query fails or its
answers differ.
"""

import argparse
import csv
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path

HERE = Path(__file__).resolve().parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "weir"
QUERIES = sorted((path.stem for path in HERE.glob("weir/q*.sql")), key=lambda name: int(name[1:]))
FLINK_VERSION = "2.3.0"
SIDE_INPUT_ROWS = 10_000
WARM_UP_EVENTS = 100_000
# The clock's resolution for Flink. A difference of two short runs can come out below it, or below zero.
SHORTEST = 0.001

Changes = Iterable[tuple[bytes, int]]
"""CSV lines, each with 1 if it is inserted and -1 if it is deleted."""


class QueryError(Exception):
    """weir did not run a query to its end."""


@dataclass
class Timing:
    seconds: float
    finished: bool


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def generate(binary: Path, root: Path, events: int) -> Path:
    """Gives a directory of that many events, and writes them if no earlier run has."""
    directory = root / str(events)
    if not directory.exists():
        partial = root / f"{events}.part"
        partial.mkdir(parents=True, exist_ok=True)
        subprocess.run([binary, partial, str(events)], check=True)
        rows = range(SIDE_INPUT_ROWS if events else 0)
        (partial / "side_input.csv").write_text("".join(f"{row},label-{row}\n" for row in rows))
        partial.rename(directory)
    return directory


def digest(changes: Changes) -> int:
    """Hashes the multiset of lines that the changes leave, in constant memory."""
    return sum(sign * hash(line) for line, sign in changes)


def totals_by_key(changes: Changes) -> dict[bytes, int]:
    """Sums the second column for each value of the first."""
    totals: Counter[bytes] = Counter()
    for line, sign in changes:
        key, count, _ = line.split(b",", 2)
        totals[key] += sign * int(count)
    return totals


def parse(lines: Counter[bytes]) -> list[tuple[list[str], list[float]]]:
    """Splits each line into its exact cells and its floats, and sorts the lines so that near equals pair up."""
    is_float = re.compile(r"-?\d+\.\d+([eE][-+]?\d+)?").fullmatch
    return sorted(
        (["" if is_float(cell) else cell for cell in row], [float(cell) for cell in row if is_float(cell)])
        for row in csv.reader(line.decode() for line in lines.elements())
    )


def nearly_equal(streamed: Changes, batch: Changes) -> bool:
    """Whether both leave the same lines, apart from the rounding of floats."""
    surplus: Counter[bytes] = Counter()
    for side, changes in ((1, streamed), (-1, batch)):
        for line, sign in changes:
            surplus[line] += side * sign
            if not surplus[line]:
                del surplus[line]
    left, right = parse(+surplus), parse(-surplus)
    return len(left) == len(right) and all(
        cells == other_cells and len(floats) == len(other_floats) and all(map(math.isclose, floats, other_floats))
        for (cells, floats), (other_cells, other_floats) in zip(left, right, strict=True)
    )


@dataclass
class Weir:
    binary: Path
    scratch: Path
    """The working directory, where rejected rows would go."""
    runs: int
    threads: int | None = None

    def command(self, query: str, data: Path, mode: str) -> list[str]:
        sql = (HERE / f"weir/{query}.sql").read_text().rstrip().removesuffix(";")
        if not re.search(r"\b(TUMBLE|HOP|SESSION)\(", sql):
            sql += " EMIT CHANGES"
        options = [mode, "--format=csv", f"--set=data={data}", f"--execute={sql}"]
        if self.threads:
            options.append(f"--threads={self.threads}")
        return [str(self.binary), "run", str(HERE / "streams.sql"), *options]

    def changes(self, query: str, data: Path, mode: str) -> Iterator[tuple[bytes, int]]:
        command = self.command(query, data, mode)
        with subprocess.Popen(command, cwd=self.scratch, stdout=subprocess.PIPE) as process:
            assert process.stdout
            if process.stdout.readline().startswith(b"_op,"):
                signs = {b"insert": 1, b"delete": -1}
                for line in process.stdout:
                    op, _, row = line.partition(b",")
                    yield row, signs[op]
            else:
                for line in process.stdout:
                    yield line, 1
        if process.returncode:
            raise QueryError(f"weir run {mode} exited with {process.returncode}")

    def check(self, query: str, data: Path) -> bool:
        """Whether the streamed answer equals the batch answer."""

        def answers() -> tuple[Changes, Changes]:
            return self.changes(query, data, "--drain"), self.changes(query, data, "--batch")

        streamed, batch = answers()
        if query == "q12":  # Its windows follow the clock, so only each bidder's total is fixed.
            return totals_by_key(streamed) == totals_by_key(batch)
        return digest(streamed) == digest(batch) or nearly_equal(*answers())

    def seconds(self, query: str, data: Path) -> float:
        """The median time of a few streamed runs."""
        command = self.command(query, data, "--drain")
        times = []
        for _ in range(self.runs):
            start = time.perf_counter()
            status = subprocess.run(command, cwd=self.scratch, stdout=subprocess.DEVNULL, check=False).returncode
            times.append(time.perf_counter() - start)
            if status:
                raise QueryError(f"weir run --drain exited with {status}")
        return statistics.median(times)

    def net_seconds(self, query: str, full: Path, empty: Path) -> float:
        """The time of a streamed run without its start-up."""
        return max(self.seconds(query, full) - self.seconds(query, empty), SHORTEST)

    def verdict(self, query: str, data: Path, skip: bool) -> str:
        if skip:
            return "not checked"
        return "yes" if self.check(query, data) else "NO"


def install_flink() -> Path:
    """Gives a Python that has Flink."""
    venv = CACHE / "flink-venv"
    python = venv / "bin/python"
    if not any(venv.glob(f"lib/*/site-packages/apache_flink-{FLINK_VERSION}.dist-info")):
        log(f"installing Flink {FLINK_VERSION} in {venv}")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", f"apache-flink=={FLINK_VERSION}"], check=True)
    return python


def time_flink(args: argparse.Namespace, full: Path, empty: Path) -> dict[str, Timing]:
    """Gives Flink's times, and measures those that --flink-times does not hold for this version and size."""
    saved = json.loads(args.flink_times.read_text()) if args.flink_times and args.flink_times.exists() else {}
    key = f"Flink {FLINK_VERSION}, {args.events} events"
    timings = {query: Timing(**timing) for query, timing in saved.get(key, {}).items()}
    missing = [query for query in args.only if query not in timings]
    if not missing:
        return timings

    warm_up = generate(args.events_binary, args.data, min(args.events, WARM_UP_EVENTS))
    options = [f"--full={full}", f"--warm-up={warm_up}", f"--empty={empty}", f"--limit={args.flink_limit}"]
    command = [str(install_flink()), str(HERE / "time_flink.py"), *options, *missing]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        for line in process.stdout:
            log(f"Flink: {line.rstrip()}")
            if not line.startswith("{"):
                continue
            record = json.loads(line)
            timings[record["query"]] = Timing(record["seconds"], record["finished"])
            if args.flink_times:
                saved[key] = {query: asdict(timing) for query, timing in timings.items()}
                args.flink_times.write_text(json.dumps(saved, indent=2) + "\n")
    if process.returncode:
        sys.exit(f"Flink exited with {process.returncode}")
    return timings


def arguments() -> argparse.Namespace:
    def absolute(text: str) -> Path:
        return Path(text).resolve()

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("weir", type=absolute, help="the weir binary")
    add("events_binary", type=absolute, help="the nexmark_events binary")
    add("--events", type=int, default=2_000_000, help="how many events (default: %(default)s)")
    add("--data", type=absolute, default=CACHE / "nexmark", metavar="DIR", help="keeps events (default: %(default)s)")
    add("--only", nargs="+", choices=QUERIES, default=QUERIES, metavar="QUERY", help="run only these, such as q1 q5")
    add("--runs", type=int, default=3, help="runs of weir to take the median of (default: %(default)s)")
    add("--baseline", type=absolute, metavar="WEIR", help="time this binary too, in place of Flink")
    add("--threads", type=int, nargs="+", metavar="N", help="time weir with each of these, in place of Flink")
    add("--no-flink", action="store_true", help="time weir alone")
    add("--no-check", action="store_true", help="do not compare streamed and batch answers")
    add("--flink-times", type=Path, metavar="FILE", help="save Flink's times here, and reuse those already saved")
    add("--flink-limit", type=float, default=300, metavar="SECONDS", help="for each query (default: %(default)s)")
    return parser.parse_args()


def beside_weir(args: argparse.Namespace, full: Path, empty: Path) -> int:
    """Times weir with the most threads beside itself with fewer, and beside the baseline with the most."""
    *fewer, most = sorted(args.threads) if args.threads else [None]
    failed = False
    with tempfile.TemporaryDirectory() as scratch:
        weir = Weir(args.weir, Path(scratch), args.runs, most)
        others = {f"--threads {threads}": replace(weir, threads=threads) for threads in fewer}
        if args.baseline:
            others["Baseline"] = replace(weir, binary=args.baseline)
        ratios: dict[str, list[float]] = {name: [] for name in others}
        print("| Query | Streamed equals batch | weir (s) |" + "".join(f" {name} (s) | Over weir |" for name in others))
        print("|---|---|--:|" + "--:|--:|" * len(others), flush=True)
        for query in args.only:
            try:
                verdict = weir.verdict(query, full, args.no_check)
                seconds = weir.net_seconds(query, full, empty)
                times = {name: other.net_seconds(query, full, empty) for name, other in others.items()}
            except QueryError as error:
                log(f"{query}: {error}")
                print(f"| {query} | FAILED | |" + " | |" * len(others), flush=True)
                failed = True
                continue
            failed |= verdict == "NO"
            for name, other_seconds in times.items():
                ratios[name].append(other_seconds / seconds)
            beside = "".join(f" {other:.3f} | {other / seconds:.2f} |" for other in times.values())
            print(f"| {query} | {verdict} | {seconds:.3f} |{beside}", flush=True)
    if ratios and all(ratios.values()):
        for title, summarize in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
            print(f"| {title} | | |" + "".join(f" | {summarize(column):.2f} |" for column in ratios.values()))
    return int(failed)


def beside_flink(args: argparse.Namespace, full: Path, empty: Path) -> int:
    flink = {} if args.no_flink else time_flink(args, full, empty)

    print("| Query | Streamed equals batch | weir (s) | Flink (s) | Flink / weir |")
    print("|---|---|--:|--:|--:|", flush=True)
    ratios = []
    failed = cut_short = False
    with tempfile.TemporaryDirectory() as scratch:
        weir = Weir(args.weir, Path(scratch), args.runs)
        for query in args.only:
            try:
                verdict = weir.verdict(query, full, args.no_check)
                seconds = weir.net_seconds(query, full, empty)
            except QueryError as error:
                log(f"{query}: {error}")
                print(f"| {query} | FAILED | | | |", flush=True)
                failed = True
                continue
            failed |= verdict == "NO"
            beside = "|"
            if timing := flink.get(query):
                flink_seconds = max(timing.seconds, SHORTEST)
                bound = "" if timing.finished else "> "
                beside = f"{bound}{flink_seconds:.3f} | {bound}{flink_seconds / seconds:.1f}"
                if verdict != "NO":
                    ratios.append(flink_seconds / seconds)
                    cut_short |= not timing.finished
            print(f"| {query} | {verdict} | {seconds:.3f} | {beside} |", flush=True)
    if ratios:
        mean = f"{'> ' if cut_short else ''}{statistics.geometric_mean(ratios):.1f}"
        print(f"| Geometric mean of {len(ratios)} | | | | {mean} |")
        print(f"\n{args.events:,} events, Flink {FLINK_VERSION}. The lowest ratio is {min(ratios):.1f}.")
    return int(failed)


def main() -> int:
    args = arguments()
    full, empty = (generate(args.events_binary, args.data, events) for events in (args.events, 0))
    compare = beside_weir if args.baseline or args.threads else beside_flink
    return compare(args, full, empty)


if __name__ == "__main__":
    sys.exit(main())
