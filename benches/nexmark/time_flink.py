"""Times Nexmark queries on Flink, in one JVM. run.py starts this with the Python that has apache-flink.

Prints a line of JSON for each query: its name, its seconds, and whether it finished within the limit.
Flink does not split a CSV file, so one of its two subtasks reads each input.
"""

import argparse
import json
import os
import time
from pathlib import Path

from pyflink.common import Configuration
from pyflink.table import EnvironmentSettings, TableDescriptor, TableEnvironment

HERE = Path(__file__).resolve().parent
SETTINGS = {
    "parallelism.default": "2",
    "pipeline.object-reuse": "true",
    "state.backend.type": "hashmap",
    "restart-strategy.type": "none",
    "table.exec.mini-batch.enabled": "true",
    "table.exec.mini-batch.allow-latency": "2 s",
    "table.exec.mini-batch.size": "50000",
    "table.optimizer.agg-phase-strategy": "TWO_PHASE",
    "table.local-time-zone": "UTC",
    "taskmanager.memory.managed.size": "1 gb",
    "taskmanager.memory.network.min": "128 mb",
    "taskmanager.memory.network.max": "128 mb",
    # The blob server listens on the job manager's address.
    "jobmanager.bind-host": "127.0.0.1",
    "jobmanager.rpc.address": "127.0.0.1",
    "taskmanager.bind-host": "127.0.0.1",
    "taskmanager.host": "127.0.0.1",
    "rest.address": "127.0.0.1",
    "rest.bind-address": "127.0.0.1",
}


def run(query: str, data: Path, limit: float) -> float | None:
    """Streams a query into the blackhole sink. Gives the job's seconds, less planning, or None past the limit."""
    configuration = Configuration()
    for key, value in SETTINGS.items():
        configuration.set_string(key, value)
    settings = EnvironmentSettings.new_instance().in_streaming_mode().with_configuration(configuration).build()
    tables = TableEnvironment.create(settings)
    for statement in (HERE / "flink/streams.sql").read_text().replace("${data}", str(data)).split(";")[:-1]:
        tables.execute_sql(statement)

    path = HERE / f"flink/{query}.sql"
    if not path.exists():
        path = HERE / f"weir/{query}.sql"
    result = tables.sql_query(path.read_text().rstrip().removesuffix(";"))
    job = result.execute_insert(TableDescriptor.for_connector("blackhole").build()).get_job_client()
    outcome = job.get_job_execution_result()
    deadline = time.monotonic() + limit
    while not outcome.done():
        if time.monotonic() > deadline:
            job.cancel().result()
            while not outcome.done():
                time.sleep(0.1)
            return None
        time.sleep(0.1)
    return float(outcome.result().get_net_runtime()) / 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("queries", nargs="+")
    for name in ("--full", "--warm-up", "--empty"):
        parser.add_argument(name, type=Path, required=True, metavar="DIR")
    parser.add_argument("--limit", type=float, required=True, metavar="SECONDS")
    args = parser.parse_args()

    heap = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2 // 2**20
    os.environ.setdefault("JVM_ARGS", f"-Xms{heap // 2}m -Xmx{heap}m -XX:+UseParallelGC")
    # Compiles the reader and the runtime. Each query then warms its own operators on a sample.
    run("q0", args.full, args.limit)
    for query in args.queries:
        run(query, args.warm_up, args.limit)
        start_up = run(query, args.empty, args.limit) or 0.0
        seconds = run(query, args.full, args.limit)
        timing = {"seconds": round((seconds or args.limit) - start_up, 3), "finished": seconds is not None}
        print(json.dumps({"query": query, **timing}), flush=True)


if __name__ == "__main__":
    main()
