#!/usr/bin/env python3
"""Compares weir's answers with Apache Spark's. Needs `pip install pyspark` and Java 17.

spark_check.py WEIR slt        the queries in tests/sql/spark/
spark_check.py WEIR examples   the one-line examples of Spark's own function reference
"""

import argparse
import datetime
import decimal
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

SLT = Path(__file__).resolve().parent.parent / "tests" / "sql" / "spark"
# These give another answer each time, in Spark too.
UNSTABLE = re.compile(
    r"\b(rand|random|uuid|now|current_timestamp|current_date|curdate)\b|unix_timestamp\(\)", re.IGNORECASE
)
INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?")

Rows = list[list[Any]]


def start_spark(scratch: str) -> Any:
    os.environ.update(SPARK_LOCAL_IP="127.0.0.1", TZ="UTC")
    time.tzset()
    from pyspark.sql import SparkSession

    settings = {
        "spark.ui.enabled": "false",
        "spark.driver.host": "127.0.0.1",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": "1",
        "spark.sql.codegen.wholeStage": "false",
        "spark.sql.warehouse.dir": scratch,
    }
    spark = SparkSession.builder.master("local[1]").config(map=dict(settings)).getOrCreate()
    spark.sparkContext.setLogLevel("OFF")
    return spark


def plain(value: Any) -> Any:
    """A value of either engine, in one spelling."""
    if isinstance(value, str) and INSTANT.fullmatch(value):
        value = datetime.datetime.fromisoformat(value)
    if isinstance(value, datetime.datetime):
        return value.replace(tzinfo=value.tzinfo or datetime.UTC).astimezone(datetime.UTC).isoformat()
    if isinstance(value, decimal.Decimal):
        return float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, bytes | bytearray):
        return value.hex()
    if hasattr(value, "asDict"):
        value = value.asDict()
    if isinstance(value, dict):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else str(value)


def same(a: Any, b: Any) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in a)
    if float in (type(a), type(b)) and {type(a), type(b)} <= {int, float}:
        return math.isclose(a, b, rel_tol=1e-7, abs_tol=1e-12)
    return type(a) is type(b) and bool(a == b)


def spark_answer(spark: Any, sql: str) -> Rows | None:
    """Spark's rows, or None where it fails."""
    try:
        return [[plain(cell) for cell in row] for row in spark.sql(sql).collect()]
    except Exception:  # noqa: BLE001
        return None


def weir_answer(weir: str, sql: str) -> Rows | str:
    """weir's rows, or its error."""
    done = subprocess.run([weir, "run", "--format", "jsonl", "-e", sql], capture_output=True, text=True, check=False)
    if done.returncode:
        return done.stderr.strip().split("\n")[0]
    # A result may have two columns of one name, which a dictionary would merge.
    pairs = (json.loads(line, object_pairs_hook=tuple) for line in done.stdout.split("\n") if line)
    return [[plain(objects(value)) for _, value in row] for row in pairs]


def objects(value: Any) -> Any:
    if isinstance(value, tuple):
        return {key: objects(item) for key, item in value}
    return [objects(item) for item in value] if isinstance(value, list) else value


def reference_examples(spark: Any) -> dict[str, Rows | None]:
    """The examples that are one line long and give one value, with Spark's answers."""
    answers: dict[str, Rows | None] = {}
    for (name,) in spark.sql("SHOW FUNCTIONS").collect():
        text = "\n".join(row[0] for row in spark.sql(f"DESCRIBE FUNCTION EXTENDED `{name}`").collect())
        # What follows a SET shows a setting that weir does not have.
        for sql in re.findall(r"^\s*> (SELECT .*);\s*$", text.split("> SET")[0], re.MULTILINE):
            rows = spark_answer(spark, sql)
            if rows and len(rows) == len(rows[0]) == 1:
                answers[sql] = rows
    return answers


def slt_queries(spark: Any) -> dict[str, Rows | None]:
    records = (record for path in sorted(SLT.glob("*.slt")) for record in path.read_text().split("\n\n"))
    found = (re.search(r"^query[^\n]*\n(.*?)(\n----|\Z)", record, re.DOTALL | re.MULTILINE) for record in records)
    return {match[1]: spark_answer(spark, match[1]) for match in found if match}


def verdict(sql: str, want: Rows | None, got: Rows | str) -> str:
    if isinstance(got, str):
        return "same" if want is None else "crashed" if "internal" in got.lower() or "panicked" in got else "refused"
    order: Callable[[Rows], Rows] = list if "ORDER BY" in sql else lambda rows: sorted(rows, key=repr)
    return "same" if want is not None and (UNSTABLE.search(sql) or same(order(want), order(got))) else "different"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weir")
    parser.add_argument("suite", choices=["slt", "examples"])
    parser.add_argument("--answers", type=Path, help="a file that keeps Spark's answers from one run to the next")
    parser.add_argument("--refusals", action="store_true", help="also list what weir refuses")
    options = parser.parse_args()
    if options.answers and options.answers.exists():
        answers = json.loads(options.answers.read_text())
    else:
        with tempfile.TemporaryDirectory() as scratch:
            answers = (slt_queries if options.suite == "slt" else reference_examples)(start_spark(scratch))
        if options.answers:
            options.answers.write_text(json.dumps(answers))
    counts: Counter[str] = Counter()
    for sql, want in answers.items():
        got = weir_answer(options.weir, sql)
        outcome = verdict(sql, want, got)
        counts[outcome] += 1
        if outcome != "same" and (outcome != "refused" or options.refusals or options.suite == "slt"):
            print(f"{outcome}: {sql}\n    Spark {want}\n    weir  {got}")
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in ("same", "refused", "different", "crashed")))
    needed = len(answers) if options.suite == "slt" else len(answers) / 2
    return int(counts["different"] + counts["crashed"] > 0 or counts["same"] < needed)


if __name__ == "__main__":
    sys.exit(main())
