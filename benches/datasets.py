"""Seeded data for the benchmarks and for the jobs in configs/. None of it describes anything real.

    datasets.py                    rewrites the samples of the batch jobs in configs/samples/
    datasets.py FILE SCALE WEIR    writes one benchmark file, chosen by its name

Every value is a function of its row's number, so a file is the same whatever the thread count.
"""

import shutil
import subprocess
import sys
from collections.abc import Callable
from itertools import islice
from pathlib import Path

MACROS = """
-- A whole number below n, and a fraction below 1. Each salt gives a sequence of its own.
CREATE MACRO pick(i, salt, n) AS (hash(i::BIGINT * 64 + salt) % n::UBIGINT)::BIGINT;
CREATE MACRO unit(i, salt) AS pick(i, salt, 1000000007) / 1000000007;
CREATE MACRO one_of(i, salt, choices) AS choices[1 + pick(i, salt, len(choices))];
CREATE MACRO letter(n) AS chr(65 + (n % 26)::INT);
CREATE MACRO ticker(n) AS letter(n // 17576) || letter(n // 676) || letter(n // 26) || letter(n);
"""
GENRES = "['Action', 'Comedy', 'Drama', 'Documentary', 'Horror', 'Romance', 'Thriller', 'Western']"
STATES = "['Ohio', 'Oregon', 'Texas', 'Utah', 'Vermont', 'Ontario', 'Quebec', 'Bavaria']"
TRADING_DAYS = 5000
SHARDS = 5000


def readings(rows: int) -> str:
    return f"""
    SELECT type, strftime(TIMESTAMP '2025-05-01 08:00:00' + to_milliseconds(i * 600 + pick(i, 0, 600)),
                          '%Y-%m-%dT%H:%M:%S.%gZ'),
           type || room, room,
           round(CASE type WHEN 'temperature' THEN 18 + 9 * u WHEN 'humidity' THEN 35 + 40 * u
                           WHEN 'light' THEN 900 * u ELSE 1500 + 3000 * u END, 1)
    FROM (SELECT i, one_of(i, 1, ['temperature', 'humidity', 'light', 'energy']) AS type,
                 pick(i, 2, 4) AS room, unit(i, 3) AS u FROM range({rows}) t(i))"""


def prices(rows: int, days: int = TRADING_DAYS, step: int = 1) -> str:
    """One row for each symbol on each of `days` days, which are `step` days apart."""
    return f"""
    SELECT 'NYSE' AS market, ticker(i // {days}) AS symbol, DATE '2005-01-03' + (i % {days} * {step})::INT AS day,
           round(p * (0.99 + 0.02 * unit(i, 2)), 2) AS open, round(p * (1.01 + 0.03 * unit(i, 3)), 2) AS high,
           round(p * (0.99 - 0.03 * unit(i, 4)), 2) AS low, round(p, 2) AS close,
           100 * pick(i, 5, 90000) AS volume, round(p * 0.93, 2) AS adjusted
    FROM (SELECT i, (10 + 150 * unit(i // {days}, 0)) * (0.8 + 0.4 * unit(i, 1)) AS p FROM range({rows}) t(i))"""


def dividends(rows: int, days: int = TRADING_DAYS, step: int = 1) -> str:
    """Quarterly payments by two in three of the symbols that `prices` gives for the same arguments."""
    return f"""
    SELECT 'NYSE' AS market, ticker(i // {days}) AS symbol, DATE '2005-01-03' + (i % {days} * {step})::INT AS day,
           round(0.05 + unit(i, 6), 2) AS dividend
    FROM range(0, {rows}, {91 // step}) t(i) WHERE i // {days} % 3 < 2"""


def movies(rows: int, years: int = 90) -> str:
    return f"""
    SELECT i AS id,
           one_of(i, 0, ['The Silent', 'A Distant', 'The Last', 'One Golden', 'North, by the', 'The Hidden']) || ' '
             || one_of(i, 1, ['Harbour', 'Orchard', 'Signal', 'Winter', 'Staircase', 'River']) || ' ' || i AS title,
           {GENRES}[1 + g] || if(pick(i, 3, 3) > 0, '|' || {GENRES}[1 + (g + 1 + pick(i, 4, 7)) % 8], '') AS genres,
           2024 - pick(i, 5, {years}) AS year, pick(i, 6, 101) AS score
    FROM (SELECT i, pick(i, 2, 8) AS g FROM range({rows}) t(i))"""


