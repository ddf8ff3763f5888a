"""jvm_engines.py Flink|Spark: times the headline jobs in one JVM. jvm.py starts this with the engine's Python.

For each job it reads JOB/full/input and JOB/least/input, and writes JOB/seconds.json and JOB/full/answer.csv.
Columns that a job does not use are declared as text, so that they are not parsed.
"""

import json
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import HERE
from jobs import COLUMNS, MINUTES, PER_VENDOR, VENDORS, Job, pairs

CORES = 2
JOBS = [VENDORS, MINUTES]
HEAP = "4g"

Engine = Callable[[Job, Path, Path], None]
"""Streams a job from a directory to its end, and leaves files named part-* in a new directory."""


def declared(columns: str, text: Callable[[str], bool] = lambda _: False) -> str:
    return ", ".join(f"`{name}` {'STRING' if text(name) else kind}" for name, kind in pairs(columns).items())


TAXI = declared(COLUMNS["taxi.csv"], text=lambda name: name != "passengers")


def flink() -> Engine:
    from pyflink.common import Configuration
    from pyflink.table import EnvironmentSettings, TableEnvironment

    sys.path.append(str(HERE / "nexmark"))
    from time_flink import SETTINGS

    os.environ.setdefault("JVM_ARGS", f"-Xms{HEAP} -Xmx{HEAP} -XX:+UseParallelGC")
    # Flink's CSV format does not read ISO 8601 times. Whole seconds are enough for the job.
    sensors = f"""{declared(COLUMNS["sensors.csv"], text=lambda name: name == "ts")},
        moment AS CAST(REPLACE(SUBSTRING(ts, 1, 19), 'T', ' ') AS TIMESTAMP(3)),
        WATERMARK FOR moment AS moment - INTERVAL '5' SECOND"""
    per_minute = """SELECT window_start, type, room, avg(reading)
        FROM TUMBLE(TABLE sensors, DESCRIPTOR(moment), INTERVAL '1' MINUTE) GROUP BY window_start, window_end, type, room"""

    def stream(job: Job, source: Path, target: Path) -> None:
        configuration = Configuration()
        for key, value in SETTINGS.items():
            configuration.set_string(key, value)
        settings = EnvironmentSettings.new_instance().in_streaming_mode().with_configuration(configuration).build()
        tables = TableEnvironment.create(settings)
        # A result that changes needs a format that can retract a row.
        name, columns, query, layout = (
            ("taxi", TAXI, PER_VENDOR, "debezium-json") if job is VENDORS else ("sensors", sensors, per_minute, "csv")
        )
        files = "WITH ('connector' = 'filesystem', 'path' = '{}', 'format' = '{}')"
        tables.execute_sql(f"CREATE TABLE {name} ({columns}) {files.format(source, 'csv')}")
        tables.execute_sql(f"CREATE TABLE answer ({declared(job.result)}) {files.format(target, layout)}")
        tables.execute_sql(f"INSERT INTO answer {query}").wait()

    return stream


def spark() -> Engine:
    from pyspark.sql import SparkSession

    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    settings: dict[str, Any] = {
        "spark.master": f"local[{CORES}]",
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.memory": HEAP,
        "spark.driver.extraJavaOptions": "-XX:+UseParallelGC",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.shuffle.partitions": CORES,
        "spark.sql.streaming.noDataMicroBatches.enabled": "false",
    }
    session = SparkSession.builder.config(map=settings).getOrCreate()

    def stream(job: Job, source: Path, target: Path) -> None:
        if job is VENDORS:
            session.readStream.csv(str(source), TAXI).createOrReplaceTempView("taxi")
            result = session.sql(PER_VENDOR)
        else:
            sensors = session.readStream.csv(str(source), COLUMNS["sensors.csv"])
            sensors.withWatermark("ts", "5 seconds").createOrReplaceTempView("sensors")
            result = session.sql(
                "SELECT window.start, type, room, avg(reading) FROM sensors GROUP BY window(ts, '1 minute'), type, room"
            )
        # All the files make one micro-batch, so its updates are the whole answer. Append mode would hold back the
        # last windows.
        writer = result.writeStream.outputMode("update").foreachBatch(lambda rows, _: rows.write.csv(str(target)))
        writer.trigger(availableNow=True).start(checkpointLocation=f"{target}-checkpoint").awaitTermination()

    return stream


def gather(parts: Path, answer: Path, header: str) -> None:
    """Joins an engine's files into one of CSV, applying Flink's changes."""
    rows: Counter[str] = Counter()
    for part in parts.glob("part-*"):
        for line in part.read_text().splitlines():
            if line.startswith("{"):
                change = json.loads(line)
                rows[",".join(map(str, (change["after"] or change["before"]).values()))] += 1 if change["after"] else -1
            else:
                rows[line] += 1
    answer.write_text("".join(f"{line}\n" for line in (header, *rows.elements())))


def timed(engine: Engine, job: Job, size: str) -> float:
    directory = Path(job.name, size).resolve()
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        start = time.perf_counter()
        engine(job, directory / "input", Path(scratch, "parts"))
        seconds = time.perf_counter() - start
        gather(Path(scratch, "parts"), directory / "answer.csv", header=",".join(pairs(job.result)))
    return seconds


def main() -> None:
    engine = {"Flink": flink, "Spark": spark}[sys.argv[1]]()
    for job in JOBS:
        timed(engine, job, "full")
        start_up = timed(engine, job, "least")
        Path(job.name, "seconds.json").write_text(json.dumps(timed(engine, job, "full") - start_up))


if __name__ == "__main__":
    main()
