#!/usr/bin/env python3
"""Compares weir's batch answers with DuckDB's, on the queries that tests/equivalence/ generates.

Needs `pip install duckdb`. Exits with 1 if an answer differs, or either engine fails on a query. A query that weir
is documented to refuse is counted. The first failures are shrunk, and printed with their data.
"""

import argparse
import contextlib
import datetime
import functools
import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

REPOSITORY = Path(__file__).resolve().parent.parent
# As in tests/equivalence/export.rs: so many seeds in a row share their data.
QUERIES_PER_DATA = 50
# What weir says of the generated queries that docs/sql.md lists as refused. Any other error is a failure.
REFUSALS = [
    "cannot be applied to rows that depend on",
    "needs the rows of the outer query twice",
    "can use the columns of only one side",
]
MAX_REFUSED_PERCENT = 3
MAX_SHOWN = 8
TIMEOUT_SECONDS = 120

Case = dict[str, Any]
Recipe = dict[str, Any]
Rows = list[tuple[str, ...]]


@dataclass
class Outcome:
    kind: str
    detail: str = ""

    def is_refusal(self) -> bool:
        return self.kind.startswith("refused")

    def is_failure(self) -> bool:
        return not self.kind.startswith("equal") and not self.is_refusal()


def build_tests() -> Path:
    command = ["cargo", "test", "--no-run", "--test", "integration", "--message-format", "json-render-diagnostics"]
    output = subprocess.run(command, cwd=REPOSITORY, stdout=subprocess.PIPE, check=True).stdout
    artifacts = [message for message in map(json.loads, output.splitlines()) if message.get("executable")]
    return next(Path(artifact["executable"]) for artifact in artifacts if artifact["target"]["name"] == "integration")


def generate(tests: Path, recipes: list[Recipe]) -> list[Case]:
    command = [str(tests), "--ignored", "--exact", "equivalence::export_queries"]
    output = subprocess.run(command, input=json.dumps(recipes).encode(), stdout=subprocess.PIPE, check=True).stdout
    cases: list[Case] = json.loads(next(line for line in output.splitlines() if line.startswith(b"[")))
    return cases


def plain(value: Any, kind: str) -> str:
    """A value of either engine, in one spelling. SQL leaves open which of 0.0 and -0.0 stands for both."""
    if value is None:
        return "NULL"
    if kind in ("Double", "Decimal"):
        return repr(float(value) + 0.0)
    if kind == "Time":
        instant = datetime.datetime.fromisoformat(value) if isinstance(value, str) else value
        return instant.astimezone(datetime.UTC).isoformat()
    return repr(value) if kind == "Text" else str(value)


def plain_rows(rows: list[Any], case: Case) -> Rows:
    return [tuple(plain(value, kind) for value, kind in zip(row, case["types"], strict=True)) for row in rows]


def weir_error(errors: str) -> Outcome:
    first = next((line for line in errors.splitlines() if line.startswith("error:") or "panicked" in line), "a crash")
    headline = re.sub(r"\d+", "", first)[:70]
    is_refusal = any(words in first for words in REFUSALS)
    return Outcome(f"refused, {headline}" if is_refusal else f"weir fails, {headline}", errors)


def ask_weir(weir: Path, cases: list[Case]) -> list[Rows | Outcome]:
    """One process answers the queries until one fails, and the next goes on from there."""
    answers: list[Rows | Outcome] = []
    while len(answers) < len(cases):
        left = cases[len(answers) :]
        queries = (f"{case['views']['weir']}{case['query']['weir']};\nSELECT true AS done;\n" for case in left)
        Path("queries.sql").write_text(cases[0]["tables"]["weir"] + "".join(queries))
        threads = 1 + cases[0]["recipe"]["seed"] // QUERIES_PER_DATA % 4
        command = [str(weir), "run", "queries.sql", "--format", "jsonl", "--threads", str(threads)]
        try:
            done = subprocess.run(command, capture_output=True, timeout=TIMEOUT_SECONDS, check=False)
            output = done.stdout
            failure = weir_error(done.stderr.decode()) if done.returncode else None
        except subprocess.TimeoutExpired as expired:
            output = expired.stdout or b""
            failure = Outcome("weir hangs")
        *results, _ = output.split(b'{"done":true}\n')
        for case, result in zip(left, results):
            try:
                answers.append(plain_rows([json.loads(line).values() for line in result.splitlines()], case))
            except (ValueError, AttributeError) as error:
                answers.append(Outcome("DIFFERENT types", str(error)))
        if len(answers) < len(cases):
            answers.append(failure or Outcome("weir skips a query"))
    return answers


@functools.cache
def connect() -> duckdb.DuckDBPyConnection:
    settings: dict[str, Any] = {
        "threads": 1,
        "autoinstall_known_extensions": False,
        "default_null_order": "nulls_first_on_asc_last_on_desc",
    }
    return duckdb.connect(config=settings)


def ask_duckdb(case: Case) -> Rows | Outcome:
    try:
        if case["views"]["duckdb"]:
            connect().execute(case["views"]["duckdb"])
        return plain_rows(connect().execute(case["query"]["duckdb"]).fetchall(), case)
    except duckdb.Error as error:
        # After an internal error, a database takes no more queries.
        connect.cache_clear()
        connect().execute(case["tables"]["duckdb"])
        return Outcome(f"DuckDB fails, {str(error).splitlines()[0][:70]}", str(error))


