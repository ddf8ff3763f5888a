"""The benchmark's jobs, as each engine would have them written.

In every text, `@name` stands for the quoted path of the generated file of that name.
"""

from dataclasses import dataclass, field

# The columns of each file. All but taxi.csv and sensors.csv start with a header.
COLUMNS = {
    "taxi.csv": "id STRING, revision STRING, dropoff TIMESTAMP, dropoff_lat DOUBLE, dropoff_lon DOUBLE, "
    "licence STRING, medallion STRING, passengers INT, pickup TIMESTAMP, pickup_lat DOUBLE, pickup_lon DOUBLE, "
    "rate_code INT, stored_and_forwarded STRING, miles DOUBLE, seconds INT, vendor STRING",
    "sensors.csv": "type STRING, ts TIMESTAMP, device STRING, room INT, reading DOUBLE",
    "prices.csv": "market STRING, symbol STRING, day DATE, open DOUBLE, high DOUBLE, low DOUBLE, close DOUBLE, "
    "volume BIGINT, adjusted DOUBLE",
    "dividends.csv": "market STRING, symbol STRING, day DATE, dividend DOUBLE",
    "movies.csv": "id BIGINT, title STRING, genres STRING, year INT, score INT",
    "weather.csv": "station STRING, day DATE, celsius DOUBLE, rain DOUBLE",
    "cases.json": "code STRING, district STRING, state STRING, country STRING, reported STRING, latitude DOUBLE, "
    "longitude DOUBLE, confirmed BIGINT, deaths BIGINT, recovered BIGINT, active BIGINT, label STRING",
    "hospitals.json": "hospital STRING, state STRING, beds INT, icu_beds INT",
    "points.csv": "planted INT, x DOUBLE, y DOUBLE",
    "edges.csv": "source BIGINT, target BIGINT",
    "visits.csv": "visitor STRING, page INT, ms BIGINT",
    "reviews.csv": "id BIGINT, city STRING, body STRING, stars INT",
}
COLUMNS |= dict.fromkeys(["quotes.csv", "packed.csv.gz", "shards", "history.parquet"], COLUMNS["prices.csv"])
POLARS_TYPES = {
    "STRING": "pl.String",
    "INT": "pl.Int32",
    "BIGINT": "pl.Int64",
    "DOUBLE": "pl.Float64",
    "DATE": "pl.Date",
    "TIMESTAMP": "pl.Datetime('us')",
}


def pairs(columns: str) -> dict[str, str]:
    return {name: kind for name, kind in map(str.split, columns.split(", "))}


def has_header(file: str) -> bool:
    return file not in ("taxi.csv", "sensors.csv")


def stem(file: str) -> str:
    return file.partition(".")[0]


def weir_table(file: str) -> str:
    return f"CREATE TABLE {stem(file)} ({COLUMNS[file]}) WITH (location = @{file});\n"


def duckdb_view(file: str, **retyped: str) -> str:
    columns = pairs(COLUMNS[file]) | retyped
    if file.endswith(".json"):
        scan = f"read_json(@{file}, format = 'newline_delimited', columns = {columns})"
    elif file.endswith(".parquet"):
        scan = f"read_parquet(@{file})"
    else:
        files = f"@{file}" if "." in file else f"@{file} || '/*.csv'"
        scan = f"read_csv({files}, auto_detect = false, header = {has_header(file)}, columns = {columns})"
    return f"CREATE VIEW {stem(file)} AS FROM {scan};\n"


def polars_scan(file: str, only: str = "", **retyped: str) -> str:
    if file.endswith(".parquet"):
        return f"{stem(file)} = pl.scan_parquet(@{file})\n"
    columns = {name: kind for name, kind in pairs(COLUMNS[file]).items() if not only or name in only.split()}
    schema = ", ".join(f"{name!r}: {POLARS_TYPES[kind]}" for name, kind in (columns | retyped).items())
    if file.endswith(".json"):
        return f"{stem(file)} = pl.scan_ndjson(@{file}, schema={{{schema}}})\n"
    return f"{stem(file)} = pl.scan_csv(@{file}, has_header={has_header(file)}, schema={{{schema}}})\n"


@dataclass(frozen=True)
class Job:
    name: str
    title: str
    # The result's columns. Unless it is `ordered`, rows are matched by those that are not DOUBLE.
    result: str
    weir: str
    # Each peer's ways to write the job, by name; the fastest counts. DuckDB's end in a query. Polars' leave a
    # lazy frame in `result`, and are tried with each ENGINE.
    duckdb: dict[str, str] = field(default_factory=dict)
    polars: dict[str, str] = field(default_factory=dict)
    # For a job with no peers, a Python program that writes the right answer to the file OUTPUT.
    reference: str = ""
    # A row of the report for each; they share the peers' times.
    modes: tuple[str, ...] = ("",)
    ordered: bool = False
    spills: bool = False
    # For a job with peers, the table of the report that it is in.
    group: str = "design"
    # The extension of the file that the job writes its result to, as OUTPUT. With none, weir prints CSV.
    writes: str = ""


