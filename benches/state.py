#!/usr/bin/env python3
"""Measures what state costs. The parts, for --only:

  jobs      ten stateful jobs with a checkpoint, into a directory, beside DuckDB computing the same result once
  variants  the same with other numbers of keys, text and compound keys, and one hot key
  wait      the wait for a result among 2.5 keys for each of --rows, with and without a checkpoint
  growth    the cost of one more row at a state of an 80th of --rows, and at ten times that
  spill     a state of ten times --memory-limit: speed and peak memory
  resume    the time to a first result on resuming
  bounded   the peak memory of queries whose state is freed, over a long feed, and a fine hop beside a tumble

Needs Linux. Installs DuckDB and generates the data on first need. All traffic is on loopback. The report goes to
standard output as Markdown, and progress to standard error. Exits with 1 if a job fails or an answer differs.
"""

import argparse
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from feed import drain, read_output, replay, running, tcp
from harness import Cost, Failed, dataset, measure, median, note, options, table
from peers import enter_venv
from state_feeds import BATCH_ROWS, QUERIES, row_cost, waits
from state_jobs import JOBS, MANY, PLAIN, VARIANTS, Job, Shape, Workload, duckdb

LEAST_LIMIT_MB = 16
READINGS = """CREATE STREAM s (type STRING, ts TIMESTAMP, device STRING, room INT, reading DOUBLE,
    WATERMARK FOR ts AS ts - INTERVAL '5' SECOND) WITH (location = '{}');"""
SECOND, MINUTE, HOUR = (f"INTERVAL '1' {unit}" for unit in ("SECOND", "MINUTE", "HOUR"))
BY_TYPE = "SELECT window_start, type, avg(reading) FROM {} GROUP BY window_start, type"
BY_MINUTE = f"TUMBLE(s, ts, {MINUTE})"
BOUNDED = {
    "tumble": BY_TYPE.format(BY_MINUTE),
    "hop": BY_TYPE.format(f"HOP(s, ts, {MINUTE}, {HOUR})"),
    "session": f"""SELECT window_start, device, count(*) FROM SESSION((SELECT * FROM s WHERE reading > 4400), ts, {SECOND})
        GROUP BY window_start, device""",
    "distinct count in a window": f"SELECT window_end, count(DISTINCT reading) FROM {BY_MINUTE} GROUP BY window_end",
    "top three of a window": f"""SELECT * FROM (SELECT window_start, device, row_number() OVER
        (PARTITION BY window_start ORDER BY reading DESC) AS place FROM {BY_MINUTE}) WHERE place <= 3""",
    "join with a time bound": f"""SELECT a.ts, b.ts FROM s a JOIN s b ON a.device = b.device AND a.reading = b.reading
        AND b.ts BETWEEN a.ts + {SECOND} AND a.ts + {MINUTE} WHERE a.reading > 4400 AND b.reading > 4400""",
}


def binaries(args: argparse.Namespace) -> dict[str, str]:
    return {"weir": args.weir} | ({"baseline": args.baseline} if args.baseline else {})


def chosen(args: argparse.Namespace, defaults: Sequence[str] | None = None) -> list[Job]:
    names = args.jobs or defaults
    return [job for job in JOBS if names is None or job.name in names]


def emptied(directory: Path) -> Path:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    return directory


class Trial:
    """One job on one workload: DuckDB's cost, and weir's runs, whose results must equal DuckDB's."""

    def __init__(self, args: argparse.Namespace, job: Job, shape: Shape, scratch: Path) -> None:
        self.job = job
        self.runs: int = args.runs
        self.workload = Workload(args.data, args.rows, shape)
        self.directory = scratch / "job"
        expected = scratch / "expected.csv"
        script = self.workload.duckdb_script(job, expected, max(args.threads))
        self.duckdb = median([duckdb(script)[0] for _ in range(self.runs)])
        self.digest = self.workload.digest(job, expected)
        expected.unlink()

    def run(self, weir: str, threads: int, *flags: str) -> Cost:
        script = self.workload.weir_script(self.job)
        flags = ("--state", "state", "--threads", str(threads), *flags)
        cost = median([drain(weir, script, emptied(self.directory) / "stdout", *flags)[0] for _ in range(self.runs)])
        digest = self.workload.digest(self.job, self.directory / "out" / "*.csv")
        name = f"{self.job.name} on {self.workload.shape.name} keys, {weir} {' '.join(flags)}"
        if digest != self.digest:
            raise Failed(f"{name}: the row count and hash are {digest}, and DuckDB's are {self.digest}")
        note(f"{name}: {cost.seconds:.2f} s, {cost.cpu_seconds:.2f} s of CPU; DuckDB {self.duckdb.seconds:.2f} s")
        return cost


