"""The stateful jobs that state.py runs on files, in weir's SQL and in DuckDB's, and their generated data.

Run as a script, this executes its argument in DuckDB, and prints the cost and the result as JSON. That keeps DuckDB's
memory out of the measuring process, and its start-up out of the time.
"""

import json
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from datasets import MACROS
from harness import Cost, Failed, cached, note


@dataclass(frozen=True)
class Shape:
    """What the keys look like. Orders have a unique `id`, and are grouped by `account`, `device` and `region`."""

    name: str
    counts: tuple[int, int, int] = (2_000_000, 50_000, 5_000)
    """How many accounts, devices and regions 8 million rows are drawn from. Accounts scale with the rows."""
    is_text: bool = False
    is_compound: bool = False
    """Whether the text column `tenant` is part of every key."""
    hot_percent: int = 0
    """The share of the rows that have one and the same account, device and region."""

    @property
    def key_type(self) -> str:
        return "STRING" if self.is_text else "BIGINT"


PLAIN = Shape("plain")
MANY = Shape("many", counts=(32_000_000, 1_000_000, 200_000))
VARIANTS = (
    Shape("few", counts=(20_000, 500, 20)),
    MANY,
    Shape("text", is_text=True),
    Shape("compound", is_compound=True),
    Shape("hot", hot_percent=50),
)


@dataclass(frozen=True)
class Job:
    """In the SQL, `{by}` stands before a key and `{by_column}` before a key's declaration, for a compound key."""

    name: str
    title: str
    columns: str
    weir: str
    duckdb: str | None = None
    """Where it differs from weir's."""


JOBS = (
    Job(
        "sums",
        "Sums by key",
        "{by_column}account {key}, n BIGINT, total BIGINT",
        "SELECT {by}account, count(*), sum(amount) FROM orders GROUP BY {by}account",
    ),
    Job(
        "latest",
        "Latest row by key",
        "{by_column}account {key}, ts TIMESTAMP, amount INT",
        """SELECT {by}account, ts, amount FROM (SELECT {by}account, ts, amount,
            row_number() OVER (PARTITION BY {by}account ORDER BY ts DESC) AS place FROM orders) WHERE place = 1""",
    ),
    Job(
        "nested",
        "Aggregate of an aggregate",
        "n BIGINT, accounts BIGINT, total BIGINT",
        """SELECT n, count(*), sum(total)
            FROM (SELECT {by}account, count(*) AS n, sum(amount) AS total FROM orders GROUP BY {by}account)
            GROUP BY n""",
    ),
    Job(
        "distinct",
        "`count(DISTINCT)`",
        "{by_column}region {key}, accounts BIGINT",
        "SELECT {by}region, count(DISTINCT account) FROM orders GROUP BY {by}region",
    ),
    Job(
        "join",
        "Interval join",
        "id {key}, ordered TIMESTAMP, amount INT, paid INT",
        """SELECT o.id, o.ts, o.amount, p.paid FROM orders o JOIN payments p
            ON {same_tenant}o.id = p.id AND p.ts BETWEEN o.ts AND o.ts + INTERVAL '1' MINUTE""",
    ),
    Job(
        "moving",
        "Moving sum over a minute",
        "ts TIMESTAMP, region {key}, total BIGINT",
        """SELECT ts, region, sum(amount) OVER (PARTITION BY {by}region ORDER BY ts
            RANGE BETWEEN INTERVAL '1' MINUTE PRECEDING AND CURRENT ROW) FROM orders""",
    ),
    Job(
        "lag",
        "`lag`",
        "ts TIMESTAMP, device {key}, change INT",
        "SELECT ts, device, amount - lag(amount) OVER (PARTITION BY {by}device ORDER BY ts) FROM orders",
    ),
    Job(
        "sessions",
        "Sessions",
        "{by_column}device {key}, started TIMESTAMP, n BIGINT, total BIGINT",
        """SELECT {by}device, window_start, count(*), sum(amount) FROM SESSION(orders, ts, INTERVAL '1' MINUTE)
            GROUP BY {by}device, window_start""",
        """SELECT {by}device, min(ts), count(*), sum(amount) FROM (
            SELECT *, count(*) FILTER (is_first) OVER (PARTITION BY {by}device ORDER BY ts ROWS UNBOUNDED PRECEDING)
                AS session
            FROM (SELECT *, ts >= lag(ts) OVER (PARTITION BY {by}device ORDER BY ts) + INTERVAL '1' MINUTE AS is_first
                  FROM orders))
            GROUP BY {by}device, session""",
    ),
    Job(
        "top",
        "Top three",
        "{by_column}device {key}, ts TIMESTAMP, amount INT",
        """SELECT {by}device, ts, amount FROM (SELECT {by}device, ts, amount,
            row_number() OVER (PARTITION BY {by}device ORDER BY amount DESC, ts) AS place FROM orders)
            WHERE place <= 3""",
    ),
    Job(
        "hourly",
        "Hourly sums",
        "started TIMESTAMP, {by_column}account {key}, total BIGINT",
        """SELECT window_start, {by}account, sum(amount) FROM TUMBLE(orders, ts, INTERVAL '1' HOUR)
            GROUP BY window_start, {by}account""",
        "SELECT date_trunc('hour', ts) AS started, {by}account, sum(amount) FROM orders GROUP BY started, {by}account",
    ),
)
INPUTS = {
    "orders": "ts TIMESTAMP, {by_column}id {key}, account {key}, device {key}, region {key}, amount INT",
    "payments": "ts TIMESTAMP, {by_column}id {key}, paid INT",
}