# How DuckDB and Polars write each format. All three engines compress Parquet with Snappy.
WRITERS = {
    "csv": ("FORMAT csv, HEADER", "sink_csv('OUTPUT', engine=ENGINE)"),
    "jsonl": ("FORMAT json", "sink_ndjson('OUTPUT', engine=ENGINE)"),
    "parquet": ("FORMAT parquet, COMPRESSION snappy", "sink_parquet('OUTPUT', compression='snappy', engine=ENGINE)"),
}


def duckdb_program(sql: str, writes: str = "") -> str:
    setup, _, query = sql.rpartition(";")
    layout = WRITERS[writes or "csv"][0]
    script = f"SET autoinstall_known_extensions = false; {setup}; COPY ({query}) TO 'OUTPUT' ({layout})"
    return f'import duckdb\nduckdb.execute("""{script}""")'


def polars_program(code: str, engine: str, writes: str = "") -> str:
    finish = WRITERS[writes][1] if writes else "collect(engine=ENGINE).write_csv('OUTPUT')"
    return f"import polars as pl\nENGINE = {engine!r}\n{code}\nresult.{finish}"


def portable(name: str, title: str, result: str, files: list[str], sql: str, polars: str) -> Job:
    """A job whose SQL is the same for weir and for DuckDB."""
    return Job(
        name,
        title,
        result,
        weir="".join(map(weir_table, files)) + sql,
        duckdb={"": "".join(map(duckdb_view, files)) + sql},
        polars={"": polars},
        ordered="LIMIT" in sql,
    )


def spilling(name: str, title: str, result: str, sql: str) -> Job:
    reference = duckdb_program(duckdb_view("prices.csv") + sql)
    weir = weir_table("prices.csv") + sql
    return Job(name, title, result, weir, reference=reference, ordered="ORDER BY" in sql, spills=True)


PER_VENDOR = "SELECT vendor, sum(passengers) AS passengers FROM taxi GROUP BY vendor"
VENDORS = Job(
    "vendors",
    "passengers per vendor",
    "vendor STRING, passengers BIGINT",
    weir=f"CREATE STREAM taxi ({COLUMNS['taxi.csv']}) WITH (location = @taxi.csv);\n{PER_VENDOR}",
    duckdb={"": duckdb_view("taxi.csv") + PER_VENDOR},
    polars={"": polars_scan("taxi.csv") + "result = taxi.group_by('vendor').agg(pl.col('passengers').sum())"},
    modes=("--drain", "--batch"),
)

# weir always parses the times. The peers may instead cut the minute out of the text, where that is faster.
MINUTES = Job(
    "minutes",
    "sensor averages per minute",
    "minute TIMESTAMP, type STRING, room INT, mean DOUBLE",
    weir=f"""CREATE STREAM sensors ({COLUMNS["sensors.csv"]}, WATERMARK FOR ts AS ts - INTERVAL '5' SECOND)
WITH (location = @sensors.csv);
SELECT window_start AS minute, type, room, avg(reading) AS mean
FROM TUMBLE(sensors, ts, INTERVAL '1' MINUTE) GROUP BY window_start, type, room""",
    duckdb={
        "times parsed": duckdb_view("sensors.csv")
        + "SELECT date_trunc('minute', ts), type, room, avg(reading) FROM sensors GROUP BY ALL",
        "times as text": duckdb_view("sensors.csv", ts="STRING")
        + """SELECT minute || ':00', type, room, mean
FROM (SELECT left(ts, 16) AS minute, type, room, avg(reading) AS mean FROM sensors GROUP BY ALL)""",
    },
    polars={
        "times parsed": polars_scan("sensors.csv")
        + "result = sensors.group_by(pl.col('ts').dt.truncate('1m'), 'type', 'room').agg(pl.col('reading').mean())",
        "times as text": polars_scan("sensors.csv", ts="STRING")
        + """result = (sensors.group_by(pl.col('ts').str.slice(0, 16), 'type', 'room').agg(pl.col('reading').mean())
    .with_columns(pl.col('ts') + ':00'))""",
    },
    modes=("--drain", "--batch"),
)

TYPES = portable(
    "types",
    "sensor average by type",
    "type STRING, mean DOUBLE",
    ["sensors.csv"],
    "SELECT type, avg(reading) AS mean FROM sensors GROUP BY type",
    polars_scan("sensors.csv") + "result = sensors.group_by('type').agg(pl.col('reading').mean())",
)