def beside_duckdb(args: argparse.Namespace, shape: Shape, scratch: Path) -> None:
    *fewer, most = sorted(args.threads)
    others = {f"--threads {threads}": (args.weir, threads) for threads in fewer}
    if args.baseline:
        others["Baseline"] = (args.baseline, most)
    rows, ratios = [], []
    for job in chosen(args):
        trial = Trial(args, job, shape, scratch)
        cost = trial.run(args.weir, most)
        times = [trial.duckdb.seconds, *(trial.run(weir, threads).seconds for weir, threads in others.values())]
        ratios.append([seconds / cost.seconds for seconds in times])
        own = [f"{cost.seconds:.2f}", f"{cost.cpu_seconds:.2f}", f"{cost.peak_mb:,.0f}"]
        beside = [cell for seconds in times for cell in (f"{seconds:.2f}", f"{seconds / cost.seconds:.2f}")]
        rows.append([job.title, *own, *beside])
    for title, summarize in (("Geometric mean", statistics.geometric_mean), ("Lowest", min)):
        summary = [cell for column in zip(*ratios, strict=True) for cell in ("", f"{summarize(column):.2f}")]
        rows.append([title, "", "", "", *summary])
    header = [cell for name in ("DuckDB", *others) for cell in (f"{name}, s", "Over weir")]
    table([f"{args.rows:,} rows, {shape.name} keys", f"weir, {most} threads, s", "CPU, s", "Peak MB", *header], rows)


def jobs(args: argparse.Namespace, scratch: Path) -> None:
    beside_duckdb(args, PLAIN, scratch)


def variants(args: argparse.Namespace, scratch: Path) -> None:
    for shape in VARIANTS:
        if not args.keys or shape.name in args.keys:
            beside_duckdb(args, shape, scratch)


