#!/usr/bin/env python3
"""Measures each connector beside its server's plain client, and what a cluster on one machine costs.

Run it under scripts/servers.py. Needs curl, psql and kcat. The report goes to standard output as Markdown.
"""

import argparse
import csv
import ctypes
import filecmp
import os
import re
import secrets
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import count, islice
from pathlib import Path
from typing import Self

from feed import running
from harness import Failed, note, run, table
from jobs import COLUMNS

TAXI, SENSORS = COLUMNS["taxi.csv"], COLUMNS["sensors.csv"]
POSTGRES_SENSORS = "type text, ts timestamptz, device text, room integer, reading double precision"
CURL = ["curl", "--silent", "--show-error", "--fail", "--noproxy", "*"]
SMALL_ROWS = 1000

# librdkafka's mock broker keeps only the last 5 MB of a partition.
PARTITION_ROWS = 25_000

# Does one run, checks what came of it, and gives its seconds.
Attempt = Callable[[], float]
Rows = Iterator[list[str]]


def expect(what: str, got: object, want: object) -> None:
    if got != want:
        raise Failed(f"{what}: got {str(got)[:200]}, not {str(want)[:200]}")


def totals(file: Path, key: int, value: int, skip: int = 0) -> list[str]:
    """The lines that a count and a sum of `value` for each `key` come to."""
    counts, sums = Counter[str](), Counter[str]()
    with file.open(newline="") as lines:
        for row in islice(csv.reader(lines), skip, None):
            counts[row[key]] += 1
            sums[row[key]] += int(row[value])
    return sorted(f"{name},{rows},{sums[name]}" for name, rows in counts.items())


@dataclass(frozen=True)
class Sample:
    file: Path
    rows: int
    columns: str
    query: str
    answer: list[str]

    def declare(self, location: Path | str, kind: str = "TABLE") -> str:
        return f"CREATE {kind} t ({self.columns}) WITH (location = '{location}');"


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch, self.out = args, scratch, scratch / "out"
        self.names = (f"bench_{secrets.token_hex(4)}_{number}" for number in count())
        self.samples: dict[tuple[str, int], Sample] = {}

    def sample(self, kind: str, rows: int) -> Sample:
        if (kind, rows) not in self.samples:
            file = self.scratch / f"{kind}-{rows}.csv"
            run([self.args.weir, "sample", kind, "--rows", str(rows)], file)
            columns, key, value = (TAXI, "vendor", "seconds") if kind == "taxi" else (SENSORS, "type", "room")
            names = [column.split()[0] for column in columns.split(", ")]
            query = f"SELECT {key}, count(*), sum({value}) FROM t GROUP BY {key}"
            answer = totals(file, names.index(key), names.index(value))
            self.samples[kind, rows] = Sample(file, rows, columns, query, answer)
        return self.samples[kind, rows]

    def weir(self, sql: str, *flags: str) -> list[str]:
        return [self.args.weir, "run", *flags, "-e", sql]

    def seconds(self, command: list[str]) -> float:
        return run(command, self.out).seconds

    def lines(self, command: list[str]) -> list[str]:
        self.seconds(command)
        return self.out.read_text().splitlines()

    def discarding(self, command: list[str]) -> float:
        return run(command, Path(os.devnull)).seconds

    def aggregate(self, sample: Sample, location: Path | str, *flags: str, kind: str = "TABLE") -> float:
        seconds = self.seconds(self.weir(sample.declare(location, kind) + sample.query, *flags))
        expect(f"the totals of {location}", sorted(self.out.read_text().splitlines()[1:]), sample.answer)
        return seconds

    def compare(self, title: str, rows: int, own: Attempt, others: dict[str, Attempt]) -> Rows:
        note(title)
        times = [[attempt() for attempt in (own, *others.values())] for _ in range(self.args.runs)]
        rate, *rates = (rows / statistics.median(column) for column in zip(*times, strict=True))
        for name, other in zip(others, rates, strict=True):
            yield [title, f"{rows:,}", f"{rate:,.0f}", name, f"{other:,.0f}", f"{rate / other:.2f}"]