# The times stay text for every engine, as they do in Hive scripts.
PEAKS = """SELECT s.type, min(s.ts) AS first_seen, min(s.room) AS room, s.reading
FROM sensors s JOIN (SELECT type, max(reading) AS peak FROM sensors GROUP BY type) p
  ON s.type = p.type AND s.reading = p.peak
GROUP BY s.type, s.reading"""
MAXIMUM = Job(
    "maximum",
    "sensor maximum, self-join",
    "type STRING, first_seen STRING, room INT, reading DOUBLE",
    weir=weir_table("sensors.csv").replace("ts TIMESTAMP", "ts STRING") + PEAKS,
    duckdb={"": duckdb_view("sensors.csv", ts="STRING") + PEAKS},
    polars={
        "": polars_scan("sensors.csv", ts="STRING")
        + """peaks = sensors.group_by('type').agg(pl.col('reading').max())
result = (sensors.join(peaks, on=['type', 'reading']).group_by('type', 'reading')
    .agg(pl.col('ts').min(), pl.col('room').min()).select('type', 'ts', 'room', 'reading'))"""
    },
)

NYSE = portable(
    "nyse",
    "NYSE yearly, left join",
    "symbol STRING, year INT, high DOUBLE, low DOUBLE, mean_close DOUBLE, paid DOUBLE",
    ["prices.csv", "dividends.csv"],
    """SELECT p.symbol, year(p.day) AS year, max(p.high) AS high, min(p.low) AS low, avg(p.close) AS mean_close,
       coalesce(sum(d.dividend), 0) AS paid
FROM prices p LEFT JOIN dividends d ON p.symbol = d.symbol AND p.day = d.day
GROUP BY p.symbol, year(p.day)""",
    polars_scan("prices.csv")
    + polars_scan("dividends.csv")
    + """result = (prices.join(dividends, on=['symbol', 'day'], how='left').group_by('symbol', pl.col('day').dt.year())
    .agg(pl.col('high').max(), pl.col('low').min(), pl.col('close').mean(), pl.col('dividend').sum()))""",
)

MOVIES = portable(
    "movies",
    "movies, rank then aggregate",
    "genre STRING, year INT, mean DOUBLE, best STRING, worst STRING, films BIGINT",
    ["movies.csv"],
    """WITH films AS (
  SELECT id, title, split_part(genres, '|', 1) AS genre, year, score FROM movies WHERE year >= 1960
), placed AS (
  SELECT *, rank() OVER (PARTITION BY genre, year ORDER BY score DESC, id) AS from_top,
            rank() OVER (PARTITION BY genre, year ORDER BY score, id) AS from_bottom
  FROM films
)
SELECT genre, year, avg(score) AS mean, max(CASE WHEN from_top = 1 THEN title END) AS best,
       max(CASE WHEN from_bottom = 1 THEN title END) AS worst, count(*) AS films
FROM placed GROUP BY genre, year""",
    # Polars ranks by one column, so the score and the id are packed into one.
    polars_scan("movies.csv")
    + """score = pl.col('score').cast(pl.Int64) * 2**40
result = (movies.filter(pl.col('year') >= 1960)
    .with_columns(genre=pl.col('genres').str.split_exact('|', 1).struct.field('field_0'))
    .with_columns(from_top=(pl.col('id') - score).rank('min').over('genre', 'year'),
                  from_bottom=(pl.col('id') + score).rank('min').over('genre', 'year'))
    .group_by('genre', 'year')
    .agg(pl.col('score').mean(), best=pl.when(pl.col('from_top') == 1).then('title').max(),
         worst=pl.when(pl.col('from_bottom') == 1).then('title').max(), films=pl.len()))""",
)

WEATHER = portable(
    "weather",
    "weather, filter and top ten",
    COLUMNS["weather.csv"],
    ["weather.csv"],
    "SELECT station, day, celsius, rain FROM weather WHERE rain > 0 ORDER BY celsius DESC, day, station LIMIT 10",
    polars_scan("weather.csv")
    + """result = (weather.filter(pl.col('rain') > 0)
    .sort('celsius', 'day', 'station', descending=[True, False, False]).head(10))""",
)

COVID = portable(
    "covid",
    "COVID JSON, filter and sum",
    "state STRING, confirmed BIGINT, active BIGINT",
    ["cases.json"],
    """SELECT state, sum(confirmed) AS confirmed, sum(active) AS active FROM cases
WHERE country = 'US' AND state <> '' AND reported = '2020-06-30T06:00:00' GROUP BY state""",
    polars_scan("cases.json", only="state country reported confirmed active")
    + """result = (cases.filter(pl.col('country') == 'US', pl.col('state') != '',
                       pl.col('reported') == '2020-06-30T06:00:00')
    .group_by('state').agg(pl.col('confirmed', 'active').sum()))""",
)

