#!/usr/bin/env python3
"""Measures weir on live feeds, from outside: throughput, memory, latency, idle CPU, the pace of replay, and
what a second thread gains and the dashboard and bad rows cost.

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
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPException
from itertools import islice, zip_longest
from pathlib import Path

from harness import HERE, Cost, Failed, dataset, measure, median, options, run, table
from jobs import MINUTES, VENDORS, Job

PATIENCE = 30
LATENCY_RATE = 10_000
LATENCY_SECONDS = 4
IDLE_SECONDS = 3
ROW = b"temperature,2025-05-01T08:00:00.2320145Z,temperature1,%d,24.72\n"
POLL_SECONDS = 0.5
HEADLINES = ((VENDORS, "taxi.csv"), (MINUTES, "sensors.csv"))


@contextmanager
def running(
    command: list[str], cwd: Path, stderr: int | None = None, stdout: int = subprocess.PIPE
) -> Iterator["subprocess.Popen[bytes]"]:
    """A child that does not outlive the block."""
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, cwd=cwd) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def replay(weir: str, file: Path, *flags: str) -> Iterator[int]:
    """Plays a file on a free port, which it gives."""
    command = [weir, "replay", str(file), "--listen", "127.0.0.1:0", *flags]
    with running(command, file.parent, stderr=subprocess.PIPE) as child:
        yield announced(child, "listening on ")


def announced(child: "subprocess.Popen[bytes]", words: str) -> int:
    """The port of the address that follows `words`, in the first line on a child's standard error."""
    assert child.stderr is not None
    said = child.stderr.readline().decode()
    if not (found := re.search(rf"{words}[\d.]+:(\d+)", said)):
        raise Failed(f"weir did not listen: {said}")
    return int(found[1])


def reading(job: Job, location: Path | str) -> str:
    return re.sub(r"@\w+\.csv", lambda _: f"'{location}'", job.weir)


def tcp(port: int) -> str:
    return f"tcp://127.0.0.1:{port}"


def get(port: int, path: str) -> bytes:
    """Asks the dashboard. Unlike urllib, this never goes through a proxy."""
    with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        if response.status != 200:
            raise Failed(f"{path} answered {response.status}")
        return response.read()


def drain(weir: str, sql: str, output: Path, *flags: str, bad: int = 0) -> tuple[Cost, int]:
    """Runs a job to the end of its input, and gives the number of rows too, of which all but `bad` must be accepted."""
    summary = output.with_suffix(".json")
    cost = run([weir, "run", "--drain", *flags, "--summary", str(summary), "-e", sql], output)
    counts = json.loads(summary.read_text())
    if counts["rows_accepted"] != counts["rows_read"] - bad or counts["rows_bad"] != bad:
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


def converting(port: int) -> str:
    return f"""CREATE STREAM feed (type STRING, ts TIMESTAMP, device STRING, number BIGINT, reading DOUBLE)
        WITH (location = '{tcp(port)}');
        SELECT number, ts, reading * 1.8 + 32 AS fahrenheit FROM feed WHERE type = 'temperature'"""


def latencies(weir: str, scratch: Path, *flags: str, rate: float = LATENCY_RATE) -> list[float]:
    """Milliseconds from when each row was due to when it was printed, sorted. A stall in the sender counts too."""
    total = math.ceil(rate * LATENCY_SECONDS)
    with listener() as server:
        sql = converting(server.getsockname()[1])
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
            queued, unsent, printed = 0, bytearray(), b""
            start = time.perf_counter()
            while len(delays) < total:
                elapsed = time.perf_counter() - start
                if elapsed > LATENCY_SECONDS + PATIENCE:
                    raise Failed(f"only {len(delays)} rows of {total} were printed")
                room = max((1 << 22) - len(unsent), 0) // len(ROW)
                due = min(int(elapsed * rate) + 1, total, queued + room)
                unsent += b"".join(ROW % number for number in range(queued, due))
                queued = due
                wait = max(queued / rate - elapsed, 0) if queued < total and room else 1
                readable, writable, _ = select.select([pipe], [feed] if unsent else [], [], wait)
                if writable:
                    del unsent[: feed.send(unsent)]
                if readable:
                    *lines, printed = (printed + read_output(pipe)).split(b"\n")
                    elapsed = time.perf_counter() - start
                    numbers = [int(line.partition(b",")[0]) for line in lines]
                    if numbers != list(range(len(delays), len(delays) + len(lines))):
                        raise Failed(f"rows were lost or out of order after row {len(delays)}")
                    delays += (1000 * (elapsed - number / rate) for number in numbers)
            child.kill()  # Before the feed closes, or it reports a lost connection.
    return sorted(delays)


