"""Reads the test files of csv-spectrum and parquet-testing, and compares their rows with those that are expected.

Usage: format_check.py WEIR DIRECTORY, where DIRECTORY holds csv-spectrum/ and parquet/.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path


def rows(weir: str, path: Path) -> list[dict[str, str]]:
    command = [weir, "run", "--format", "jsonl", "-e", f"SELECT * FROM '{path}'"]
    lines = subprocess.run(command, check=True, capture_output=True).stdout.splitlines()
    return [{name: "" if value is None else str(value) for name, value in json.loads(line).items()} for line in lines]


def main() -> None:
    weir, directory = sys.argv[1], Path(sys.argv[2])
    same = {}
    for path in (directory / "csv-spectrum/csvs").glob("*.csv"):
        same[path.name] = rows(weir, path) == json.loads(
            (directory / f"csv-spectrum/json/{path.stem}.json").read_bytes()
        )
    for expected in (directory / "parquet").glob("*_expect.csv"):
        path = expected.with_name(expected.name.replace("_expect.csv", ".parquet"))
        with expected.open(newline="") as file:
            same[path.name] = [list(row.values()) for row in rows(weir, path)] == list(csv.reader(file))[1:]
    for name, count in [("alltypes_plain.parquet", 8), ("alltypes_plain.snappy.parquet", 2)]:
        same[name] = len(rows(weir, directory / "parquet" / name)) == count
    print(f"formats: {sum(same.values())} of {len(same)} files give their expected rows")
    sys.exit("\n".join(f"{name} differs" for name, is_same in same.items() if not is_same) or 0)


if __name__ == "__main__":
    main()