# Each engine keeps the layers its own default way, which for the peers is in memory.
LAKE = portable(
    "lake",
    "COVID JSON, staged tables",
    "state STRING, confirmed BIGINT, active BIGINT, beds BIGINT",
    ["cases.json", "hospitals.json"],
    """CREATE TABLE us_cases AS SELECT code, district, state, reported, confirmed, recovered, active
FROM cases WHERE country = 'US' AND state <> '';
CREATE TABLE capacity AS SELECT state, sum(beds) AS beds FROM hospitals GROUP BY state;
CREATE TABLE report AS SELECT c.state, sum(c.confirmed) AS confirmed, sum(c.active) AS active, h.beds
FROM us_cases c JOIN capacity h ON c.state = h.state
WHERE c.reported = '2020-06-30T06:00:00' GROUP BY c.state, h.beds;
SELECT * FROM report""",
    polars_scan("cases.json", only="code district state country reported confirmed recovered active")
    + polars_scan("hospitals.json", only="state beds")
    + """us_cases = (cases.filter(pl.col('country') == 'US', pl.col('state') != '').drop('country')
    .collect(engine=ENGINE))
capacity = hospitals.group_by('state').agg(pl.col('beds').sum()).collect(engine=ENGINE)
result = (us_cases.lazy().filter(pl.col('reported') == '2020-06-30T06:00:00').join(capacity.lazy(), on='state')
    .group_by('state', 'beds').agg(pl.col('confirmed', 'active').sum())
    .select('state', 'confirmed', 'active', 'beds'))""",
)

KMEANS = Job(
    "kmeans",
    "KMEANS, eight clusters",
    "planted INT, size BIGINT, cost DOUBLE, x DOUBLE, y DOUBLE",
    weir=weir_table("points.csv")
    + "SELECT CAST(round(x / 100) AS INT) AS planted, size, cost, x, y FROM KMEANS(points, 8, x, y)",
    reference=duckdb_program(
        duckdb_view("points.csv")
        + "SELECT planted, count(*), count(*) * (var_pop(x) + var_pop(y)), avg(x), avg(y) FROM points GROUP BY 1"
    ),
)

PAGERANK = Job(
    "pagerank",
    "PAGERANK",
    "vertex BIGINT, rank DOUBLE",
    weir=weir_table("edges.csv") + "SELECT vertex, rank FROM PAGERANK(edges, source, target)",
    reference="""import numpy as np, polars as pl
edges = pl.read_csv(@edges.csv).to_numpy()
vertex, ends = np.unique(edges, return_inverse=True)
source, target = ends.reshape(edges.shape).T.copy()
degree = np.bincount(source, minlength=len(vertex)).clip(1)
rank, change = np.ones(len(vertex)), 1.0
while change > 1e-9:
    new = 0.85 * np.bincount(target, (rank / degree)[source], len(vertex))
    new += 1 - new.mean()
    rank, change = new, np.abs(new / rank - 1).max()
pl.DataFrame({'vertex': vertex, 'rank': rank}).write_csv('OUTPUT')""",
)

SPILL_SORT = spilling(
    "spill-sort",
    "sort every row",
    COLUMNS["prices.csv"],
    "SELECT * FROM prices ORDER BY volume, symbol, day",
)
SPILL_AGGREGATE = spilling(
    "spill-aggregate",
    "aggregate, a group a row",
    "year INT, days BIGINT, spread DOUBLE, volume BIGINT",
    """SELECT year(day) AS year, count(*) AS days, avg(high - low) AS spread, sum(volume) AS volume
FROM (SELECT symbol, day, max(high) AS high, min(low) AS low, sum(volume) AS volume FROM prices GROUP BY symbol, day)
GROUP BY year(day)""",
)
SPILL_JOIN = spilling(
    "spill-join",
    "join each day to the next",
    "year INT, days BIGINT, gap DOUBLE, volume BIGINT",
    """SELECT year(a.day) AS year, count(*) AS days, avg(abs(b.open - a.close)) AS gap,
       sum(a.volume + b.volume) AS volume
FROM prices a JOIN prices b ON a.symbol = b.symbol AND a.day + 1 = b.day GROUP BY year(a.day)""",
)

JOBS = [VENDORS, MINUTES, TYPES, MAXIMUM, NYSE, MOVIES, WEATHER, COVID, LAKE]
JOBS += [KMEANS, PAGERANK, SPILL_SORT, SPILL_AGGREGATE, SPILL_JOIN]