def bucket(key: str) -> tuple[str, str]:
    """An object of the bucket that needs no credentials, as weir and curl name it."""
    return f"s3://public/{key}", f"{os.environ['WEIR_TEST_S3']}/public/{key}"


def downloads(bench: Bench, title: str, sample: Sample, location: str, url: str) -> Rows:
    def to_file() -> float:
        seconds = bench.seconds([*CURL, url])
        expect("the download's size", bench.out.stat().st_size, sample.file.stat().st_size)
        bench.out.unlink()
        return seconds

    others: dict[str, Attempt] = {"`curl` to /dev/null": partial(bench.discarding, [*CURL, url])}
    others["`curl` to a file"] = to_file
    return bench.compare(title, sample.rows, partial(bench.aggregate, sample, location), others)


def s3_read(bench: Bench) -> Rows:
    sample, (location, url) = bench.sample("taxi", bench.args.rows), bucket(f"{next(bench.names)}.csv")
    bench.seconds([*CURL, "--upload-file", str(sample.file), url])
    yield from downloads(bench, "S3 read", sample, location, url)


class Files(SimpleHTTPRequestHandler):
    """Serves files whole or in ranges, straight from the page cache."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        with open(self.translate_path(self.path), "rb") as file:
            size = os.fstat(file.fileno()).st_size
            asked = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
            start, end = (int(asked[1]), min(int(asked[2]) + 1, size)) if asked else (0, size)
            self.send_response(206 if asked else 200)
            if asked:
                self.send_header("Content-Range", f"bytes {start}-{end - 1}/{size}")
            self.send_header("Content-Length", str(end - start))
            self.end_headers()
            self.connection.sendfile(file, start, end - start)

    def log_message(self, format: str, *args: object) -> None:
        pass


def http_read(bench: Bench) -> Rows:
    sample = bench.sample("taxi", bench.args.rows)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Files, directory=str(bench.scratch))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/{sample.file.name}"
        try:
            yield from downloads(bench, "HTTP read", sample, url, url)
        finally:
            server.shutdown()


def s3_write(bench: Bench) -> Rows:
    """Both upload the same bytes: the CSV that weir makes of the sample."""
    sample, written = bench.sample("taxi", bench.args.rows), bench.scratch / "written.csv"

    def copy(location: Path | str) -> list[str]:
        return bench.weir(f"{sample.declare(sample.file)} COPY (SELECT * FROM t) TO '{location}'")

    def upload(is_weir: bool) -> float:
        location, url = bucket(f"{next(bench.names)}.csv")
        seconds = bench.seconds(copy(location) if is_weir else [*CURL, "--upload-file", str(written), url])
        bench.seconds([*CURL, url])
        if not filecmp.cmp(bench.out, written, shallow=False):
            bench.aggregate(sample, location)
        bench.seconds([*CURL, "--request", "DELETE", url])
        return seconds

    bench.seconds(copy(written))
    bench.aggregate(sample, written)
    yield from bench.compare("S3 write", sample.rows, partial(upload, True), {"`curl` PUT": partial(upload, False)})


def psql(sql: str) -> list[str]:
    return ["psql", "-XAtq", "-F,", os.environ["WEIR_TEST_POSTGRES"], "-c", sql]


@contextmanager
def postgres_table(bench: Bench) -> Iterator[tuple[str, str]]:
    """The name of an empty table, and the statement that declares it to weir as `db`."""
    name = next(bench.names)
    bench.seconds(psql(f"CREATE TABLE {name} ({POSTGRES_SENSORS})"))
    yield name, f"CREATE TABLE db ({SENSORS}) WITH (location = '${{env:WEIR_TEST_POSTGRES}}', table = '{name}');"
    bench.seconds(psql(f"DROP TABLE {name}"))


def load(name: str, sample: Sample) -> list[str]:
    return psql(f"\\copy {name} FROM '{sample.file}' CSV")


def postgres_read(bench: Bench) -> Rows:
    sample = bench.sample("sensors", bench.args.rows)
    with postgres_table(bench) as (name, declared):
        bench.seconds(load(name, sample))
        own, plain = bench.weir(f"{declared} SELECT * FROM db"), psql(f"\\copy {name} TO pstdout CSV HEADER")
        for command in (own, plain):
            bench.seconds(command)
            expect("the rows read", totals(bench.out, 0, 3, skip=1), sample.answer)
        others: dict[str, Attempt] = {"`psql \\copy to`": partial(bench.discarding, plain)}
        yield from bench.compare("PostgreSQL read", sample.rows, partial(bench.discarding, own), others)


def postgres_write(bench: Bench) -> Rows:
    sample = bench.sample("sensors", bench.args.rows)

    def write(kind: str | None) -> float:
        with postgres_table(bench) as (name, declared):
            command = load(name, sample)
            if kind:
                sql = f"{sample.declare(sample.file, kind)} {declared} INSERT INTO db SELECT * FROM t"
                command = bench.weir(sql, *["--drain", "--state", name] * (kind == "STREAM"))
            seconds = bench.seconds(command)
            stored = bench.lines(psql(sample.query.replace("FROM t", f"FROM {name}")))
            expect("the rows written", sorted(stored), sample.answer)
            return seconds

    others: dict[str, Attempt] = {"`psql \\copy from`": partial(write, None)}
    for title, kind in (("bounded", "TABLE"), ("streamed", "STREAM")):
        yield from bench.compare(f"PostgreSQL write, {title}", sample.rows, partial(write, kind), others)


class Topic:
    """A topic on a mock broker of its own, from the librdkafka that kcat uses."""

    def __init__(self, rows: int) -> None:
        self.library = library = ctypes.CDLL("librdkafka.so.1")
        library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
        library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
        library.rd_kafka_conf_new.restype = ctypes.c_void_p
        settings, error = ctypes.c_void_p(library.rd_kafka_conf_new()), ctypes.create_string_buffer(512)
        library.rd_kafka_conf_set(settings, b"log_level", b"3", error, 512)
        self.client = ctypes.c_void_p(library.rd_kafka_new(0, settings, error, 512))
        self.cluster = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(self.client, 1))
        library.rd_kafka_mock_topic_create(self.cluster, b"t", rows // PARTITION_ROWS + 1, 1)
        # In later versions of the request ListOffsets, older mocks garble all partitions but the first.
        library.rd_kafka_mock_set_apiversion(self.cluster, 2, 0, 3)
        broker = library.rd_kafka_mock_cluster_bootstraps(self.cluster).decode()
        self.url, kcat = f"kafka://{broker}/t", ["kcat", "-b", broker, "-t", "t"]
        # kcat gets weir's settings, which suit it better than its own.
        self.consume = [*kcat, "-C", "-e", "-q", "-X", "fetch.wait.max.ms=100", "-X", "queued.min.messages=10000000"]
        producing = ["enable.idempotence=true", "enable.sparse.connections=false", "partitioner=murmur2_random"]
        self.produce = [*kcat, "-P", *(f"-X{it}" for it in [*producing, "sticky.partitioning.linger.ms=0"]), "-l"]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.library.rd_kafka_mock_cluster_destroy(self.cluster)
        self.library.rd_kafka_destroy(self.client)


def kafka_read(bench: Bench) -> Rows:
    sample = bench.sample("sensors", bench.args.rows)
    with Topic(sample.rows) as topic:
        bench.seconds([*topic.produce, str(sample.file)])
        bench.seconds(topic.consume)
        expect("the records read", totals(bench.out, 0, 3), sample.answer)
        own = partial(bench.aggregate, sample, topic.url, "--drain", kind="STREAM")
        others: dict[str, Attempt] = {"`kcat -C -e`": partial(bench.discarding, topic.consume)}
        yield from bench.compare("Kafka read", sample.rows, own, others)


def kafka_write(bench: Bench) -> Rows:
    """weir gives each record a key and a header, so kcat is timed with those and without."""
    sample, keyed = bench.sample("sensors", bench.args.rows), bench.scratch / "keyed.tsv"

    def write(command: Callable[[Topic], list[str]]) -> float:
        with Topic(sample.rows) as topic:
            seconds = bench.seconds(command(topic))
            bench.seconds(topic.consume)
            expect("the records written", totals(bench.out, 0, 3), sample.answer)
        return seconds

    def own(topic: Topic) -> list[str]:
        declared = f"CREATE TABLE topic ({SENSORS}) WITH (location = '{topic.url}');"
        return bench.weir(f"{sample.declare(sample.file)} {declared} INSERT INTO topic SELECT * FROM t")

    with Topic(sample.rows) as first:
        bench.seconds(own(first))
        run([*first.consume, "-K", "\t"], keyed)
        [header] = bench.lines([*first.consume, "-c", "1", "-f", "%h"])
    others: dict[str, Attempt] = {
        "`kcat -P`, the same records": partial(write, lambda it: [*it.produce, "-K", "\t", "-H", header, str(keyed)]),
        "`kcat -P`, values alone": partial(write, lambda it: [*it.produce, str(sample.file)]),
    }
    yield from bench.compare("Kafka write", sample.rows, partial(write, own), others)


def cluster(bench: Bench) -> Rows:
    def start(name: str, *role: str) -> str:
        log = bench.scratch / f"{name}.log"
        stderr = stack.enter_context(log.open("wb")).fileno()
        child = stack.enter_context(running([bench.args.weir, "cluster", *role], bench.scratch, stderr))
        deadline = time.monotonic() + 30
        while not (found := re.search(r"listening on ([\d.]+:\d+)\s", log.read_text())):
            if child.poll() is not None or time.monotonic() > deadline:
                raise Failed(f"the {name} did not listen: {log.read_text()}")
            time.sleep(0.05)
        return found[1]

    with ExitStack() as stack:
        scheduler = start("scheduler", "scheduler", "--listen", "127.0.0.1:0")
        for name in ("first executor", "second executor"):
            start(name, "executor", "--scheduler", scheduler, "--threads", "1")
        for title, rows in (("small", SMALL_ROWS), ("large", bench.args.rows)):
            sample = bench.sample("taxi", rows)
            local = partial(bench.aggregate, sample, sample.file, "--threads", "2")
            there = partial(local, "--cluster", scheduler)
            there()  # The first query also waits for the executors to register.
            yield from bench.compare(f"Two executors, a {title} file", rows, there, {"weir on two threads": local})


MEASURES = {
    measure.__name__.replace("_", "-"): measure
    for measure in (s3_read, http_read, s3_write, postgres_read, postgres_write, kafka_read, kafka_write, cluster)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("weir", type=lambda path: str(Path(path).resolve()), help="the path of the binary")
    parser.add_argument("--rows", type=int, default=1_000_000, help="rows a workload (default: %(default)s)")
    parser.add_argument("--runs", type=int, default=3, help="runs to take the median of (default: 3)")
    parser.add_argument("--only", nargs="+", choices=MEASURES, metavar="NAME", help=", ".join(MEASURES))
    args = parser.parse_args()
    if "WEIR_TEST_S3" not in os.environ:
        parser.error("run this under scripts/servers.py")

    # weir is to reach the test server and no other, whatever the user's own settings.
    for name in [name for name in os.environ if name.startswith(("AWS_", "WEIR_INSTANCE_"))]:
        del os.environ[name]
    os.environ["AWS_ENDPOINT_URL"] = os.environ["WEIR_TEST_S3"]
    with tempfile.TemporaryDirectory(prefix="weir-connectors-") as scratch:
        os.environ["TMPDIR"] = scratch
        bench = Bench(args, Path(scratch))
        try:
            rows = [row for name in args.only or MEASURES for row in MEASURES[name](bench)]
        except Failed as error:
            sys.exit(f"FAILED: {error}")
    table(["Connector", "Rows", "weir, rows/s", "Beside", "Its rows/s", "Ratio"], rows)


if __name__ == "__main__":
    main()
