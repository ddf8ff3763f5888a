#!/usr/bin/env python3
"""Kills a job at random moments and checks its sinks, and measures what checkpoints and the socket log cost.

Needs Linux, and no Python packages. All traffic is on loopback. The report goes to standard output as Markdown.
"""

import argparse
import json
import os
import random
import shutil
import sqlite3
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from feed import latencies, reading, replay, tcp
from harness import Failed, dataset, measure, options, run, table
from jobs import MINUTES, VENDORS, Job

KILLED = """CREATE STREAM s (t BIGINT, k INT, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts) WITH (location = 'in.log*');
CREATE TABLE copied (t BIGINT, n INT) WITH (location = 'copied/', format = 'json');
CREATE TABLE minutes (began BIGINT, n BIGINT) WITH (location = 'minutes.jsonl');
CREATE TABLE totals (k INT, n BIGINT, PRIMARY KEY (k)) WITH (location = 'sqlite://out.db', table = 'totals');
CREATE TABLE wide (k INT, n BIGINT) WITH (location = 'wide/', format = 'json');
INSERT INTO wide SELECT int(trim(p)), sum(n) FROM (SELECT rpad(string(t % 5000), 2000, ' ') p, n FROM s) GROUP BY p;
INSERT INTO copied SELECT t, n FROM s;
INSERT INTO minutes SELECT bigint(window_start), sum(n) FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY window_start;
INSERT INTO totals SELECT k, sum(n) FROM s GROUP BY k;"""


# The keys of `wide` come to 10 MB, so its state spills, and its runs are merged in the background.
KILLED_MEMORY = "4MB"


def has_unfinished_run(folder: Path) -> bool:
    """Whether a kill has come in the middle of a spill, a merge or a checkpoint's write of state."""
    return any(not path.read_bytes().endswith(b"weirrun2") for path in folder.glob(".weir/*/state/*.run"))


