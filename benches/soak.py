#!/usr/bin/env python3
"""Runs one job for a long time under a light, untidy load; shows whether it grows, and checks that no row is lost.

Senders come and go, a tailed file is rotated, rows are bad or late, and the reader of standard output stalls.
Needs Linux, and no Python packages. All traffic is on loopback. The report goes to standard output as Markdown.
"""

import argparse
import csv
import fcntl
import json
import os
import random
import re
import socket
import sqlite3
import statistics
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from feed import PATIENCE, cpu_seconds, get, running
from harness import Failed, measure, note, options, run, table

SENDERS = 4
TICK = 0.1
# For each sender, and for the file: 5,000 rows a second in all.
ROWS_A_TICK = 100
KEYS = 200
PRINTED_KEYS = 20
BAD_SHARE, LATE_SHARE = 0.01, 0.001
# A row can be late only once its stream has a watermark.
LATE_AFTER_SECONDS = 3
STALL_SECONDS = 3
# A rotated file may hold the watermark back until it has been quiet for this long.
QUIET_SECONDS = 30

ROWS = "ts TIMESTAMP, k INT, n BIGINT, WATERMARK FOR ts AS ts - INTERVAL '5' SECOND"
JOB = f"""
CREATE STREAM sent ({ROWS}) WITH (location = 'tcp-listen://127.0.0.1:0');
CREATE STREAM logged ({ROWS}) WITH (location = 'log.csv');
CREATE VIEW events AS SELECT * FROM sent UNION ALL SELECT * FROM logged;
CREATE TABLE windows (start TIMESTAMP, k INT, n BIGINT) WITH (location = 'windows/', format = 'parquet');
CREATE TABLE totals (k INT, n BIGINT, PRIMARY KEY (k)) WITH (location = 'sqlite://totals.db', table = 'totals');
INSERT INTO windows SELECT window_start, k, sum(n) FROM TUMBLE(events, ts, INTERVAL '5' SECOND) GROUP BY window_start, k;
INSERT INTO totals SELECT k, sum(n) FROM events GROUP BY k;
SELECT k, n, ts FROM events WHERE k < {PRINTED_KEYS};
"""


def stamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


class Load:
    """Writes the rows, and keeps what they should add up to."""

    def __init__(self, port: int, log: Path, rotation_seconds: float) -> None:
        self.address = ("127.0.0.1", port)
        self.log = log
        self.rotation_seconds = rotation_seconds
        self.rng = random.Random(1)
        self.senders = [self.connect() for _ in range(SENDERS)]
        self.connections = SENDERS
        self.rotations = 0
        self.counts: Counter[str] = Counter()
        # Sums by key. Only the windowed query leaves out late rows.
        self.on_time: Counter[int] = Counter()
        self.with_late: Counter[int] = Counter()

    def connect(self) -> socket.socket:
        return socket.create_connection(self.address, timeout=PATIENCE)

    def rows(self, elapsed: float) -> bytes:
        now, old, lines = stamp(time.time()), stamp(time.time() - 600), []
        for _ in range(ROWS_A_TICK):
            luck, key, n = self.rng.random(), self.rng.randrange(KEYS), self.rng.randrange(1, 1000)
            if luck < BAD_SHARE:
                self.counts["rows_bad"] += 1
                lines.append(f"{now},{key},oops\n" if n % 2 else f"{now},{key}\n")
                continue
            late = luck < BAD_SHARE + LATE_SHARE and elapsed > LATE_AFTER_SECONDS
            self.counts["rows_late" if late else "rows_accepted"] += 1
            self.with_late[key] += n
            self.on_time[key] += 0 if late else n
            lines.append(f"{old if late else now},{key},{n}\n")
        return "".join(lines).encode()

    def append(self, rows: bytes) -> None:
        with self.log.open("ab") as file:
            file.write(rows)

    def rotate(self) -> None:
        """As logrotate does, keeping two old files."""
        for old, new in ((f"{self.log}.1", f"{self.log}.2"), (self.log, f"{self.log}.1")):
            with suppress(FileNotFoundError):
                os.replace(old, new)
        self.rotations += 1

    def tick(self, elapsed: float) -> None:
        if self.rng.random() < TICK:
            self.senders.pop(0).close()
            self.senders.append(self.connect())
            self.connections += 1
        if elapsed > (self.rotations + 1) * self.rotation_seconds:
            self.rotate()
        for sender in self.senders:
            sender.sendall(self.rows(elapsed))
        self.append(self.rows(elapsed))

    def beat(self) -> None:
        """Moves time past the last windows, with a row on each input that is a minute ahead and adds nothing."""
        row = f"{stamp(time.time() + 60)},0,0\n".encode()
        for sender in self.senders:
            sender.sendall(row)
        self.append(row)
        self.counts["rows_accepted"] += SENDERS + 1