def weather(rows: int, days: int = 10000) -> str:
    return f"""
    SELECT 'ST' || lpad((i // {days})::VARCHAR, 6, '0') AS station, DATE '1995-01-01' + (i % {days})::INT AS day,
           round(4 - 13 * cos(i % {days} * 2 * pi() / 365.25) + 8 * (unit(i, 0) + unit(i, 1)), 1) AS celsius,
           if(pick(i, 2, 3) = 0, round(30 * unit(i, 3) ** 2, 2), 0) AS rain
    FROM range({rows}) t(i)"""


def cases(rows: int, days: int = 100) -> str:
    """A report from each district on each day, the days in order."""
    districts = max(rows // days, 8)
    return f"""
    SELECT lpad(d::VARCHAR, 5, '0') AS code, 'District ' || d AS district,
           if(pick(i, 0, 25) = 0, '', {STATES}[1 + d % 8]) AS state,
           CASE WHEN d % 8 < 5 THEN 'US' WHEN d % 8 < 7 THEN 'Canada' ELSE 'Germany' END AS country,
           strftime(DATE '2020-06-01' + (i // {districts})::INT, '%Y-%m-%dT06:00:00') AS reported,
           round(30 + 20 * unit(d, 1), 6) AS latitude, round(-120 + 45 * unit(d, 2), 6) AS longitude,
           n AS confirmed, n // 40 AS deaths, n // 3 AS recovered, n - n // 40 - n // 3 AS active,
           'District ' || d || ', ' || {STATES}[1 + d % 8] AS label
    FROM (SELECT i, i % {districts} AS d, (20 + pick(d, 3, 400)) * (1 + i // {districts}) AS n
          FROM range({rows}) t(i))"""


def hospitals(rows: int) -> str:
    return f"""
    SELECT 'Hospital ' || i AS hospital, {STATES}[1 + i % 8] AS state,
           40 + pick(i, 0, 500) AS beds, if(pick(i, 1, 10) = 0, NULL, pick(i, 2, 40)) AS icu_beds
    FROM range({rows}) t(i)"""


def points(rows: int) -> str:
    """Eight clusters, far enough apart that k-means has one right answer: `planted`."""
    return f"""
    SELECT c AS planted, round(100 * c + 5 * (unit(i, 1) - unit(i, 2)), 5) AS x,
           round(100 * (1 + c * 3 % 8) + 5 * (unit(i, 3) - unit(i, 4)), 5) AS y
    FROM (SELECT i, 1 + pick(i, 0, 8) AS c FROM range({rows}) t(i))"""


def edges(rows: int) -> str:
    """Ten edges to a vertex, with the low numbers pointed at most."""
    vertices = max(rows // 10, 2)
    return f"""
    SELECT pick(i, 0, {vertices}) AS source, floor({vertices} * unit(i, 1) ** 3)::BIGINT AS target
    FROM range({rows}) t(i)"""


def visits(rows: int) -> str:
    """Two rows to a visitor, in no order. Some visitors get none, so 7 million rows have 3 million keys."""
    return f"""
    SELECT 'visitor-' || lpad(hex(hash(pick(i, 0, {rows // 2}))), 16, '0') AS visitor, pick(i, 1, 1000) AS page,
           pick(i, 2, 100000) AS ms
    FROM range({rows}) t(i)"""


def reviews(rows: int) -> str:
    """Texts of 100 to 900 bytes, with commas, quotes, line breaks and characters of every UTF-8 length."""
    phrases = """['It arrived late, dented, and without a manual. ', 'The label says "waterproof"; it is not. ',
        'Größe und Qualität sind in Ordnung, würde es wieder kaufen. ', '配送が早くて、品質も良かったです。',
        'Très bien, mais un peu cher à mon goût.' || chr(10), 'Работает как надо, спасибо. ',
        'Five stars 🌟, would order again.' || chr(10), 'My brother asked for a refund, and got it in a week. ']"""
    return f"""
    SELECT i AS id, one_of(i, 0, ['Zürich', 'São Paulo', '東京', 'Portland, Oregon', 'Kraków']) AS city,
           repeat({" || ".join(f"one_of(i, {salt}, {phrases})" for salt in (1, 2, 3))}, 1 + pick(i, 4, 5)) AS body,
           1 + pick(i, 5, 5) AS stars
    FROM range({rows}) t(i)"""


def orders(rows: int) -> str:
    return f"""
    SELECT i AS id,
           {{'name': 'Customer ' || pick(i, 0, 100000),
             'address': {{'state': one_of(i, 1, {STATES}), 'zip': (10000 + pick(i, 2, 90000))::VARCHAR}}}} AS customer,
           {{'method': one_of(i, 3, ['card', 'cash', 'invoice']), 'total': round(500 * unit(i, 4), 2)}} AS payment,
           [{{'sku': ticker(pick(i, 5 + n, 9000)), 'quantity': 1 + pick(i, 10 + n, 9)}}
            FOR n IN range(1 + pick(i, 15, 4))] AS items
    FROM range({rows}) t(i)"""


# Each benchmark file's rows at scale 1, and its query. Those with none come from `weir sample`.
FILES: dict[str, tuple[int, Callable[[int], str] | None]] = {
    "taxi.csv": (4_000_000, None),
    "sensors.csv": (20_000_000, None),
    "prices.csv": (17_500_000, prices),
    "dividends.csv": (17_500_000, dividends),
    "movies.csv": (18_000_000, movies),
    "weather.csv": (35_000_000, weather),
    "cases.json": (4_000_000, cases),
    "hospitals.json": (8_000, hospitals),
    "points.csv": (1_000_000, points),
    "edges.csv": (10_000_000, edges),
    "visits.csv": (7_000_000, visits),
    "reviews.csv": (550_000, reviews),
    "orders.json": (1_100_000, orders),
    "quotes.csv": (4_400_000, prices),
    "packed.csv.gz": (4_400_000, prices),
    "shards": (4_400_000, prices),
    "history.parquet": (10_000_000, prices),
}
SAMPLES = {
    "smart_home/readings.csv": readings(400),
    "nyse/prices/prices.csv": prices(416, days=104, step=7),
    "nyse/dividends/dividends.csv": dividends(416, days=104, step=7),
    "movies.csv": movies(400, years=6),
    "weather/days.csv": weather(730, days=365),
    "weather/links.csv": edges(300),
    "covid/cases/cases.json": cases(96, days=4),
    "covid/hospitals/hospitals.json": hospitals(40),
}


def write(query: str, path: Path, suffix: str, header: bool = True) -> None:
    import duckdb  # Not at the top: feed.py needs only `weir sample`, and runs without the peers.

    csv = f"FORMAT csv, HEADER {header}"
    layout = {".json": "FORMAT json", ".parquet": "FORMAT parquet", ".gz": f"{csv}, COMPRESSION gzip"}.get(suffix, csv)
    target = str(path).replace("'", "''")
    duckdb.connect().execute(f"{MACROS} COPY ({query}) TO '{target}' ({layout})")


def split(file: Path, directory: Path, rows: int, parts: int, header: bool) -> None:
    """Cuts a file of one row a line into a new directory of `parts` files, each with the header if there is one."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    with file.open("rb") as lines:
        first = lines.readline() if header else b""
        for part in range(parts):
            with (directory / f"{part:05}.csv").open("wb") as target:
                target.write(first)
                target.writelines(islice(lines, rows * (part + 1) // parts - rows * part // parts))


def benchmark_file(path: Path, scale: float, weir: str) -> None:
    full, query = FILES[path.name]
    rows = max(round(full * scale), 100)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".part")
    if query is None:
        with partial.open("wb") as file:
            subprocess.run([weir, "sample", path.stem, "--rows", str(rows)], stdout=file, check=True)
    else:
        write(query(rows), partial, path.suffix)
    if path.name == "shards":
        whole = partial.replace(path.with_suffix(".whole"))
        split(whole, partial, rows, max(round(SHARDS * scale), 2), header=True)
        whole.unlink()
    partial.replace(path)


def samples() -> None:
    for name, query in SAMPLES.items():
        path = Path(__file__).resolve().parent.parent / "configs" / "samples" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write(query, path, path.suffix, header=not name.startswith("smart_home"))


if __name__ == "__main__":
    match sys.argv[1:]:
        case []:
            samples()
        case [file, scale, weir]:
            benchmark_file(Path(file), float(scale), weir)
        case _:
            sys.exit(__doc__)