def quantiles(delays: list[float]) -> str:
    return " / ".join(f"{delays[math.ceil(share * len(delays)) - 1]:.2f}" for share in (0.5, 0.99, 1)) + " ms"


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


def report_throughput(args: argparse.Namespace, scratch: Path) -> None:
    rates, peaks = zip(
        headline(args, VENDORS, "taxi.csv", [], scratch),
        headline(args, MINUTES, "sensors.csv", ["--time-column", "1"], scratch),
        strict=True,
    )
    header = ["Job", "Socket, rows/s", "Socket, MB/s", "File, MB/s", "Discarding reader, MB/s"]
    table([*header, "Socket / file", "Socket / discarding"], rates)
    table(["Peak memory, MB", "Rows", "File", "Socket", "Socket, ten times the rows"], peaks)


def report_latency(args: argparse.Namespace, scratch: Path) -> None:
    delays = latencies(args.weir, scratch)
    on_socket, on_file = idle(args.weir, scratch)
    table(
        ["Measure", "Value"],
        [
            [f"Row due to result printed at {LATENCY_RATE:,} rows/s: p50 / p99 / max", quantiles(delays)],
            ["A query of 1,000 rows, start to exit", f"{1000 * small_query(args.weir, scratch):.1f} ms"],
            ["Idle on a quiet socket", f"{on_socket:.2%} of a core"],
            ["Idle on a tailed file", f"{on_file:.2%} of a core"],
        ],
    )


def report_pace(args: argparse.Namespace, _: Path) -> None:
    sensors = dataset(args, "sensors.csv")
    paces = [pace(args.weir, sensors, rate) for rate in (2, 1_000, 100_000, 1_000_000)]
    table(["`weir replay --rate`", "Measured, rows/s", "Error"], paces)


def report_load(args: argparse.Namespace, scratch: Path) -> None:
    """Half of the highest rate is more than Python can send on time, so `weir bench` plays and times those feeds."""
    rows = [["A filter, every row printed", "100,000", quantiles(latencies(args.weir, scratch, rate=100_000))]]
    for name in ("taxi", "sensors"):
        job, file, output = (
            HERE.parent / "configs" / f"{name}.sql",
            dataset(args, f"{name}.csv"),
            scratch / "bench.json",
        )
        command = [args.weir, "bench", str(job), "--input", str(file), "--json", "--rate"]
        run([*command, "max"], output)
        half = round(json.loads(output.read_text())[0]["socket"]["rows_per_second"] / 2)
        run([*command, str(half)], output)
        ms = json.loads(output.read_text())[0]["latency"]["ms"]
        rows.append(
            [
                f"{job.name}, at half of its highest rate",
                f"{half:,}",
                "{p50:.2f} / {p99:.2f} / {max:.2f} ms".format(**ms),
            ]
        )
    table(["Job", "Rows/s", "Row due to result: p50 / p99 / max"], rows)


def by_turns(runs: int, *ways: Callable[[], float]) -> list[float]:
    """The median seconds of each way. They take turns, so that a slow spell of the machine falls on all alike."""
    return [statistics.median(times) for times in zip(*([way() for way in ways] for _ in range(runs)), strict=True)]


def must_agree(first: Path, second: Path) -> None:
    if not same_answer(first, second):
        raise Failed(f"{first.stem} and {second.stem} gave different answers")