def read_slowly(pipe: int, sums: Counter[int]) -> None:
    """Adds up what is printed, by key. The pipe is made small, so that a stall reaches weir."""
    rng, rest = random.Random(2), b""
    while data := os.read(pipe, 4096):
        *lines, rest = (rest + data).split(b"\n")
        for key, n, _ in (line.split(b",") for line in lines if line != b"k,n,ts"):
            sums[int(key)] += int(n)
        time.sleep(STALL_SECONDS if rng.random() < 0.005 else 0.02)


@dataclass(frozen=True)
class Sample:
    resident_mb: float
    open_files: int
    checkpoint_mb: float
    cpu_seconds: float
    at: float


def sample(pid: int, state: Path) -> Sample:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    size = 0
    for directory, _, names in os.walk(state):
        for name in names:
            with suppress(FileNotFoundError):
                size += os.path.getsize(os.path.join(directory, name))
    resident = pages * os.sysconf("SC_PAGE_SIZE")
    return Sample(resident / 1e6, len(os.listdir(f"/proc/{pid}/fd")), size / 1e6, cpu_seconds(pid), time.monotonic())


def fifth(number: int, samples: list[Sample]) -> list[str]:
    def spread(values: list[float], digits: int) -> str:
        return f"{statistics.median(values):,.{digits}f} / {max(values):,.{digits}f}"

    first, last = samples[0], samples[-1]
    return [
        str(number),
        spread([one.resident_mb for one in samples], 1),
        spread([one.open_files for one in samples], 0),
        spread([one.checkpoint_mb for one in samples], 2),
        f"{(last.cpu_seconds - first.cpu_seconds) / (last.at - first.at):.1%}",
    ]


def wait_until(ready: Callable[[], object], seconds: float) -> None:
    """Gives up quietly: the checks that follow say what is missing."""
    deadline = time.monotonic() + seconds
    while not ready() and time.monotonic() < deadline:
        time.sleep(1)


def window_sums(weir: str, scratch: Path) -> Counter[int]:
    if not any(scratch.glob("windows/*.parquet")):
        return Counter()
    output = scratch / "sums.csv"
    run([weir, "run", "-e", "SELECT k, sum(n) AS n FROM 'windows/' GROUP BY k"], output)
    return Counter({int(row["k"]): int(row["n"]) for row in csv.DictReader(output.read_text().splitlines())})


