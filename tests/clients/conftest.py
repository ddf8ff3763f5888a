"""Runs weir for real clients: a browser, psql, psycopg, JDBC and a reader of workbooks.

    WEIR=target/debug/weir pytest tests/clients

A test whose client is not installed is skipped.
"""

import os
import re
import shutil
import subprocess
import time
from pathlib import Path

import pytest

WEIR = str(Path(os.environ.get("WEIR", "target/debug/weir")).resolve())


def eventually(check):
    deadline = time.monotonic() + 20
    while not (found := check()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)
    return found


def program(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


class Weir:
    def __init__(self, folder):
        self.folder, self.processes = folder, []

    def run(self, sql):
        return subprocess.run([WEIR, "run", "-e", sql], cwd=self.folder, check=False, capture_output=True, text=True)

    def start(self, *arguments):
        environment = {**os.environ, "WEIR_ADMIN_PASSWORD": "admin-word"}
        with open(self.folder / "log", "w") as log:
            command = [WEIR, *arguments]
            self.processes.append(
                subprocess.Popen(command, cwd=self.folder, env=environment, stdout=subprocess.DEVNULL, stderr=log)
            )

    def notice(self, pattern):
        return eventually(lambda: re.search(pattern + "\n", (self.folder / "log").read_text()))[1]


@pytest.fixture
def weir(tmp_path):
    running = Weir(tmp_path)
    yield running
    for process in running.processes:
        process.kill()
        process.wait()
