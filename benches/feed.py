#!/usr/bin/env python3
"""Measures weir on live feeds, from outside: throughput, memory, latency, idle CPU, and the pace of replay.

Needs Linux, and no Python packages. All traffic is on loopback. The report goes to standard output as Markdown.
"""

import argparse
import csv
import json
import math
import os
import re
import select
import socket
import statistics
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from pathlib import Path

from harness import Cost, Failed, dataset, measure, median, options, run, table
from jobs import MINUTES, VENDORS, Job

PATIENCE = 30
LATENCY_RATE = 10_000
LATENCY_SECONDS = 4
IDLE_SECONDS = 3
ROW = b"temperature,2025-05-01T08:00:00.2320145Z,temperature1,%d,24.72\n"


@contextmanager
def running(command: list[str], cwd: Path, stderr: int | None = None) -> Iterator["subprocess.Popen[bytes]"]:
    """A child that does not outlive the block."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=stderr, cwd=cwd) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def replay(weir: str, file: Path, *flags: str) -> Iterator[int]:
    """Plays a file on a free port, which it gives."""
    command = [weir, "replay", str(file), "--listen", "127.0.0.1:0", *flags]
    with running(command, file.parent, stderr=subprocess.PIPE) as child:
        assert child.stderr is not None
        said = child.stderr.readline().decode()
        if not (found := re.search(r"listening on [\d.]+:(\d+)", said)):
            raise Failed(f"replay did not listen: {said}")
        yield int(found[1])


def reading(job: Job, location: Path | str) -> str:
    return re.sub(r"@\w+\.csv", lambda _: f"'{location}'", job.weir)


def tcp(port: int) -> str:
    return f"tcp://127.0.0.1:{port}"


def drain(weir: str, sql: str, output: Path) -> tuple[Cost, int]:
    """Runs a job to the end of its input, and gives the number of rows too, which must all be accepted."""
    summary = output.with_suffix(".json")
    cost = run([weir, "run", "--drain", "--summary", str(summary), "-e", sql], output)
    counts = json.loads(summary.read_text())
    if counts["rows_accepted"] != counts["rows_read"]:
        raise Failed(f"rows were late or bad: {counts}")
    return cost, counts["rows_read"]


def discard(port: int) -> float:
    """The seconds that it takes to read a feed and do nothing with it."""
    buffer = bytearray(1 << 20)
    start = time.perf_counter()
    with socket.create_connection(("127.0.0.1", port)) as feed:
        while feed.recv_into(buffer):
            pass
    return time.perf_counter() - start


def same_answer(first: Path, second: Path) -> bool:
    """Whether two results hold the same keys with the same last column. `sort` keeps this process small."""
    for path in (first, second):
        subprocess.run(["sort", "-o", path, path], env=os.environ | {"LC_ALL": "C"}, check=True)
    with first.open() as one, second.open() as other:
        return all(
            a == b or (a and b and a[:-1] == b[:-1] and math.isclose(float(a[-1]), float(b[-1]), rel_tol=1e-6))
            for a, b in zip_longest(csv.reader(one), csv.reader(other))
        )


def headline(args: argparse.Namespace, job: Job, name: str, laps: list[str], scratch: Path) -> list[list[str]]:
    """A job's rows in the table of throughput and in that of memory."""
    file = dataset(args, name)
    from_file, from_socket, discarded = [], [], []
    for _ in range(args.runs):
        cost, rows = drain(args.weir, reading(job, file), scratch / "file.csv")
        from_file.append(cost)
        with replay(args.weir, file, "--rate", "max") as port:
            from_socket.append(drain(args.weir, reading(job, tcp(port)), scratch / "socket.csv")[0])
        with replay(args.weir, file, "--rate", "max") as port:
            discarded.append(discard(port))
    if not same_answer(scratch / "file.csv", scratch / "socket.csv"):
        raise Failed(f"{job.title}: the socket and the file gave different answers")
    with replay(args.weir, file, "--rate", "max", "--loop", "--limit", str(10 * rows), *laps) as port:
        tenfold, more_rows = drain(args.weir, reading(job, tcp(port)), scratch / "tenfold.csv")
    if more_rows != 10 * rows:
        raise Failed(f"{job.title}: read {more_rows} rows of {10 * rows}")

    filed, fed, bare = median(from_file), median(from_socket), statistics.median(discarded)
    megabytes = file.stat().st_size / 1e6
    return [
        [
            job.title,
            f"{rows / fed.seconds:,.0f}",
            *(f"{megabytes / seconds:,.0f}" for seconds in (fed.seconds, filed.seconds, bare)),
            f"{filed.seconds / fed.seconds:.0%}",
            f"{bare / fed.seconds:.0%}",
        ],
        [job.title, f"{rows:,}", *(f"{cost.peak_mb:,.0f}" for cost in (filed, fed, tenfold))],
    ]