def wait(args: argparse.Namespace, scratch: Path) -> None:
    keys, rows = args.rows * 5 // 2, []
    for name, weir in binaries(args).items():
        for title, flags in (("without", []), ("with", ["--state", "state"])):
            times = waits(weir, keys, args.seconds, emptied(scratch / "job"), *flags)
            quantiles = (statistics.median(times), times[len(times) * 99 // 100], times[-1])
            pace = len(times) * BATCH_ROWS / args.seconds
            rows.append([f"{name}, {title} a checkpoint", f"{pace:,.0f}", *(f"{ms:.2f}" for ms in quantiles)])
    table([f"{BATCH_ROWS} rows among {keys:,} keys, sent to printed", "Rows/s", "p50, ms", "p99", "Longest"], rows)


def growth(args: argparse.Namespace, scratch: Path) -> None:
    small = max(1000, args.rows // 80)

    def cells(weir: str, query: str, is_hot: bool) -> list[str]:
        few, many = (
            statistics.median(
                row_cost(weir, query, held, 1 if is_hot else held // 4, scratch) for _ in range(args.runs)
            )
            for held in (small, 10 * small)
        )
        return [f"{few:.2f} / {many:.2f}", f"{many / few:.2f}"]

    for name, weir in binaries(args).items():
        rows = []
        for title, query in QUERIES.items():
            if not args.queries or title in args.queries:
                rows.append([title, *cells(weir, query, is_hot=False), *cells(weir, query, is_hot=True)])
                note(" ".join(rows[-1]))
        title = f"{name}: µs of CPU a row, after {small:,} / {10 * small:,} rows"
        table([title, "Four rows a key", "Ratio", "One key", "Ratio"], rows)


def spill(args: argparse.Namespace, scratch: Path) -> None:
    """Takes a job's state to be its peak memory without a limit, less that of a job with no state."""
    workload, threads, rows = Workload(args.data, args.rows, MANY), max(args.threads), []
    stateless = workload.stream("orders", workload.file("orders")) + "SELECT * FROM orders WHERE amount < 0"
    floor = drain(args.weir, stateless, scratch / "stdout", "--threads", str(threads))[0].peak_mb
    for job in chosen(args, ["sums", "latest", "nested", "distinct", "hourly"]):
        trial = Trial(args, job, MANY, scratch)
        free = trial.run(args.weir, threads)
        limit = max(LEAST_LIMIT_MB, round((free.peak_mb - floor) / 10))
        held = trial.run(args.weir, threads, "--memory-limit", f"{limit}MB")
        times = [f"{free.seconds:.2f} / {held.seconds:.2f}", f"{free.seconds / held.seconds:.2f}"]
        peaks = [f"{free.peak_mb:,.0f} / {held.peak_mb:,.0f}", f"{1.25 * limit + 120:,.0f}"]
        rows.append([job.title, str(limit), *times, *peaks])
    table(["Job", "Limit, MB", "Seconds without / with", "Speed", "Peak MB without / with", "Allowed"], rows)


def process_figure(pid: int, file: str, name: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def resume(args: argparse.Namespace, scratch: Path) -> None:
    workload, rows = Workload(args.data, args.rows, MANY), []
    for name, weir in binaries(args).items():
        directory = emptied(scratch / "job")
        inputs = emptied(directory / "in")
        os.link(workload.file("orders"), inputs / "orders.csv")
        sql = workload.stream("orders", inputs) + "SELECT account, count(*), sum(amount) FROM orders GROUP BY account"
        drain(weir, sql, directory / "stdout", "--state", "state")
        stored = sum(path.stat().st_size for path in (directory / "state").rglob("*") if path.is_file())
        # An amount that no sum comes near tells this row's result from any other.
        (inputs / "more.csv").write_text("2025-05-02 08:00:00,0,1,1,1,-2000000000\n")
        start = time.perf_counter()
        with running([weir, "run", "--state", "state", "-e", sql], directory, stderr=subprocess.DEVNULL) as child:
            assert child.stdout is not None
            while b",-" not in read_output(child.stdout.fileno()):
                pass
            seconds = time.perf_counter() - start
            read, peak = process_figure(child.pid, "io", "rchar"), 1024 * process_figure(child.pid, "status", "VmHWM")
        rows.append([name, f"{seconds:.3f}", *(f"{size / 1e6:,.1f}" for size in (stored, read, peak))])
    table([f"Resuming sums of {args.rows:,} rows", "First result, s", "Checkpoint, MB", "Read, MB", "Peak MB"], rows)


def bounded(args: argparse.Namespace, scratch: Path) -> None:
    args.scale = args.rows / 8e6
    file, rows = dataset(args, "sensors.csv"), int(1e8 * args.scale)

    def peak(query: str, count: int) -> str:
        with replay(args.weir, file, "--rate", "max", "--loop", "--time-column", "1", "--limit", str(count)) as port:
            sql = READINGS.format(tcp(port)) + query
            check = subprocess.run([args.weir, "check", "-e", sql], capture_output=True, text=True, check=True)
            if "warning" in check.stdout:
                raise Failed(f"`weir check` does not call this bounded: {query}")
            return f"{drain(args.weir, sql, scratch / 'long.csv')[0].peak_mb:,.0f}"

    def seconds(window: str) -> float:
        sql = READINGS.format(file) + BY_TYPE.format(window)
        return median([drain(args.weir, sql, scratch / "out.csv")[0] for _ in range(args.runs)]).seconds

    peaks = [[name, peak(query, rows // 10), peak(query, rows)] for name, query in BOUNDED.items()]
    table(["Peak memory, MB", f"{rows // 10:,} rows", f"{rows:,} rows"], peaks)
    tumble, hop = seconds(f"TUMBLE(s, ts, {SECOND})"), seconds(f"HOP(s, ts, {SECOND}, {HOUR})")
    times = [f"{tumble:.3f}", f"{hop:.3f}", f"{hop / tumble:.2f}"]
    table(["Tumble of a second, s", "Hop of an hour by a second, s", "Ratio"], [times])


PARTS: dict[str, Callable[[argparse.Namespace, Path], None]] = {
    part.__name__: part for part in (jobs, variants, wait, growth, spill, resume, bounded)
}


def report(args: argparse.Namespace, scratch: Path) -> None:
    if args.sql:
        shape = next((shape for shape in VARIANTS if shape.name in (args.keys or [])), PLAIN)
        print(Workload(args.data, args.rows, shape).weir_script(next(job for job in JOBS if job.name == args.sql)))
        return
    for name in args.only:
        PARTS[name](args, scratch)


def arguments() -> argparse.ArgumentParser:
    parser = options(__doc__, sized=False)
    names, shapes = [job.name for job in JOBS], [shape.name for shape in VARIANTS]
    add = parser.add_argument
    add("--baseline", type=lambda path: str(Path(path).resolve()), metavar="WEIR", help="another binary to measure")
    add("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help="run only these parts")
    add("--jobs", nargs="+", choices=names, metavar="JOB", help="for jobs, variants and spill: %(choices)s")
    add("--keys", nargs="+", choices=shapes, metavar="KIND", help="for variants and --sql: %(choices)s")
    add("--queries", nargs="+", choices=QUERIES, metavar="QUERY", help="for growth: %(choices)s")
    add("--rows", type=int, default=8_000_000, help="rows of input (default: %(default)s)")
    add("--runs", type=int, default=3, help="runs to take the median of (default: %(default)s)")
    add("--threads", type=int, nargs="+", default=[1, 2], metavar="N", help="DuckDB gets the most (default: 1 2)")
    add("--seconds", type=float, default=30, help="how long `wait` sends updates (default: %(default)s)")
    add("--sql", choices=names, metavar="JOB", help="only print this job's script, which writes to out/")
    return parser


if __name__ == "__main__":
    enter_venv()
    measure(report, arguments())
