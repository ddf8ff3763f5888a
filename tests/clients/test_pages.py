import datetime
import socket

import openpyxl
import pytest
from conftest import program
from playwright.sync_api import expect, sync_playwright

MARKUP = "<img src=x onerror=alert(1)><a href='http://127.0.0.1:1'>%{x}</a></script>"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        # No name resolves, so that the browser's own services reach nothing.
        only_loopback = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        page = playwright.chromium.launch(executable_path=program("chromium"), args=[only_loopback]).new_page()
        faults = []
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda line: line.type == "error" and faults.append(line.text))
        page.on("dialog", lambda dialog: faults.append(dialog.message))
        page.on("request", lambda it: it.url.startswith(("http://127.0.0.1", "file:", "data:")) or faults.append(it))
        yield page
        assert not faults


def test_the_chart_and_the_table_follow_a_feed(weir, page):
    stream = "CREATE STREAM s (t INT, k STRING, n INT, ts AS timestamp(t), WATERMARK FOR ts AS ts)"
    query = "SELECT window_start, k, sum(n) AS n FROM TUMBLE(s, ts, INTERVAL '1' MINUTE) GROUP BY 1, 2"
    weir.start("run", "--ui", "0", "-e", f"{stream} WITH (location = 'tcp-listen://127.0.0.1:0'); {query}")
    page.goto(weir.notice("dashboard is at (.*)"))
    feed = socket.create_connection(("127.0.0.1", int(weir.notice(r"listening on 127.0.0.1:(\d+).*"))))
    rows, points = page.locator(".rows tbody tr"), page.locator(".chart .scatterlayer .point")

    feed.sendall(b"1,oak,2\n2,oak,3\n")
    expect(rows).to_have_text(["1970-01-01T00:00:00Zopenoak5"])
    expect(points).to_have_count(1)
    feed.sendall(f"61,oak,7\n62,{MARKUP},1\n63,oak,{MARKUP}\n".encode())
    expect(rows).to_have_text(
        [f"1970-01-01T00:01:00Zopen{MARKUP}1", "1970-01-01T00:01:00Zopenoak7", "1970-01-01T00:00:00Zoak5"]
    )
    expect(page.locator(".legendtext")).to_have_text(["oak", MARKUP[:60]][::-1])
    expect(page.locator("#jobs td").last).to_have_text(f"63,oak,{MARKUP}")
    expect(page.locator("img, .chart a")).to_have_count(0)

    for _ in range(10):
        if page.evaluate("document.activeElement.type") != "search":
            page.keyboard.press("Tab")
    page.keyboard.type("OAK")
    expect(rows).to_have_count(2)
    page.keyboard.press("Tab")
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.path().read_text().splitlines()[1:] == [
        "1970-01-01T00:00:00Z,oak,5",
        "1970-01-01T00:01:00Z,oak,7",
    ]

    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).not_to_have_css("background-color", light)
    page.set_viewport_size({"width": 360, "height": 700})
    expect(page.locator(".chart .main-svg").first).to_have_attribute("height", "280")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(
    ("columns", "marks"), [("k, n", ".barlayer .point"), ("k, n AS lat, -n AS lon", ".scatterlayer .point")]
)
def test_a_saved_page_stands_alone(weir, page, columns, marks):
    rows = f"""VALUES ('oak', 2.5), ("{MARKUP}", 1) t(k, n)"""
    assert weir.run(f"COPY (SELECT {columns} FROM {rows}) TO 'trees.html'").returncode == 0
    page.goto((weir.folder / "trees.html").as_uri())
    expect(page.locator("tbody td:first-child")).to_have_text(["oak", MARKUP])
    expect(page.locator(marks)).to_have_count(2)
    expect(page.locator("img, .chart a")).to_have_count(0)


def test_a_workbook_has_numbers_dates_and_text(weir):
    cells = {
        "1.25": 1.25,
        "7": 7,
        "true": True,
        "NULL": None,
        "DATE '2024-02-29'": datetime.datetime(2024, 2, 29),
        "TIMESTAMP '2024-07-01 10:30:15'": datetime.datetime(2024, 7, 1, 10, 30, 15),
        "'=1+1'": "=1+1",
        "'007'": "007",
        "9007199254740993": "9007199254740993",
        "DATE '1850-01-01'": "1850-01-01",
        "double('nan')": "NaN",
    }
    columns = ", ".join(f"{cell} AS c{place}" for place, cell in enumerate(cells))
    assert weir.run(f"SET TIME ZONE 'Europe/Berlin'; COPY (SELECT {columns}) TO 'a.xlsx'").returncode == 0
    header, row = openpyxl.load_workbook(weir.folder / "a.xlsx").active.rows
    assert (header[0].value, [cell.value for cell in row]) == ("c0", list(cells.values()))
    assert all(cell.data_type != "f" for cell in row)


@pytest.mark.parametrize(("name", "limit"), [("a.xlsx", "1,048,575"), ("a.html", "20000")])
def test_too_many_rows_are_refused(weir, name, limit):
    done = weir.run(f"COPY (SELECT NULL AS n FROM (SELECT explode(sequence(1, 1048576)))) TO '{name}'")
    assert done.returncode == 1 and limit in done.stderr and not (weir.folder / name).exists()