def duckdb(sql: str) -> tuple[Cost, list[list[str]]]:
    """Runs statements in a process of their own, and gives the last one's rows as text."""
    done = subprocess.run([sys.executable, __file__, sql], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise Failed(f"DuckDB exited with {done.returncode}: {done.stderr.strip()[-1500:]}")
    answer = json.loads(done.stdout)
    return Cost(answer["seconds"], 0, answer["cpu_seconds"]), answer["rows"]


@dataclass(frozen=True)
class Workload:
    """Generated orders, one a millisecond and up to a second out of order, and payments for half of them."""

    root: Path
    rows: int
    shape: Shape

    def fill_in(self, sql: str) -> str:
        is_compound = self.shape.is_compound
        return sql.format(
            key=self.shape.key_type,
            by="tenant, " if is_compound else "",
            by_column="tenant STRING, " if is_compound else "",
            same_tenant="o.tenant = p.tenant AND " if is_compound else "",
        )

    def generator(self, name: str) -> str:
        """DuckDB's query for the rows of an input. No two orders have the same time, so every result is fixed."""
        shape = self.shape

        def key(number: str) -> str:
            return f"printf('key-%016x', hash({number}))" if shape.is_text else number

        def drawn(salt: int, count: int) -> str:
            return key(f"if(pick(i, 0, 100) < {shape.hot_percent}, 0, pick(i, {salt}, {count}))")

        def at(milliseconds: str) -> str:
            return f"TIMESTAMP '2025-05-01 08:00:00' + to_milliseconds({milliseconds})"

        tenant = "one_of(i, 1, ['north', 'south']), " if shape.is_compound else ""
        if name == "payments":
            paid_at = at("i + 30000 + pick(i, 2, 2000)")
            return f"SELECT {paid_at}, {tenant}{key('i')}, pick(i, 3, 10000) FROM range(0, {self.rows}, 2) t(i)"
        accounts, devices, regions = shape.counts
        accounts = max(1, accounts * self.rows // 8_000_000)
        return f"""SELECT {at("xor(i, pick(i // 1024, 4, 1024))")}, {tenant}{key("i")}, {drawn(5, accounts)},
            {drawn(6, devices)}, {drawn(7, regions)}, pick(i, 8, 10000) FROM range({self.rows}) t(i)"""

    def file(self, name: str) -> Path:
        """The path of an input, which is generated on first need."""
        path = self.root.resolve() / f"state-{self.rows}" / f"{name}-{self.shape.name}.csv"
        if not path.exists():
            note(f"generating {path}")
            path.parent.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".part")
            duckdb(f"{MACROS} COPY ({self.generator(name)}) TO '{partial}' (FORMAT csv, HEADER false)")
            partial.rename(path)
        return cached(path)

    def stream(self, name: str, location: Path) -> str:
        return f"""CREATE STREAM {name} ({self.fill_in(INPUTS[name])}, WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)
            WITH (location = '{location}', format = 'csv', header = 'false');\n"""

    def weir_script(self, job: Job) -> str:
        """Writes the job's result to the directory `out`."""
        streams = "".join(self.stream(name, self.file(name)) for name in INPUTS if name in job.weir)
        columns = self.fill_in(job.columns)
        sink = f"CREATE TABLE result ({columns}) WITH (location = 'out/', format = 'csv', header = 'true');"
        return f"{streams}{sink}\nINSERT INTO result {self.fill_in(job.weir)};"

    def read_csv(self, path: Path, columns: str, header: bool) -> str:
        types = dict(column.split() for column in self.fill_in(columns).split(", "))
        return f"read_csv('{path}', columns = {types}, header = {header}, auto_detect = false)"

    def duckdb_script(self, job: Job, output: Path, threads: int) -> str:
        views = "".join(
            f"CREATE VIEW {name} AS FROM {self.read_csv(self.file(name), columns, header=False)};"
            for name, columns in INPUTS.items()
            if name in job.weir
        )
        settings = f"SET threads = {threads}; SET preserve_insertion_order = false;"
        return f"{settings} {views} COPY ({self.fill_in(job.duckdb or job.weir)}) TO '{output}' (FORMAT csv)"

    def digest(self, job: Job, files: Path) -> list[str]:
        """The number of a result's rows, and a hash of them that ignores their order."""
        return duckdb(f"SELECT count(*), sum(hash(t)) FROM {self.read_csv(files, job.columns, header=True)} t")[1][0]


def main() -> None:
    from duckdb import connect

    connection = connect()
    connection.execute("SET enable_progress_bar = false")
    start, cpu_start = time.perf_counter(), time.process_time()
    rows = connection.execute(sys.argv[1]).fetchall()
    cost = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu_start}
    print(json.dumps(cost | {"rows": [[str(cell) for cell in row] for row in rows]}))


if __name__ == "__main__":
    main()
