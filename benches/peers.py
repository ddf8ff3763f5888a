#!/usr/bin/env python3
"""Times weir against Polars and DuckDB, each as a whole process, and checks that the answers agree.

Installs the peers and generates the data (9 GB at scale 1) on first need. The report goes to standard output as
Markdown, and progress to standard error. Exits with 1 if a job fails or an answer differs.
"""

import argparse
import importlib.metadata
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from harness import (
    CACHE,
    HERE,
    Cost,
    Failed,
    dataset,
    median,
    megabytes,
    note,
    options,
    run,
    table,
)
from jobs import Job, duckdb_program, polars_program
from shapes import ALL_JOBS

PACKAGES = {"polars": "2.2.0", "duckdb": "2.0.1", "numpy": "2.4.6"}
FILE = re.compile(r"@(\w+(?:\.\w+)*)")
GROUPS = {"design": "Job", "shapes": "Other shapes of data", "parquet": "Parquet", "alone": "weir alone"}
# Small scales keep this much: a tenth of a few megabytes would not hold one batch for each operator.
LEAST_LIMIT_MB = 32


def enter_venv() -> None:
    """Goes on in the virtual environment that holds the peers, making it if need be."""
    venv = CACHE / "venv"
    python = venv / "bin" / "python"
    if Path(sys.prefix).resolve() != venv.resolve():
        if not python.exists():
            subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        os.execv(python, [str(python), *sys.argv])
    if missing := [f"{name}=={version}" for name, version in PACKAGES.items() if not importlib.util.find_spec(name)]:
        subprocess.run([python, "-m", "pip", "install", "--quiet", *missing], stdout=sys.stderr, check=True)
        importlib.invalidate_caches()


@dataclass(frozen=True)
class Peer:
    form: str
    cost: Cost


@dataclass(frozen=True)
class Timing:
    """A row of the report, as `--json` saves it. A job without peers has only weir's seconds, and no ratio."""

    name: str
    title: str
    group: str
    megabytes: float
    seconds: dict[str, float]
    ratio: float | None = None


def group_of(job: Job) -> str:
    return "alone" if job.reference else job.group


class Trial:
    """One job's runs, in a scratch directory. The first answer given is the one that all others must match."""

    def __init__(self, job: Job, args: argparse.Namespace, scratch: Path) -> None:
        self.job = job
        self.args = args
        self.scratch = scratch
        self.files = {name: dataset(args, name) for name in FILE.findall(job.weir)}
        self.megabytes = sum(map(megabytes, self.files.values()))
        self.answer = scratch / f"answer.{job.writes or 'csv'}"

    def located(self, text: str) -> str:
        return FILE.sub(lambda match: f"'{self.files[match[1]]}'", text.replace("OUTPUT", self.answer.name))

    def check(self, engine: str) -> None:
        expected = self.answer.with_stem("expected")
        if not expected.exists():
            self.answer.rename(expected)
            return
        command = [sys.executable, str(HERE / "compare.py"), self.job.name, str(expected), str(self.answer)]
        try:
            run(command, self.scratch / "stdout")
        except Failed as error:
            raise Failed(f"{engine} gave another answer: {error}") from error

    def python(self, program: str) -> Cost:
        self.answer.unlink(missing_ok=True)
        return run([sys.executable, "-c", self.located(program)], self.scratch / "stdout")

    def peer(self, name: str, programs: dict[str, str]) -> Peer:
        """Tries each form once, and then times the fastest."""
        tried = {}
        if len(programs) > 1:
            for form, program in programs.items():
                try:
                    tried[form] = self.python(program).seconds
                    note(f"  {name}, {form}: {tried[form]:.3f} s")
                except Failed as error:  # The in-memory engine may not fit where the streaming one does.
                    note(f"  {name}, {form}: {error}")
        form = min(programs, key=lambda form: tried.get(form, float("inf")))
        cost = median([self.python(programs[form]) for _ in range(self.args.runs)])
        self.check(name)
        return Peer(form, cost)

    def weir(self, flags: list[str]) -> Cost:
        command = [self.args.weir, "run", *flags, "-e", self.located(self.job.weir)]
        costs = []
        for _ in range(self.args.runs):
            self.answer.unlink(missing_ok=True)
            costs.append(run(command, self.scratch / "stdout" if self.job.writes else self.answer))
        cost = median(costs)
        note(f"  {' '.join(['weir', *flags])}: {cost.seconds:.3f} s")
        self.check("weir")
        return cost