def kill_often(weir: str, kills: int, folder: Path) -> str:
    """Each run is killed within its first commits, while rows come and the log is now and then rotated."""
    rng, rows, bad, unfinished = random.Random(1), list[tuple[int, int, int]](), 0, 0
    command = [weir, "run", "-e", KILLED, "--memory-limit", KILLED_MEMORY]
    folder.mkdir()
    log = folder / "in.log"

    def drain() -> None:
        job = subprocess.run(
            [*command, "--drain"],
            cwd=folder,
            check=False,
            capture_output=True,
            text=True,
        )
        if job.returncode != 0:
            raise Failed(job.stderr)

    for kill in range(kills):
        if kill % 50 == 49:
            # On a slow machine, a backlog would keep every later run from reaching a commit.
            drain()
            log.rename(folder / f"in.log.{kill}")
        new = [(len(rows) + at, rng.randrange(500), rng.randrange(100)) for at in range(rng.randrange(1, 200))]
        with log.open("a") as file:
            file.write("".join(f"{t},{k},{n}\n" for t, k, n in new) + f"{kill},bad,row\n")
        rows, bad = rows + new, bad + 1
        flags = ["--drain"] * (kill % 3 > 0)
        with subprocess.Popen([*command, *flags], cwd=folder, stderr=subprocess.PIPE, text=True) as job:
            time.sleep(rng.uniform(0.005, 0.1))
            job.kill()
            if (said := job.communicate()[1]) and job.returncode == 1:
                raise Failed(f"run {kill}: {said}")
        unfinished += has_unfinished_run(folder)
    drain()

    def lines(pattern: str) -> list[tuple[int, ...]]:
        files = (path.read_text().splitlines() for path in folder.glob(pattern))
        return sorted(tuple(json.loads(line).values()) for file in files for line in file)

    minutes, totals, wide = Counter[int](), Counter[int](), Counter[int]()
    for t, k, n in rows:
        minutes[t // 60 * 60] += n
        totals[k] += n
        wide[t % 5000] += n
    with closing(sqlite3.connect(folder / "out.db")) as database:
        stored = sorted(database.execute("SELECT k, n FROM totals"))
    got = [
        lines("copied/*.jsonl"),
        lines("minutes.jsonl"),
        lines("wide/*.jsonl"),
        stored,
    ]
    want = [
        [(t, n) for t, _, n in rows],
        sorted(minutes.items()),
        sorted(wide.items()),
        sorted(totals.items()),
    ]
    if got != want or len(lines(".weir/*/rejects.jsonl")) != bad:
        raise Failed("a row was lost or doubled")
    return f"{len(rows):,} rows and {bad:,} rejects, none lost or doubled; {unfinished:,} cut a run of state short"


def seconds(
    args: argparse.Namespace,
    job: Job,
    location: Path | str,
    flags: list[str],
    scratch: Path,
) -> float:
    shutil.rmtree(scratch / "state", ignore_errors=True)
    return run(
        [args.weir, "run", "--drain", *flags, "-e", reading(job, location)],
        scratch / "out.csv",
    ).seconds


def costs(args: argparse.Namespace, job: Job, name: str, scratch: Path) -> list[str]:
    file, times = dataset(args, name), list[list[float]]()
    for _ in range(args.runs):
        times.append([seconds(args, job, file, flags, scratch) for flags in ([], ["--state", "state"])])
        for flags in ([], ["--state", "state"]):
            with replay(args.weir, file, "--rate", "max") as port:
                times[-1].append(seconds(args, job, tcp(port), flags, scratch))
    rates = [file.stat().st_size / 1e6 / statistics.median(column) for column in zip(*times, strict=True)]
    pairs = ((rates[0], rates[1]), (rates[2], rates[3]))
    return [
        job.title,
        *(f"{bare:,.0f} / {kept:,.0f} ({kept / bare - 1:+.0%})" for bare, kept in pairs),
    ]


def disk_rate(scratch: Path) -> float:
    block, start = os.urandom(1 << 20), time.perf_counter()
    with tempfile.TemporaryFile(dir=scratch) as file:
        for _ in range(1000):
            file.write(block)
        os.fsync(file.fileno())
        return 1000 * len(block) / 1e6 / (time.perf_counter() - start)


def recovery(weir: str, keys: int, folder: Path) -> float:
    """The seconds that a run takes to restore a sum for each of `keys` keys, add one row, and commit."""
    folder.mkdir()
    sql = "CREATE STREAM s (k BIGINT, n BIGINT) WITH (location = 'in.csv'); SELECT k, sum(n) FROM s GROUP BY k"
    for text in ("".join(f"{key},1\n" for key in range(keys)), "7,1\n"):
        with (folder / "in.csv").open("a") as file:
            file.write(text)
        cost = run([weir, "run", "--drain", "--state", "state", "-e", sql], folder / "out.csv")
    if "insert,7,2" not in (folder / "out.csv").read_text():
        raise Failed("the state was not restored")
    return cost.seconds


def many_files(weir: str, count: int, folder: Path) -> str:
    (folder / "in").mkdir(parents=True)
    sql = "CREATE STREAM s (k BIGINT, n BIGINT) WITH (location = 'in/'); SELECT sum(n) FROM s"
    times = []
    for numbers in (range(count), [count]):
        for number in numbers:
            (folder / f"in/{number}.csv").write_text(f"k,n\n{number},1\n")
        times.append(
            run(
                [weir, "run", "--drain", "--state", "state", "-e", sql],
                folder / "out.csv",
            ).seconds
        )
    if not (folder / "out.csv").read_text().endswith(f"insert,{count + 1}\n"):
        raise Failed("a file was lost or read twice")
    return f"{times[0]:.2f} s / {times[1]:.2f} s"


def report(args: argparse.Namespace, scratch: Path) -> None:
    rows = [
        costs(args, VENDORS, "taxi.csv", scratch),
        costs(args, MINUTES, "sensors.csv", scratch),
    ]
    table(["MB/s without / with a checkpoint", "From a file", "From a socket"], rows)
    delays = latencies(args.weir, scratch, "--state", "printed")
    keys, files = int(1e6 * args.scale), int(1e5 * args.scale)
    table(
        ["Measure", "Value"],
        [
            ["The disk's own write rate", f"{disk_rate(scratch):,.0f} MB/s"],
            [
                "Row due to result printed, with a checkpoint: p99",
                f"{delays[len(delays) * 99 // 100]:.2f} ms",
            ],
            [
                f"A run that resumes {keys:,} keys, start to exit",
                f"{recovery(args.weir, keys, scratch / 'keys'):.2f} s",
            ],
            [
                f"Draining {files:,} files / one more",
                many_files(args.weir, files, scratch / "files"),
            ],
            [
                f"{args.kills:,} SIGKILLs",
                kill_often(args.weir, args.kills, scratch / "killed"),
            ],
        ],
    )


if __name__ == "__main__":
    parser = options(__doc__)
    parser.add_argument(
        "--kills",
        type=int,
        default=1000,
        help="how often to kill the job (default: 1000)",
    )
    measure(report, parser)
