"""Runs the `sh` and `sql` blocks of the manual. Each page has a folder, and its blocks run there in order.

- A `sql` block runs with `--drain`, in the page's warehouse. A comment of one word after a query is its answer.
- One that starts with `-- NAME.sql` is also a file of that name, for every page.
- One that names an object store, a database server or a broker is only planned, with closed ports for its hosts.
- A command that ends in `&` stays up for the rest of its page. Any other endless one is stopped at its first row.
- `cargo run` runs the binary under test. Other `cargo` lines and benchmarks are only checked to name what exists.
"""

import contextlib
import csv
import functools
import http.server
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import threading
import tomllib
from pathlib import Path

import pytest
from conftest import WEIR, eventually, program

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(.*)\n((?:.*\n)*?) *```$", re.MULTILINE)
NOT_RUN = {"csv", "ini", "json", "rust", "rust,ignore", "text"}

FILES = {
    "movies.csv": "title,year\nUp,2009\n",
    "orders.csv": "Order ID;price;day\nA-1;2,5;14.03.2025\n",
}
VARIABLES = {
    "ANALYST_PASSWORD": "analyst-word",
    "DATABASE_URL": "postgres://app@localhost:5432/site",
    "KAFKA_PASSWORD": "kafka-word",
    "KEY": "key-word",
    "SECRET": "secret-word",
}

# A command that would use a fixed port by default, and the option that names this port.
DEFAULT_PORTS = [
    ("weir replay", "--listen", 7777),
    ("weir serve", "--postgres", 5433),
    ("weir serve", "--ui", 4040),
    ("weir cluster scheduler", "--listen", 50050),
    ("weir cluster executor", "--scheduler", 50050),
]
ADDRESS = re.compile(r"(?:(?<=//|\d,)[a-z][\w.-]*|localhost|127\.0\.0\.1):(\d{4,5})\b")
BARE_PORT = re.compile(r"(-p |port=|--postgres |--ui )(\d{4,5})\b")
OUTSIDE = re.compile(r"(s3|kafka|postgres)://|DATABASE_URL")
ENDLESS = re.compile(r"weir demo|FROM 'tcp://")
READY = {
    "weir replay": "listening on",
    "weir serve": "clients can connect",
    "weir run": "dashboard is at",
    "weir cluster scheduler": "listening on",
    "weir cluster executor": "listening on",
}


def blocks(page):
    return FENCE.findall(page.read_text())


def named_files():
    found = {"clicks.csv": next(text for kind, text in blocks(ROOT / "docs/streaming.md") if kind == "csv")}
    for page in PAGES:
        found |= {name[1]: text for _, text in blocks(page) if (name := re.match(r"-- (\w+\.sql)\n", text))}
    return found


def commands(block):
    command = ""
    for line in block.replace("\\\n", "").splitlines(keepends=True):
        command += line
        try:
            words = shlex.split(command, comments=True)
        except ValueError:  # A quote is still open.
            continue
        if words:
            yield re.sub(r"\s+# .*", "", command).strip(), words
        command = ""
    assert not command


def check_cargo(words):
    features = tomllib.loads((ROOT / "Cargo.toml").read_text())["features"]
    assert words[1] in {"build", "install", "test"}
    rest = iter(words[2:])
    for option in rest:
        if option == "--features":
            assert set(next(rest).split(",")) <= set(features)
        elif option == "--path":
            assert (ROOT / next(rest) / "Cargo.toml").exists()
        else:
            assert option in {"--all-features", "--bins", "--examples", "--locked", "--release"}


class Reader:
    """Types the examples of one page."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup, self.ports, self.count = folder, cleanup, {}, 0
        shutil.copytree(ROOT / "configs", folder / "configs", ignore=shutil.ignore_patterns(".weir"))
        for name, text in (FILES | named_files()).items():
            (folder / name).write_text(text)
        (folder / ".bin").mkdir()
        (folder / ".bin/weir").symlink_to(WEIR)
        # No proxy, key or database of the machine's gets in.
        self.environment = {"HOME": str(folder), "PATH": f"{folder}/.bin:{os.environ['PATH']}"}
        self.environment |= {name: self.localised(value) for name, value in VARIABLES.items()}

    def port(self, written):
        """Bound but not listening, so that it is closed and given to nobody else, until weir takes it."""
        if written not in self.ports:
            holder = self.cleanup.enter_context(socket.socket())
            holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            holder.bind(("127.0.0.1", 0))
            self.ports[written] = holder.getsockname()[1]
        return self.ports[written]

    def localised(self, text):
        text = ADDRESS.sub(lambda it: f"127.0.0.1:{self.port(it[1])}", text)
        text = BARE_PORT.sub(lambda it: f"{it[1]}{self.port(it[2])}", text)
        text = re.sub(r"https://example\.com", lambda _: self.web_server(), text)
        for scheme, hosts in re.findall(r"([\w-]+)://(?:\w+@)?([^/'\"\s]*)", text):
            is_local = all(host.startswith("127.0.0.1:") for host in hosts.split(","))
            has_endpoint = scheme == "s3" and "'s3.endpoint' = 'http://127.0.0.1:" in text
            assert is_local or has_endpoint or scheme == "sqlite", f"this would leave the machine: {text}"
        return text

    def web_server(self):
        handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=self.folder)
        server = self.cleanup.enter_context(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever).start()
        self.cleanup.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    def start(self, command):
        self.count += 1
        out, err = self.folder / f".out-{self.count}", self.folder / f".err-{self.count}"
        with out.open("w") as stdout, err.open("w") as stderr:
            process = subprocess.Popen(
                ["bash", "-o", "pipefail", "-c", command],
                cwd=self.folder,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        self.cleanup.callback(stop, process)
        return process, out, err

    def finish(self, command):
        process, out, err = self.start(command)
        if process.wait(timeout=60) != 0:
            fail(command, err)
        return out.read_text()

    def sql(self, block):
        mode = ["check"] if OUTSIDE.search(block) else ["run", "--drain", "--warehouse", ".warehouse"]
        printed = self.finish(shlex.join(["weir", *mode, f"--execute={self.localised(block)}"]))
        rows = iter(",".join(row).replace("\\N", "NULL") or "NULL" for row in csv.reader(printed.splitlines()))
        for answer in re.findall(r"; +-- (\S+)$", block, re.MULTILINE):
            assert answer in rows, f"{block}\nprinted\n{printed}"

    def sh(self, block):
        for command, words in commands(block):
            if command.startswith("cargo run -- "):
                self.command(command.replace("cargo run --", "weir"))
            elif words[0] == "cargo":
                check_cargo(words)
            elif words[0].startswith("benches/"):
                assert os.access(ROOT / words[0], os.X_OK), command
            elif words[0] == "export":
                self.environment |= dict(word.split("=", 1) for word in words[1:])
            else:
                for name in {"curl", "openssl", "psql"} & set(words):
                    program(name)
                self.command(command)

    def command(self, command):
        command = re.sub(r"--ui(?! \d)", "--ui 4040", command)
        for start, option, port in DEFAULT_PORTS:
            if command.startswith(start) and option not in command:
                command = command.replace(start, f"{start} {option} 127.0.0.1:{port}")
        command = self.localised(command)
        if command.endswith("&"):
            sign = next(sign for start, sign in READY.items() if command.startswith(start))
            process, out, err = self.start(f"exec {command[:-1]}")
            await_sign(command, process, err, lambda: sign in err.read_text())
        elif ENDLESS.search(command):
            process, out, err = self.start(f"exec {command}")
            await_sign(command, process, err, lambda: out.read_text().count("\n") > 1)
            stop(process)
        else:
            self.finish(command)


def fail(command, err):
    if "--features" in (said := err.read_text()):
        pytest.skip(f"the rest of this page needs another build: {said}")
    pytest.fail(f"{command}\n{said}")


def await_sign(command, process, err, has_shown):
    eventually(lambda: process.poll() is not None or has_shown())
    if not has_shown():
        fail(command, err)


def stop(process):
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(page, tmp_path):
    assert 2 * len(blocks(page)) == page.read_text().count("```")
    with contextlib.ExitStack() as cleanup:
        reader = Reader(tmp_path, cleanup)
        for kind, text in blocks(page):
            if kind not in NOT_RUN:
                {"sh": reader.sh, "sql": reader.sql}[kind](text)


def test_links_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"