class Report:
    def __init__(self) -> None:
        self.compared: dict[str, list[list[str]]] = {}
        self.alone: list[list[str]] = []
        self.timings: list[Timing] = []

    def compare(self, trial: Trial) -> None:
        job = trial.job
        duckdb = trial.peer("DuckDB", {form: duckdb_program(sql, job.writes) for form, sql in job.duckdb.items()})
        polars = trial.peer(
            "Polars",
            {
                f"{engine}, {form}" if form else engine: polars_program(code, engine, job.writes)
                for form, code in job.polars.items()
                for engine in ("streaming", "in-memory")
            },
        )
        for mode in job.modes:
            weir = trial.weir(mode.split())
            title = f"{job.title}, `{mode}`" if mode else job.title
            ratio = min(polars.cost.seconds, duckdb.cost.seconds) / weir.seconds
            costs = (weir, polars.cost, duckdb.cost)
            seconds = {"weir": weir.seconds, "polars": polars.cost.seconds, "duckdb": duckdb.cost.seconds}
            self.timings.append(Timing(job.name, title, job.group, trial.megabytes, seconds, ratio))
            self.compared.setdefault(job.group, []).append(
                [
                    title,
                    f"{trial.megabytes:,.0f}",
                    *(f"{cost.seconds:.3f}" for cost in costs),
                    f"**{ratio:.2f}**",
                    " / ".join(f"{cost.peak_mb:,.0f}" for cost in costs),
                    polars.form + (f"; DuckDB: {duckdb.form}" if duckdb.form else ""),
                ]
            )

    def measure_alone(self, trial: Trial) -> None:
        job = trial.job
        trial.python(job.reference)
        trial.check("the reference")
        limit = f"{max(int(trial.megabytes / 10), LEAST_LIMIT_MB)}MB" if job.spills else ""
        cost = trial.weir(["--memory-limit", limit] if limit else [])
        self.timings.append(Timing(job.name, job.title, group_of(job), trial.megabytes, {"weir": cost.seconds}))
        self.alone.append([job.title, f"{trial.megabytes:,.0f}", limit, f"{cost.seconds:.3f}", f"{cost.peak_mb:,.0f}"])

    def show(self) -> None:
        for group, rows in self.compared.items():
            header = [GROUPS[group], "Input, MB", "weir, s", "Polars, s", "DuckDB, s", "Ratio"]
            table([*header, "Peak MB: weir / Polars / DuckDB", "Fastest form of Polars"], rows)
            ratios = {timing.title: timing.ratio for timing in self.timings if timing.group == group and timing.ratio}
            print(f"\nGeometric mean of the ratios: **{statistics.geometric_mean(ratios.values()):.2f}**.")
            if streamed := [ratio for title, ratio in ratios.items() if "--drain" in title]:
                print(f"Of the streamed jobs alone: **{statistics.geometric_mean(streamed):.2f}**.")
        if self.compared:
            print("\nThe ratio is the faster peer's time over weir's. Peak memory counts mapped files.")
        if self.alone:
            table([GROUPS["alone"], "Input, MB", "`--memory-limit`", "Seconds", "Peak MB"], self.alone)


def start_up(weir: str, scratch: Path) -> list[list[str]]:
    commands = {
        "weir": [weir, "run", "-e", "SELECT 1"],
        "Polars": [sys.executable, "-c", "import polars as pl; pl.LazyFrame({'a': [1]}).collect()"],
        "DuckDB": [sys.executable, "-c", "import duckdb; duckdb.execute('SELECT 1')"],
    }
    costs = {name: median([run(command, scratch / "stdout") for _ in range(5)]) for name, command in commands.items()}
    return [[name, f"{cost.seconds:.3f}", f"{cost.peak_mb:,.0f}"] for name, cost in costs.items()]


def main() -> int:
    parser = options(__doc__)
    names = [*GROUPS, *(job.name for job in ALL_JOBS)]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    parser.add_argument("--json", type=Path, metavar="FILE", help="saves each job's group and times, for chart.py")
    args = parser.parse_args()
    enter_venv()
    args.data.mkdir(parents=True, exist_ok=True)
    data = args.data.resolve()

    with tempfile.TemporaryDirectory(dir=data) as scratch:
        starts = start_up(args.weir, Path(scratch))
    report = Report()
    failed = []
    for job in ALL_JOBS:
        if job.name not in args.only and group_of(job) not in args.only:
            continue
        note(job.name)
        with tempfile.TemporaryDirectory(dir=data) as scratch:
            try:
                (report.measure_alone if job.reference else report.compare)(Trial(job, args, Path(scratch)))
            except Failed as error:
                note(f"  FAILED: {error}")
                failed.append(job.name)

    polars, duckdb = (importlib.metadata.version(name) for name in ("polars", "duckdb"))
    print(f"Polars {polars}, DuckDB {duckdb}; {os.cpu_count()} cores; scale {args.scale:g}; median of {args.runs}.")
    report.show()
    if args.json:
        args.json.write_text(json.dumps([asdict(timing) for timing in report.timings], indent=2) + "\n")
    table(["Start-up alone, included above", "Seconds", "Peak MB"], starts)
    print(f"\nFAILED: {', '.join(failed)}." if failed else "\nAll answers agree.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
