#!/usr/bin/env python3
"""Measures what state costs: a small batch among many keys, a fine hop beside a tumble, and memory over a long feed.

Needs Linux, and no Python packages. All traffic is on loopback. The report goes to standard output as Markdown.
"""

import argparse
import random
import socket
import statistics
import subprocess
import threading
import time
from pathlib import Path

from feed import drain, listener, read_output, replay, running, tcp
from harness import Failed, dataset, measure, median, options, table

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


def touch_few(weir: str, keys: int, scratch: Path) -> list[float]:
    """Milliseconds from sending 100 rows of a running sum with `keys` keys, to the last of their 200 changes."""
    with listener() as server:
        sql = f"""CREATE STREAM s (k BIGINT, n BIGINT) WITH (location = '{tcp(server.getsockname()[1])}');
            SELECT k, sum(n) FROM s GROUP BY k"""
        with running([weir, "run", "-e", sql], scratch) as child, server.accept()[0] as feed:
            assert child.stdout is not None
            pipe = child.stdout.fileno()
            feed.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

            def fill() -> None:
                for start in range(0, keys, 10_000):
                    feed.sendall(b"".join(b"%d,1\n" % key for key in range(start, min(start + 10_000, keys))))

            def await_lines(count: int) -> None:
                while count > 0:
                    count -= read_output(pipe).count(b"\n")

            threading.Thread(target=fill, daemon=True).start()
            await_lines(1 + keys)
            times, rng = [], random.Random(1)
            for _ in range(500):
                rows = b"".join(b"%d,1\n" % key for key in rng.sample(range(keys), 100))
                start = time.perf_counter()
                feed.sendall(rows)
                await_lines(200)
                times.append(1000 * (time.perf_counter() - start))
            child.kill()  # Before the feed closes, or it reports a lost connection.
    return sorted(times)


def peak(weir: str, file: Path, query: str, rows: int, scratch: Path) -> str:
    with replay(weir, file, "--rate", "max", "--loop", "--time-column", "1", "--limit", str(rows)) as port:
        sql = READINGS.format(tcp(port)) + query
        if "warning" in subprocess.run([weir, "check", "-e", sql], capture_output=True, text=True, check=True).stdout:
            raise Failed(f"`weir check` does not call this bounded: {query}")
        return f"{drain(weir, sql, scratch / 'long.csv')[0].peak_mb:,.0f}"


def report(args: argparse.Namespace, scratch: Path) -> None:
    file, keys, rows = dataset(args, "sensors.csv"), int(5e6 * args.scale), int(1e8 * args.scale)
    peaks = [
        [name, *(peak(args.weir, file, query, count, scratch) for count in (rows // 10, rows))]
        for name, query in BOUNDED.items()
    ]
    table(["Peak memory, MB", f"{rows // 10:,} rows", f"{rows:,} rows"], peaks)

    def seconds(window: str) -> float:
        sql = READINGS.format(file) + BY_TYPE.format(window)
        return median([drain(args.weir, sql, scratch / "out.csv")[0] for _ in range(args.runs)]).seconds

    tumble, hop = seconds(f"TUMBLE(s, ts, {SECOND})"), seconds(f"HOP(s, ts, {SECOND}, {HOUR})")
    times = touch_few(args.weir, keys, scratch)
    quantiles = f"{statistics.median(times):.2f} / {times[len(times) * 99 // 100]:.2f} ms"
    table(
        ["Measure", "Value"],
        [
            [f"100 rows among {keys:,} live keys, sent to printed: p50 / p99", quantiles],
            ["Hop of an hour by a second / tumble of a second", f"{hop:.3f} s / {tumble:.3f} s = {hop / tumble:.2f}"],
        ],
    )


if __name__ == "__main__":
    measure(report, options(__doc__))