@contextmanager
def listener() -> Iterator[socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        yield server


def read_output(pipe: int) -> bytes:
    if not select.select([pipe], [], [], PATIENCE)[0] or not (data := os.read(pipe, 1 << 16)):
        raise Failed("weir stopped printing")
    return data


def latencies(weir: str, scratch: Path, *flags: str) -> list[float]:
    """Milliseconds from when each row was due to when it was printed, sorted. A stall in the sender counts too."""
    total = LATENCY_RATE * LATENCY_SECONDS
    with listener() as server:
        sql = f"""CREATE STREAM feed (type STRING, ts TIMESTAMP, device STRING, number BIGINT, reading DOUBLE)
            WITH (location = '{tcp(server.getsockname()[1])}');
            SELECT number, ts, reading * 1.8 + 32 AS fahrenheit FROM feed WHERE type = 'temperature'"""
        with running([weir, "run", *flags, "-e", sql], scratch) as child, server.accept()[0] as feed:
            assert child.stdout is not None
            pipe = child.stdout.fileno()
            feed.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # The clock starts once the header and a first row are out: start-up is measured apart.
            feed.sendall(ROW % -1)
            printed = b""
            while printed.count(b"\n") < 2:
                printed += read_output(pipe)
            feed.setblocking(False)

            delays: list[float] = []
            queued, unsent, printed = 0, b"", b""
            start = time.perf_counter()
            while len(delays) < total:
                elapsed = time.perf_counter() - start
                if elapsed > LATENCY_SECONDS + PATIENCE:
                    raise Failed(f"only {len(delays)} rows of {total} were printed")
                due = min(int(elapsed * LATENCY_RATE) + 1, total)
                unsent += b"".join(ROW % number for number in range(queued, due))
                queued = due
                wait = max(queued / LATENCY_RATE - elapsed, 0) if queued < total else 1
                readable, writable, _ = select.select([pipe], [feed] if unsent else [], [], wait)
                if writable:
                    unsent = unsent[feed.send(unsent) :]
                if readable:
                    *lines, printed = (printed + read_output(pipe)).split(b"\n")
                    elapsed = time.perf_counter() - start
                    delays += (1000 * (elapsed - int(line.partition(b",")[0]) / LATENCY_RATE) for line in lines)
            child.kill()  # Before the feed closes, or it reports a lost connection.
    return sorted(delays)


def small_query(weir: str, scratch: Path) -> float:
    file = scratch / "small.csv"
    run([weir, "sample", "taxi", "--rows", "1000"], file)
    command = [weir, "run", "--drain", "-e", reading(VENDORS, file)]
    return median([run(command, scratch / "stdout") for _ in range(11)]).seconds


def cpu_seconds(pid: int) -> float:
    """Reads the clock that Linux's clock_getcpuclockid(3) gives. /proc counts in ticks, which are too coarse."""
    return time.clock_gettime(~pid << 3 | 2)


def idle(weir: str, scratch: Path) -> list[float]:
    """The share of a core that a job with an open window takes on a quiet socket, and on a quiet file."""
    file = scratch / "quiet.csv"
    file.write_bytes(ROW % 1 * 10)
    with ExitStack() as stack:
        server = stack.enter_context(listener())
        children = [
            stack.enter_context(running([weir, "run", "-e", reading(MINUTES, location)], scratch))
            for location in (tcp(server.getsockname()[1]), file)
        ]
        stack.enter_context(server.accept()[0]).sendall(file.read_bytes())
        time.sleep(1)
        before = [cpu_seconds(child.pid) for child in children]
        time.sleep(IDLE_SECONDS)
        if any(child.poll() is not None for child in children):
            raise Failed("an idle job exited")
        used = [cpu_seconds(child.pid) - start for child, start in zip(children, before, strict=True)]
        children[0].kill()  # Before the feed closes, or it reports a lost connection.
    return [seconds / IDLE_SECONDS for seconds in used]


def pace(weir: str, file: Path, rate: int) -> list[str]:
    """The rate at which two seconds' worth of rows arrive: the slope of their count over time."""
    times, counts, rows = [], [], 0
    with (
        replay(weir, file, "--rate", str(rate), "--loop", "--limit", str(2 * rate + 1)) as port,
        socket.create_connection(("127.0.0.1", port), timeout=PATIENCE) as feed,
    ):
        while data := feed.recv(1 << 18):
            times.append(time.perf_counter())
            rows += data.count(b"\n")
            counts.append(rows)
    if rows != 2 * rate + 1:
        raise Failed(f"replay sent {rows} rows of {2 * rate + 1}")
    measured = statistics.linear_regression(times, counts).slope
    return [f"{rate:,}", f"{measured:,.3f}" if rate < 1000 else f"{measured:,.0f}", f"{measured / rate - 1:+.3%}"]


def report(args: argparse.Namespace, scratch: Path) -> None:
    print(f"{os.cpu_count()} cores, shared with the sender; scale {args.scale:g}; median of {args.runs}.")
    rates, peaks = zip(
        headline(args, VENDORS, "taxi.csv", [], scratch),
        headline(args, MINUTES, "sensors.csv", ["--time-column", "1"], scratch),
        strict=True,
    )
    header = ["Job", "Socket, rows/s", "Socket, MB/s", "File, MB/s", "Discarding reader, MB/s"]
    table([*header, "Socket / file", "Socket / discarding"], rates)
    table(["Peak memory, MB", "Rows", "File", "Socket", "Socket, ten times the rows"], peaks)

    delays = latencies(args.weir, scratch)
    quantiles = " / ".join(f"{delays[math.ceil(share * len(delays)) - 1]:.2f}" for share in (0.5, 0.99, 1))
    on_socket, on_file = idle(args.weir, scratch)
    table(
        ["Measure", "Value"],
        [
            [f"Row due to result printed at {LATENCY_RATE:,} rows/s: p50 / p99 / max", f"{quantiles} ms"],
            ["A query of 1,000 rows, start to exit", f"{1000 * small_query(args.weir, scratch):.1f} ms"],
            ["Idle on a quiet socket", f"{on_socket:.2%} of a core"],
            ["Idle on a tailed file", f"{on_file:.2%} of a core"],
        ],
    )
    sensors = dataset(args, "sensors.csv")
    paces = [pace(args.weir, sensors, rate) for rate in (2, 1_000, 100_000, 1_000_000)]
    table(["`weir replay --rate`", "Measured, rows/s", "Error"], paces)


if __name__ == "__main__":
    measure(report, options(__doc__))
