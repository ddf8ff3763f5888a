import datetime
import os
import subprocess
import uuid
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
from conftest import Weir, program

JOB = """
CREATE TABLE sales AS SELECT 7 AS id, 'tea' AS item, CAST(2.50 AS DECIMAL(9,2)) AS price, DATE '2024-02-29' AS day,
  TIMESTAMP '2024-02-29 10:00:00.25' AS at, 0.5D AS share, true AS paid, X'00ff' AS raw;
CREATE VIEW items AS SELECT item FROM sales;
CREATE TABLE staff AS SELECT 'hidden' AS name;
CREATE ROLE analyst PASSWORD 'analyst-word';
GRANT SELECT ON sales, items TO analyst;
"""
AT = datetime.datetime(2024, 2, 29, 10, 0, 0, 250000, datetime.UTC)
SALE = (7, "tea", Decimal("2.50"), AT.date(), AT, 0.5, True, b"\x00\xff")


def serve(weir, *arguments):
    weir.start("serve", "--postgres", "0", "--ui", "0", "-e", JOB, *arguments)
    return weir.notice("can connect to (.*)")


def psql(address, command, options="", user="analyst"):
    url = f"postgres://{user}:{user}-word@{address}/weir{options}"
    done = subprocess.run([program("psql"), "-XAt", url, "-c", command], check=False, capture_output=True, text=True)
    return done.stdout + done.stderr


def test_psql_lists_and_describes(weir):
    address = serve(weir)
    assert [line.split("|")[:3] for line in psql(address, r"\dt").splitlines()] == [["public", "sales", "table"]]
    assert "staff" in psql(address, r"\dt", user="admin")
    assert "items" in psql(address, r"\d")
    columns = [line.split("|")[:2] for line in psql(address, r"\d sales").splitlines()]
    assert columns[:2] == [["id", "integer"], ["item", "text"]] and len(columns) == 8
    assert "Did not find" in psql(address, r"\d staff")
    assert "permission denied" in psql(address, "SELECT * FROM staff")
    assert "PostgreSQL 16" in psql(address, "SELECT version()")