def report_threads(args: argparse.Namespace, scratch: Path) -> None:
    def seconds(sql: str, threads: str) -> float:
        return drain(args.weir, sql, scratch / f"threads-{threads}.csv", "--threads", threads)[0].seconds

    rows = []
    for job, name in HEADLINES:
        sql = reading(job, dataset(args, name))
        one, two = by_turns(args.runs, partial(seconds, sql, "1"), partial(seconds, sql, "2"))
        must_agree(scratch / "threads-1.csv", scratch / "threads-2.csv")
        rows.append([job.title, f"{one:.3f}", f"{two:.3f}", f"{one / two:.2f}"])
    table(["From a file", "One thread, s", "Two threads, s", "Speed-up"], rows)


@contextmanager
def dashboard(weir: str, sql: str, output: Path, *flags: str) -> Iterator[tuple["subprocess.Popen[bytes]", int]]:
    """A job that prints to `output`, and the port of its dashboard."""
    command = [weir, "run", "--ui", "0", "--no-ui-token", *flags, "-e", sql]
    with output.open("wb") as file, running(command, output.parent, subprocess.PIPE, file.fileno()) as child:
        yield child, announced(child, "http://")


def watch(weir: str, sql: str, output: Path, answers: list[float]) -> float:
    """The seconds to drain a job while asking what its page asks. Adds the time of each view to `answers`."""
    start = time.perf_counter()
    with dashboard(weir, sql, output, "--drain") as (child, port), open(os.pidfd_open(child.pid), "rb") as ended:
        asked = start
        while not select.select([ended], [], [], max(asked + POLL_SECONDS - time.perf_counter(), 0))[0]:
            asked = time.perf_counter()
            try:
                if json.loads(get(port, "/status"))["queries"]:
                    answers.append(view(port)[0])
            except (OSError, HTTPException):
                if not select.select([ended], [], [], 1)[0]:  # Else the job ended during the request.
                    raise
        if child.wait() != 0:
            raise Failed(f"weir exited with {child.returncode} under --ui")
        return time.perf_counter() - start


def view(port: int, search: str = "") -> tuple[float, int]:
    """The seconds that the page waits for the first query's rows, and how many rows it is told of."""
    start = time.perf_counter()
    body = get(port, f"/queries/1{search}")
    return time.perf_counter() - start, json.loads(body)["total"]


def dashboard_cost(args: argparse.Namespace, sql: str, file: Path, rows: int, scratch: Path, *laps: str) -> None:
    """Loops a file into the socket that `sql` calls FEED, with and without --ui, into watched.csv and plain.csv."""
    answers: list[float] = []

    def seconds(watched: bool) -> float:
        with replay(args.weir, file, "--rate", "max", "--loop", "--limit", str(rows), *laps) as port:
            located = sql.replace("FEED", tcp(port))
            if watched:
                return watch(args.weir, located, scratch / "watched.csv", answers)
            return drain(args.weir, located, scratch / "plain.csv")[0].seconds

    plain, watched = by_turns(args.runs, partial(seconds, False), partial(seconds, True))
    table(
        [f"{rows:,} rows of {file.name}", "Value"],
        [
            ["Without `--ui`", f"{plain:.2f} s, {rows / plain:,.0f} rows/s"],
            ["With `--ui`, polled twice a second", f"{watched:.2f} s, {rows / watched:,.0f} rows/s"],
            ["Throughput lost", f"{1 - plain / watched:.1%}"],
            [
                f"`/queries/1` meanwhile, {len(answers)} times: p50 / p99 / max",
                quantiles(sorted(1000 * it for it in answers)) if answers else "",
            ],
        ],
    )


def report_ui(args: argparse.Namespace, scratch: Path) -> None:
    sql, file = reading(MINUTES, "FEED"), dataset(args, "sensors.csv")
    dashboard_cost(args, sql, file, round(60e6 * args.scale), scratch, "--time-column", "1")
    must_agree(scratch / "plain.csv", scratch / "watched.csv")


