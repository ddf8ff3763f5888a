"""What state.py measures on live feeds: the wait for a result among many keys, and the cost of one more row."""

import functools
import random
import socket
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from feed import listener, read_output, running, tcp
from harness import Failed

BATCH_ROWS = 100
BATCHES = 300
SLOWEST_SECONDS = 10
"""A query that is slow for each batch gets fewer batches."""

RANKED = "SELECT * FROM (SELECT *, {} OVER (PARTITION BY {} ORDER BY {}) AS place FROM {}) WHERE place <= 3"
IN_TIME = "OVER (PARTITION BY k ORDER BY ts"
WINDOW = "TUMBLE(s, ts, INTERVAL '1' DAY)"
SUMS = "(SELECT id, k, sum(v) AS total FROM s GROUP BY id, k)"
# A query for each line of the table "What streams, and what it keeps" in docs/streaming.md. `{span}` is the time that
# the rows sent beforehand cover, so that a query which is bounded by it holds them all.
QUERIES = {
    "select": "SELECT id, v + 1 FROM s WHERE v > 10",
    "limit": "SELECT id FROM s LIMIT 1000000000",
    "tumble": f"SELECT window_start, k, sum(v) FROM {WINDOW} GROUP BY window_start, k",
    "hop": """SELECT window_start, k, sum(v) FROM HOP(s, ts, INTERVAL '1' DAY, INTERVAL '7' DAY)
        GROUP BY window_start, k""",
    "session": "SELECT window_start, k, sum(v) FROM SESSION(s, ts, INTERVAL '1' DAY) GROUP BY window_start, k",
    "group": "SELECT k, sum(v), max(v) FROM s GROUP BY k",
    "count-distinct": "SELECT k, count(DISTINCT v) FROM s GROUP BY k",
    "median": "SELECT k, median(v) FROM s GROUP BY k",
    "approx-percentile": "SELECT k, approx_percentile(v, 0.9) FROM s GROUP BY k",
    "select-distinct": "SELECT DISTINCT k, v FROM s",
    "order-limit": "SELECT id, v FROM s ORDER BY v DESC LIMIT 10",
    "top-n": RANKED.format("row_number()", "k", "v DESC", "s"),
    "top-n-ties": RANKED.format("rank()", "k", "v % 2", "s"),
    "top-n-window": RANKED.format("row_number()", "window_start, k", "v DESC", WINDOW),
    "order-time": "SELECT ts, id FROM delayed ORDER BY ts",
    "lag": f"SELECT id, lag(v) {IN_TIME}) FROM s",
    "rows-frame": f"SELECT id, sum(v) {IN_TIME} ROWS 3 PRECEDING), sum(v) {IN_TIME}) FROM s",
    "range-frame": f"SELECT id, sum(v) {IN_TIME} RANGE BETWEEN {{span}} PRECEDING AND CURRENT ROW) FROM s",
    "over-window": f"SELECT id, sum(v) OVER (PARTITION BY window_start, k) FROM {WINDOW}",
    "lead": f"SELECT id, lead(v) {IN_TIME}) FROM s",
    "updating-frame": f"""SELECT id, sum(v) {IN_TIME}
        RANGE BETWEEN {{span}} PRECEDING AND INTERVAL '0.002' SECOND FOLLOWING) FROM s""",
    "updating-total": "SELECT id, rank() OVER w, sum(v) OVER w FROM s WINDOW w AS (PARTITION BY k ORDER BY id)",
    "lookup-join": "SELECT s.id, t.v FROM s JOIN t ON s.k = t.id",
    "interval-join": """SELECT a.id, b.id FROM s a JOIN s b
        ON a.k = b.k AND b.ts BETWEEN a.ts + {span} AND a.ts + {span} + INTERVAL '0.002' SECOND""",
    "join": "SELECT a.id, b.v FROM s a JOIN s b ON a.k = b.id",
    "outer-join": "SELECT a.id, b.v FROM s a LEFT JOIN s b ON a.k = b.id",
    "semi-join": "SELECT id FROM s WHERE k IN (SELECT k FROM s WHERE v % 2 = 0)",
    "not-in": "SELECT id FROM s WHERE k NOT IN (SELECT k FROM s WHERE v % 2 = 0)",
    "reaggregate": f"SELECT k, sum(total), max(total) FROM {SUMS} GROUP BY k",
}
COLUMNS = "ts TIMESTAMP, id BIGINT, k BIGINT, v BIGINT"