def check(load: Load, printed: Counter[int], weir: str, scratch: Path) -> None:
    summary = json.loads((scratch / "summary.json").read_text())
    with closing(sqlite3.connect(scratch / "totals.db")) as database:
        totals = Counter(dict(database.execute("SELECT k, n FROM totals")))
    rejects = sum(path.read_bytes().count(b"\n") for path in scratch.glob("rejects*"))
    counts = {
        "Rows read": (load.counts.total(), summary["rows_read"]),
        **{
            f"Rows {kind}": (load.counts[f"rows_{kind}"], summary[f"rows_{kind}"])
            for kind in ("accepted", "late", "bad")
        },
        "Lines in the rejects file": (load.counts["rows_late"] + load.counts["rows_bad"], rejects),
    }
    sums = {
        "Sum in Parquet": (load.on_time, window_sums(weir, scratch)),
        "Sum in SQLite": (load.with_late, totals),
        "Sum printed": (Counter({key: load.with_late[key] for key in range(PRINTED_KEYS)}), printed),
    }
    shown = counts | {name: (sent.total(), found.total()) for name, (sent, found) in sums.items()}
    table(["Check", "Sent", "Found"], [[name, f"{sent:,}", f"{found:,}"] for name, (sent, found) in shown.items()])
    if wrong := [name for name, (sent, found) in (*counts.items(), *sums.items()) if sent != found]:
        raise Failed(f"these differ: {', '.join(wrong)}; weir ended by saying:\n{said(scratch)[-1500:]}")
    print(f"\nAll agree, key by key, after {load.connections:,} connections and {load.rotations:,} rotations.")


def said(scratch: Path) -> str:
    return (scratch / "stderr").read_text()


def report(args: argparse.Namespace, scratch: Path) -> None:
    seconds, log, state = 60 * args.minutes, scratch / "log.csv", scratch / "state"
    log.touch()
    # The rejects file grows by design, so it is kept out of the checkpoint's directory.
    flags = ["--ui", "0", "--no-ui-token", "--state", str(state)]
    flags += ["--rejects", "rejects.jsonl", "--summary", "summary.json"]
    with (
        (scratch / "stderr").open("wb") as stderr,
        running([args.weir, "run", *flags, "-e", JOB], scratch, stderr.fileno()) as child,
    ):
        assert child.stdout is not None
        fcntl.fcntl(child.stdout, fcntl.F_SETPIPE_SZ, 4096)
        printed: Counter[int] = Counter()
        reader = threading.Thread(target=read_slowly, args=(child.stdout.fileno(), printed), daemon=True)
        reader.start()
        wait_until(lambda: "listening on" in said(scratch) or child.poll() is not None, PATIENCE)
        if not (ports := re.search(r"http://[\d.]+:(\d+).*listening on [\d.]+:(\d+)", said(scratch), re.DOTALL)):
            raise Failed(f"weir did not listen: {said(scratch)}")

        load = Load(int(ports[2]), log, rotation_seconds=min(60, seconds / 4))

        def windows_are_out() -> bool:
            load.beat()
            time.sleep(1)  # For the last beat to be read before the signal.
            return window_sums(args.weir, scratch) == load.on_time

        fifths, ticks, start = [], max(round(seconds / TICK / 5), 1), time.monotonic()
        try:
            for number in range(5):
                samples = [sample(child.pid, state)]
                for tick in range(number * ticks + 1, (number + 1) * ticks + 1):
                    load.tick(time.monotonic() - start)
                    time.sleep(max(start + tick * TICK - time.monotonic(), 0))
                    if tick % 10 == 0 or tick % ticks == 0:
                        samples.append(sample(child.pid, state))
                        get(int(ports[1]), "/status")
                fifths.append(fifth(number + 1, samples))
                note(" | ".join(fifths[-1]))
            wait_until(windows_are_out, QUIET_SECONDS + PATIENCE)
        except OSError as error:
            raise Failed(f"{error}; weir ended by saying:\n{said(scratch)[-1500:]}") from error
        print(f"{args.minutes:g} minutes at {(SENDERS + 1) * ROWS_A_TICK / TICK:,.0f} rows/s; median / highest.")
        table(["Fifth of the run", "Resident, MB", "Open files", "Checkpoint, MB", "Share of a core"], fifths)

        child.terminate()
        try:
            note(f"after SIGTERM, weir exited with {child.wait(PATIENCE)}")
        except subprocess.TimeoutExpired as error:
            raise Failed("weir did not stop on SIGTERM") from error
        reader.join()
    check(load, printed, args.weir, scratch)


if __name__ == "__main__":
    parser = options(__doc__, sized=False)
    parser.add_argument("--minutes", type=float, default=30, help="how long to send for (default: 30)")
    measure(report, parser)