def report_keys(args: argparse.Namespace, scratch: Path) -> None:
    keys, laps, file = max(round(1e6 * args.scale), 1000), 10, scratch / "keys.csv"
    with file.open("wb") as lines:
        lines.writelines(b"%d,1\n" % key for key in range(keys))
    sql = """CREATE STREAM s (k BIGINT, n BIGINT) WITH (location = 'FEED');
        SELECT k, sum(n) AS n FROM s GROUP BY k EMIT CHANGES"""
    dashboard_cost(args, sql, file, laps * keys, scratch)
    for name in ("plain.csv", "watched.csv"):
        sums = f"SELECT k, sum(if(_op = 'insert', n, -n)) AS n FROM '{name}' GROUP BY k"
        run([args.weir, "run", "-e", f"SELECT count(*), min(n), max(n) FROM ({sums})"], scratch / "sums.csv")
        if (scratch / "sums.csv").read_text().splitlines()[1] != f"{keys},{laps},{laps}":
            raise Failed(f"the changes in {name} do not add up")

    rows = []
    with dashboard(args.weir, sql.replace("FEED", str(file)), scratch / "watched.csv") as (_, port):
        deadline = time.monotonic() + PATIENCE
        while not json.loads(get(port, "/status"))["queries"] or view(port)[1] < keys:
            if time.monotonic() > deadline:
                raise Failed(f"the dashboard shows {view(port)[1]} keys of {keys}")
            time.sleep(POLL_SECONDS)
        for search, expected in (("", keys), ("?key=123", sum("123" in str(key) for key in range(keys)))):
            times, totals = zip(*(view(port, search) for _ in range(11)), strict=True)
            if set(totals) != {expected}:
                raise Failed(f"/queries/1{search} found {totals} rows, not {expected}")
            rows.append([f"`/queries/1{search}`", f"{expected:,}", f"{1000 * statistics.median(times):.1f}"])
    table([f"{keys:,} keys, input quiet", "Rows that match", "Milliseconds"], rows)


def report_bad(args: argparse.Namespace, scratch: Path) -> None:
    rows = 10 * math.ceil(5e5 * args.scale)
    with ExitStack() as stack:
        lines = stack.enter_context(dataset(args, "sensors.csv").open("rb"))
        clean, dirty, kept = (stack.enter_context((scratch / name).open("wb")) for name in ("clean", "dirty", "kept"))
        for number, line in enumerate(islice(lines, rows), 1):
            clean.write(line)
            dirty.write(line if number % 10 else line.rpartition(b",")[0] + b",oops\n")
            kept.write(line if number % 10 else b"")

    def seconds(name: str, bad: int = 0) -> float:
        sql = reading(MINUTES, scratch / name).replace("WITH (", "WITH (on_bad_row = 'reject', ")
        with tempfile.TemporaryDirectory(dir=scratch) as rejects:
            flags = ("--rejects", f"{rejects}/rejects.jsonl")
            return drain(args.weir, sql, scratch / f"{name}.csv", *flags, bad=bad)[0].seconds

    good, mixed = by_turns(args.runs, partial(seconds, "clean"), partial(seconds, "dirty", rows // 10))
    seconds("kept")
    must_agree(scratch / "dirty.csv", scratch / "kept.csv")
    row = [f"{MINUTES.title}, {rows:,} rows", f"{good:.3f}", f"{mixed:.3f}", f"{mixed / good:.2f}"]
    table(["From a file", "Clean, s", "Every tenth row bad, s", "Ratio"], [row])


PARTS: dict[str, Callable[[argparse.Namespace, Path], None]] = {
    "throughput": report_throughput,
    "latency": report_latency,
    "pace": report_pace,
    "load": report_load,
    "threads": report_threads,
    "ui": report_ui,
    "keys": report_keys,
    "bad": report_bad,
}


def report(args: argparse.Namespace, scratch: Path) -> None:
    print(f"{os.cpu_count()} cores, shared with the sender; scale {args.scale:g}; median of {args.runs}.")
    for part in args.only:
        PARTS[part](args, scratch)


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    measure(report, parser)