@contextmanager
def fed(
    weir: str, sql: str, scratch: Path, *flags: str, stdout: int = subprocess.PIPE
) -> Iterator[tuple["subprocess.Popen[bytes]", socket.socket]]:
    """A running job, and the connection that its location `@feed` reads."""
    with listener() as server:
        command = [weir, "run", *flags, "-e", sql.replace("@feed", tcp(server.getsockname()[1]))]
        with running(command, scratch, stderr=subprocess.DEVNULL, stdout=stdout) as child:
            try:
                with server.accept()[0] as feed:
                    feed.settimeout(None)
                    feed.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    yield child, feed
            except OSError as error:
                raise Failed(f"{error}, with weir's exit status {child.poll()}, in: {sql}") from error


def waits(weir: str, keys: int, seconds: float, scratch: Path, *flags: str) -> list[float]:
    """Milliseconds from sending a batch to a running sum with `keys` keys, to the last of its changes, in order."""
    sql = "CREATE STREAM s (k BIGINT, n BIGINT) WITH (location = '@feed'); SELECT k, sum(n) FROM s GROUP BY k"
    with fed(weir, sql, scratch, *flags) as (child, feed):
        assert child.stdout is not None
        pipe = child.stdout.fileno()

        def fill() -> None:
            for start in range(0, keys, 10_000):
                feed.sendall(b"".join(b"%d,1\n" % key for key in range(start, min(start + 10_000, keys))))

        def await_lines(count: int) -> None:
            while count > 0:
                count -= read_output(pipe).count(b"\n")

        threading.Thread(target=fill, daemon=True).start()
        await_lines(1 + keys)
        times, rng = [], random.Random(1)
        end = time.perf_counter() + seconds
        while time.perf_counter() < end:
            rows = b"".join(b"%d,1\n" % key for key in rng.sample(range(keys), BATCH_ROWS))
            start = time.perf_counter()
            feed.sendall(rows)
            await_lines(2 * BATCH_ROWS)
            times.append(1000 * (time.perf_counter() - start))
    return sorted(times)


def cpu_seconds(pid: int) -> float:
    """The CPU time of all threads of another process. The clock's number is what `clock_getcpuclockid` gives."""
    return time.clock_gettime(~pid << 3 | 2)


def is_busy(pid: int) -> bool:
    """Whether a thread of the process runs, could run, or waits for the disk."""
    try:
        return any(path.read_text().rpartition(") ")[2][0] in "RD" for path in Path(f"/proc/{pid}/task").glob("*/stat"))
    except (FileNotFoundError, ProcessLookupError):
        return True  # A thread has just ended.


def await_idle(pid: int, checks: int) -> None:
    """Waits until the process is found idle `checks` times in a row, a millisecond apart."""
    idle = 0
    while idle < checks:
        time.sleep(0.001)
        idle = 0 if is_busy(pid) else idle + 1


def lines(start: int, end: int, keys: int) -> bytes:
    """Rows a millisecond apart, with scattered keys and values."""
    return b"".join(
        b"2025-05-01 %02d:%02d:%02d.%03d,%d,%d,%d\n"
        % (i // 3_600_000, i // 60_000 % 60, i // 1000 % 60, i % 1000, i, i * 7919 % keys, i * 48271 % 2147483647)
        for i in range(start, end)
    )


first_lines = functools.cache(lines)


def row_cost(weir: str, query: str, held: int, keys: int, scratch: Path) -> float:
    """The microseconds of CPU that a row costs, in small batches, once the query has taken `held` rows."""
    span = f"INTERVAL '{held // 1000}' SECOND"
    name, delay = ("delayed", span) if "delayed" in query else ("s", "INTERVAL '0' SECOND")
    sql = f"CREATE STREAM {name} ({COLUMNS}, WATERMARK FOR ts AS ts - {delay}) WITH (location = '@feed');"
    if "JOIN t " in query:
        (scratch / "table.csv").write_bytes(first_lines(0, held, keys))
        sql += f"CREATE TABLE t ({COLUMNS}) WITH (location = 'table.csv');"
    with fed(weir, sql + query.format(span=span), scratch, stdout=subprocess.DEVNULL) as (child, feed):
        feed.sendall(first_lines(0, held, keys))
        await_idle(child.pid, 10)
        time.sleep(0.2)
        await_idle(child.pid, 10)
        before, end, sent = cpu_seconds(child.pid), time.perf_counter() + SLOWEST_SECONDS, 0
        while sent < BATCHES * BATCH_ROWS and time.perf_counter() < end:
            feed.sendall(lines(held + sent, held + sent + BATCH_ROWS, keys))
            sent += BATCH_ROWS
            await_idle(child.pid, 2)
        await_idle(child.pid, 10)
        if child.poll() is not None:
            raise Failed(f"weir exited with {child.returncode} in: {query}")
        return 1e6 * (cpu_seconds(child.pid) - before) / sent
