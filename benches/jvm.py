#!/usr/bin/env python3
"""Streams the two headline jobs from files in weir, Flink and Spark Structured Streaming, and compares the answers.

Each engine gets the same two cores, and half of a benchmark file, cut into a file for each core. Start-up is left
out by subtracting the time of the same job on one row a file. Flink and Spark are timed once, on their second run
in one JVM; --runs is for weir. Needs Linux and Java. The report goes to standard output as Markdown.
"""

import argparse
import importlib.metadata
import json
import os
import sys
from pathlib import Path

from datasets import FILES, split
from harness import HERE, measure, megabytes, note, options, run, table
from jvm_engines import CORES, JOBS
from peers import PACKAGES, Trial, enter_venv

sys.path.append(str(HERE / "nexmark"))
from run import FLINK_VERSION, SHORTEST, install_flink


def cut(trial: Trial, rows: int) -> Trial:
    """Gives a trial the first rows of its file, as a directory. Flink does not split a CSV file among subtasks."""
    ((name, file),) = trial.files.items()
    trial.files[name] = trial.scratch / "input"
    split(file, trial.files[name], rows, CORES, header=False)
    return trial


def report(args: argparse.Namespace, scratch: Path) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    trials, seconds = {}, {}
    for job in JOBS:
        for size in ("full", "least"):
            (scratch / job.name / size).mkdir(parents=True)
        full, least = (Trial(job, args, scratch / job.name / size) for size in ("full", "least"))
        rows = round(FILES[next(iter(full.files))][0] * args.scale / 2)
        seconds[job.name] = {
            "weir": cut(full, rows).weir(["--drain"]).seconds - cut(least, CORES).weir(["--drain"]).seconds
        }
        trials[job.name] = full

    for engine, python in (("Flink", str(install_flink())), ("Spark", sys.executable)):
        note(engine)
        run([python, str(HERE / "jvm_engines.py"), engine], scratch / "stdout")
        for name, trial in trials.items():
            seconds[name][engine] = json.loads((scratch / name / "seconds.json").read_text())
            note(f"  {name}: {seconds[name][engine]:.3f} s")
            trial.check(engine)

    def row(trial: Trial) -> list[str]:
        weir, *others = (max(it, SHORTEST) for it in seconds[trial.job.name].values())
        size = f"{megabytes(trial.scratch / 'input'):,.0f}"
        return [
            trial.job.title,
            size,
            *(f"{it:.3f}" for it in (weir, *others)),
            *(f"**{it / weir:.1f}**" for it in others),
        ]

    print(f"Flink {FLINK_VERSION}, Spark {importlib.metadata.version('pyspark')}; {CORES} cores; scale {args.scale:g}.")
    header = ["Job, less start-up", "Input, MB", "weir, s", "Flink, s", "Spark, s", "Flink / weir", "Spark / weir"]
    table(header, [row(trial) for trial in trials.values()])
    print("\nAll answers agree.")


if __name__ == "__main__":
    PACKAGES["pyspark"] = "4.3.0"
    enter_venv()
    measure(report, options(__doc__))