def test_tls_is_required_once_it_is_set_up(weir):
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=IP:127.0.0.1"]
    make = [program("openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "cert"]
    subprocess.run([*make, *subject], cwd=weir.folder, check=True, capture_output=True)
    address = serve(weir, "--tls-cert", "cert", "--tls-key", "key")
    assert psql(address, "SELECT id FROM sales", f"?sslmode=verify-full&sslrootcert={weir.folder}/cert") == "7\n"
    assert "needs TLS" in psql(address, "SELECT id FROM sales", "?sslmode=disable")


@pytest.mark.parametrize("binary", [False, True])
def test_psycopg_sends_parameters_and_gets_types(weir, binary):
    with psycopg.connect(f"postgres://analyst:analyst-word@{serve(weir)}/weir") as connection:
        names = ["id", "item", "price", "day", "at", "share", "paid", "raw"]
        sql = f"SELECT * FROM sales WHERE {' AND '.join(f'{name} = %s' for name in names)} LIMIT %s"
        # psycopg prepares a statement once it has run five times.
        for _ in range(7):
            assert connection.execute(sql, (*SALE, 3_000_000_000), binary=binary).fetchall() == [SALE]
        long = Decimal("-12345678901234567890123456789012345.678")
        assert connection.execute(f"SELECT {long}BD, %s", (None,), binary=binary).fetchone() == (long, None)
        later = connection.execute("SELECT at + %s FROM sales", (datetime.timedelta(2, 3661),), binary=binary)
        assert later.fetchone() == (AT + datetime.timedelta(2, 3661),)
        assert connection.execute("SELECT round(2.567::numeric, 2)").fetchone() == (Decimal("2.57"),)
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("SELECT * FROM staff WHERE name = %s", ("hidden",))
        connection.rollback()
        assert connection.execute("SELECT %s", ("' OR 1=1",)).fetchone() == ("' OR 1=1",)


def test_jdbc_lists_tables_and_fetches_rows(weir):
    driver = "/usr/share/java/postgresql.jar"
    if not os.path.exists(driver):
        pytest.skip("the JDBC driver is not installed")
    command = [program("java"), "-cp", driver, Path(__file__).with_name("Listing.java"), serve(weir)]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    want = ["public.sales TABLE", "public.items VIEW", "item text", *["tea 2.50 2024-02-29T10:00:00.250Z"] * 7, "25"]
    assert done.stdout.splitlines() == want, done.stderr


VALUES: list[object] = [
    "two '' quotes, a \\\\ and a \\n",
    b"\\x00\x00'",
    -(2**31),
    -(2**63),
    Decimal("0.05"),
    Decimal("-0.000"),
    Decimal("12E+5"),
    Decimal("9" * 38),
    Decimal("0." + "0" * 37 + "1"),
    0.1,
    -1e300,
    float("inf"),
    float("-inf"),
    datetime.date(1, 1, 1),
    datetime.datetime(2024, 3, 31, 2, 30, 0, 1),
    datetime.datetime(2024, 11, 3, 5, tzinfo=datetime.UTC),
    datetime.datetime(1850, 1, 1, tzinfo=datetime.UTC),
    datetime.timedelta(days=-3, microseconds=5),
    datetime.timedelta(0),
]


@pytest.mark.parametrize("placeholder", ["%t", "%b"])
def test_a_uuid_equals_its_usual_text(weir: Weir, placeholder: str) -> None:
    key = uuid.UUID(int=0xABC << 70)
    with psycopg.connect(f"postgres://analyst:analyst-word@{serve(weir)}/weir") as connection:
        assert connection.execute(f"SELECT {placeholder}", (key,)).fetchone() == (str(key),)


@pytest.mark.parametrize("binary", [False, True])
def test_a_value_comes_back_as_it_was_sent(weir: Weir, binary: bool) -> None:
    url = f"postgres://analyst:analyst-word@{serve(weir)}/weir"
    for zone in ["Europe/Berlin", "America/St_Johns"]:
        with psycopg.connect(url, autocommit=True, options=f"-c TimeZone={zone}") as connection:
            assert str(connection.info.timezone) == zone
            for value in VALUES:
                row = connection.execute("SELECT %b" if binary else "SELECT %t", (value,), binary=binary).fetchone()
                assert row is not None
                is_instant = isinstance(value, datetime.datetime) and value.tzinfo
                assert (row[0].astimezone(datetime.UTC) if is_instant else row[0]) == value
            sql = "SELECT -7Y, if(id = 0, INTERVAL '1' DAY, NULL), at - lag(at) OVER (ORDER BY id), price FROM sales"
            cursor = connection.execute(sql, binary=binary)
            assert cursor.fetchone() == (-7, None, None, Decimal("2.50"))
            assert cursor.description and (cursor.description[3].precision, cursor.description[3].scale) == (9, 2)


def test_values_are_spelled_as_postgresql_spells_them(weir: Weir) -> None:
    address = serve(weir)
    sql = "SELECT 'Infinity'::float8, 3D, INTERVAL '14 months -2 days 3.5 seconds', DATE '0001-01-01' - 1"
    assert psql(address, sql) == "Infinity|3|1 year 2 mons -2 days +00:00:03.5|0001-12-31 BC\n"
    sql = "SET IntervalStyle = iso_8601; SELECT INTERVAL '14 months -2 days 3.5 seconds'"
    assert psql(address, sql).endswith("P1Y2M-2DT3.5S\n")


def test_a_batch_that_fails_says_what_stays(weir: Weir) -> None:
    with psycopg.connect(f"postgres://admin:admin-word@{serve(weir)}/weir", autocommit=True) as connection:
        connection.execute("CREATE TABLE counts (n INT)")
        with pytest.raises(psycopg.Error, match="the 2 changes before this stay applied"):
            connection.cursor().executemany("INSERT INTO counts VALUES (%s)", [("1",), ("2",), ("three",)])
        assert connection.execute("INSERT INTO counts SELECT * FROM counts").rowcount == 2
