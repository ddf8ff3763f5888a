"""compare.py JOB EXPECTED ACTUAL: exits with 1, and says why, unless two answers to a job agree."""

import sys

import duckdb
from jobs import Job, pairs
from shapes import ALL_JOBS

TOLERANCE = 1e-6


def difference(job: Job, expected: str, actual: str) -> str | None:
    columns = pairs(job.result)
    keys = ", ".join(name for name, kind in columns.items() if kind != "DOUBLE")
    order = "" if job.ordered else f"ORDER BY {keys}"
    db = duckdb.connect(config={"autoinstall_known_extensions": False})
    scan = {
        "jsonl": f"read_json(?, format = 'newline_delimited', columns = {columns})",
        "parquet": "read_parquet(?)",
    }.get(job.writes, f"read_csv(?, auto_detect = false, header = true, columns = {columns})")
    counts = []
    for name, path in (("expected", expected), ("actual", actual)):
        counts.append(db.execute(f"CREATE TABLE {name} AS FROM {scan} {order}", [path]).fetchall()[0][0])
    if counts[0] != counts[1] or counts[0] == 0:
        return f"expected {counts[0]} rows, got {counts[1]}"
    agree = " AND ".join(
        f"(e.{name} IS NOT DISTINCT FROM a.{name}"
        + (f" OR abs(e.{name} - a.{name}) <= {TOLERANCE} * abs(e.{name}))" if kind == "DOUBLE" else ")")
        for name, kind in columns.items()
    )
    row = db.execute(f"FROM expected e POSITIONAL JOIN actual a WHERE ({agree}) IS NOT TRUE LIMIT 1").fetchone()
    return None if row is None else f"expected {row[: len(columns)]}, got {row[len(columns) :]}"


if __name__ == "__main__":
    sys.exit(difference(next(job for job in ALL_JOBS if job.name == sys.argv[1]), sys.argv[2], sys.argv[3]))