def compare(got: Rows | Outcome, want: Rows | Outcome, is_ordered: bool) -> Outcome:
    if isinstance(got, Outcome):
        return got
    if isinstance(want, Outcome):
        return want
    only_weir = list((Counter(got) - Counter(want)).elements())
    only_duckdb = list((Counter(want) - Counter(got)).elements())
    if only_weir or only_duckdb:
        return Outcome("DIFFERENT rows", f"only weir: {only_weir[:MAX_SHOWN]}\nonly DuckDB: {only_duckdb[:MAX_SHOWN]}")
    if is_ordered and got != want:
        return Outcome("DIFFERENT order", f"weir: {got[:MAX_SHOWN]}\nDuckDB: {want[:MAX_SHOWN]}")
    return Outcome("equal, with rows" if got else "equal, with no rows")


def judge(got: Rows | Outcome, case: Case) -> Outcome:
    """DuckDB's optimizer has faults of its own, so where the answers differ, DuckDB is asked again without it."""
    outcome = compare(got, ask_duckdb(case), case["is_ordered"])
    if not outcome.kind.startswith(("DIFFERENT", "DuckDB fails")):
        return outcome
    connect().execute("PRAGMA disable_optimizer")
    second = compare(got, ask_duckdb(case), case["is_ordered"])
    connect().execute("PRAGMA enable_optimizer")
    return outcome if second.is_failure() else Outcome("equal once DuckDB's optimizer is off")


@dataclass
class Checker:
    weir: Path
    tests: Path

    def check(self, cases: list[Case]) -> list[Outcome]:
        """The outcomes of cases that have the same data."""
        with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
            for name, text in cases[0]["files"]:
                Path(name).write_text(text)
            connect().execute(cases[0]["tables"]["duckdb"])
            answers = ask_weir(self.weir, cases)
            return [judge(got, case) for case, got in zip(cases, answers)]

    def cases_of(self, seeds: list[int]) -> list[Case]:
        return generate(self.tests, [{"seed": seed, "omitted": []} for seed in seeds])

    def check_seeds(self, seeds: list[int]) -> dict[int, Outcome]:
        return dict(zip(seeds, self.check(self.cases_of(seeds))))

    def shrink(self, seed: int) -> str:
        """Leaves out of a case whatever it fails without, and describes what is left."""
        [case] = self.cases_of([seed])
        [outcome] = self.check([case])

        def size(case: Case) -> int:
            return len(str([case["files"], case["views"], case["query"]]))

        def attempt(recipe: Recipe) -> bool:
            nonlocal case, outcome
            [smaller] = generate(self.tests, [recipe])
            if size(smaller) >= size(case):
                return False
            [found] = self.check([smaller])
            if found.kind != outcome.kind:
                return False
            case = smaller
            outcome = found
            return True

        def omit(ids: list[int], at_once: int) -> None:
            for start in range(0, len(ids), at_once):
                attempt(case["recipe"] | {"omitted": case["recipe"]["omitted"] + ids[start : start + at_once]})

        for subquery in case["subqueries"]:
            if attempt(case["recipe"] | {"root": subquery}):
                break
        omit(case["parts"], 1)
        for at_once in (32, 8, 3, 1):
            omit(case["rows"], at_once)
        omit(case["parts"], 1)

        text = f"seed {seed}: {outcome.kind}\n{outcome.detail}\n"
        text += "".join(f"-- {name}\n{content}" for name, content in case["files"] if content)
        text += f"-- weir\n{case['tables']['weir']}{case['views']['weir']}{case['query']['weir']};\n"
        return text + f"-- DuckDB\n{case['views']['duckdb']}{case['query']['duckdb']};\n"


def seed_list(text: str) -> list[int]:
    first, is_range, end = text.partition("..")
    return list(range(int(first), int(end))) if is_range else [int(seed) for seed in text.split(",")]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weir", type=Path)
    parser.add_argument("--seeds", type=seed_list, default="0..20000", help="a range, or a list such as 7,12")
    parser.add_argument("--tests", type=Path, help="the integration tests' executable; by default cargo builds it")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--shrink", type=int, default=3, metavar="N", help="how many failures to shrink and print")
    arguments = parser.parse_args()
    checker = Checker(arguments.weir.resolve(), (arguments.tests or build_tests()).resolve())

    by_data: dict[int, list[int]] = defaultdict(list)
    for seed in arguments.seeds:
        by_data[seed // QUERIES_PER_DATA].append(seed)
    outcomes: dict[int, Outcome] = {}
    with multiprocessing.get_context("spawn").Pool(arguments.processes) as pool:
        for some in pool.imap(checker.check_seeds, by_data.values()):
            outcomes |= some
        by_kind: dict[str, list[int]] = defaultdict(list)
        for seed, outcome in outcomes.items():
            by_kind[outcome.kind].append(seed)
        for kind, seeds in sorted(by_kind.items()):
            named = "" if kind.startswith("equal, with") else f": seeds {','.join(map(str, seeds[:40]))}"
            print(f"{len(seeds):6} ({len(seeds) / len(outcomes):.1%}) {kind}{named}", flush=True)
        failed = [seed for seed, outcome in outcomes.items() if outcome.is_failure()]
        for reproduction in pool.imap(checker.shrink, failed[: arguments.shrink]):
            print(f"\n{reproduction}", flush=True)

    refused = sum(outcome.is_refusal() for outcome in outcomes.values())
    return 1 if failed or 100 * refused > MAX_REFUSED_PERCENT * len(outcomes) else 0


if __name__ == "__main__":
    sys.exit(main())
