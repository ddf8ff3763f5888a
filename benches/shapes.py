"""Jobs on shapes of data that weir was not designed around, and on Parquet. peers.py runs them.

The texts follow the conventions of jobs.py.
"""

from dataclasses import replace

from jobs import (
    COLUMNS,
    JOBS,
    Job,
    duckdb_view,
    polars_scan,
    portable,
    stem,
    weir_table,
)

KEYS = portable(
    "keys",
    "millions of string keys",
    "visits BIGINT, visitors BIGINT, longest BIGINT",
    ["visits.csv"],
    """SELECT visits, count(*) AS visitors, max(ms) AS longest
FROM (SELECT visitor, count(*) AS visits, sum(ms) AS ms FROM visits GROUP BY visitor) GROUP BY visits""",
    polars_scan("visits.csv")
    + """result = (visits.group_by('visitor').agg(pl.col('ms').sum(), visits=pl.len())
    .group_by('visits').agg(visitors=pl.len(), longest=pl.col('ms').max()))""",
)

TEXT = portable(
    "text",
    "long quoted, non-ASCII text",
    "city STRING, characters BIGINT, stars DOUBLE",
    ["reviews.csv"],
    """SELECT city, sum(length(body)) AS characters, avg(stars) AS stars
FROM reviews WHERE body LIKE '%refund%' GROUP BY city""",
    polars_scan("reviews.csv")
    + """result = (reviews.filter(pl.col('body').str.contains('refund', literal=True)).group_by('city')
    .agg(pl.col('body').str.len_chars().cast(pl.Int64).sum(), pl.col('stars').mean()))""",
)

# DuckDB's parallel reader may give up on quoted line breaks.
TEXT.duckdb["one reader"] = TEXT.duckdb[""].replace("auto_detect = false", "auto_detect = false, parallel = false")

EVERY_COLUMN = portable(
    "columns",
    "every column read",
    "market STRING, symbol STRING, day DATE, open DOUBLE, high DOUBLE, low DOUBLE, close DOUBLE, volume BIGINT, "
    "adjusted DOUBLE",
    ["quotes.csv"],
    """SELECT min(market), max(symbol), max(day), avg(open), max(high), min(low), avg(close), sum(volume), avg(adjusted)
FROM quotes""",
    polars_scan("quotes.csv")
    + """result = quotes.select(pl.min('market'), pl.max('symbol'), pl.max('day'), pl.mean('open'), pl.max('high'),
    pl.min('low'), pl.mean('close'), pl.sum('volume'), pl.mean('adjusted'))""",
)

# Each engine declares only the fields that it needs.
NESTED = Job(
    "nested",
    "nested JSON",
    "state STRING, total DOUBLE, items BIGINT, first_quantity BIGINT",
    weir="""CREATE TABLE orders (customer STRUCT<address: STRUCT<state: STRING>>, payment STRUCT<total: DOUBLE>,
                     items ARRAY<STRUCT<quantity: BIGINT>>) WITH (location = @orders.json);
SELECT customer.address.state, sum(payment.total), sum(size(items)), sum(items[0].quantity)
FROM orders GROUP BY customer.address.state""",
    duckdb={
        "": """SELECT customer.address.state, sum(payment.total), sum(len(items)), sum(items[1].quantity)
FROM read_json(@orders.json, format = 'newline_delimited', columns = {customer: 'STRUCT(address STRUCT(state STRING))',
               payment: 'STRUCT(total DOUBLE)', items: 'STRUCT(quantity BIGINT)[]'}) GROUP BY ALL"""
    },
    polars={
        "": """orders = pl.scan_ndjson(@orders.json, schema={
    'customer': pl.Struct({'address': pl.Struct({'state': pl.String})}), 'payment': pl.Struct({'total': pl.Float64}),
    'items': pl.List(pl.Struct({'quantity': pl.Int64}))})
result = (orders.select(pl.col('customer').struct['address'].struct['state'], pl.col('payment').struct['total'],
                        pl.col('items').list.len(), pl.col('items').list.first().struct['quantity'])
    .group_by('state').sum())"""
    },
)


def per_symbol(name: str, title: str, file: str) -> Job:
    """The same aggregate of prices, however they are stored."""
    return portable(
        name,
        title,
        "symbol STRING, mean DOUBLE, volume BIGINT",
        [file],
        f"SELECT symbol, avg(close) AS mean, sum(volume) AS volume FROM {stem(file)} GROUP BY symbol",
        polars_scan(file) + f"result = {stem(file)}.group_by('symbol').agg(pl.mean('close'), pl.sum('volume'))",
    )


def copying(name: str, title: str, file: str, writes: str, order: tuple[str, ...] = ()) -> Job:
    """Writes every row to one file: sorted by `order`, or else in the order of the input."""
    query = f"SELECT * FROM {stem(file)}" + (f" ORDER BY {', '.join(order)}" if order else "")
    return Job(
        name,
        title,
        COLUMNS[file],
        weir=f"{weir_table(file)}COPY ({query}) TO 'OUTPUT'",
        duckdb={"": duckdb_view(file) + query},
        polars={"": f"{polars_scan(file)}result = {stem(file)}" + (f".sort{order}" if order else "")},
        ordered=True,
        writes=writes,
    )


# The matches are spread evenly, so no engine can skip a row group by its statistics.
SELECTIVE = portable(
    "parquet-filter",
    "Parquet, one row in 10,000",
    "symbol STRING, day DATE, close DOUBLE, volume BIGINT",
    ["history.parquet"],
    "SELECT symbol, day, close, volume FROM history WHERE volume < 900",
    polars_scan("history.parquet")
    + "result = history.filter(pl.col('volume') < 900).select('symbol', 'day', 'close', 'volume')",
)

SHAPES = [
    KEYS,
    TEXT,
    EVERY_COLUMN,
    NESTED,
    per_symbol("gzip", "gzip CSV", "packed.csv.gz"),
    per_symbol("small-files", "5,000 small CSV files", "shards"),
    copying("sort", "sort into a file", "quotes.csv", "csv", order=("volume", "symbol", "day")),
    copying("to-csv", "CSV to CSV", "quotes.csv", "csv"),
    copying("to-json", "CSV to JSON Lines", "quotes.csv", "jsonl"),
    copying("to-parquet", "CSV to Parquet", "quotes.csv", "parquet"),
]
PARQUET = [
    per_symbol("parquet-aggregate", "Parquet, aggregate", "history.parquet"),
    SELECTIVE,
    copying("parquet-copy", "Parquet to Parquet", "history.parquet", "parquet"),
]
ALL_JOBS = JOBS + [replace(job, group="shapes") for job in SHAPES] + [replace(job, group="parquet") for job in PARQUET]
