"""Runs a command with S3, Azure Blob Storage and PostgreSQL servers on loopback, and variables that say where.

Usage: servers.py CACHE COMMAND..., where CACHE holds seaweedfs/ and node/ as .ci/run installs them.
"""

import base64
import contextlib
import email.utils
import glob
import hmac
import json
import os
import secrets
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path

HOST = "127.0.0.1"
Variables = dict[str, str]


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server((HOST, 0))).getsockname()[1] for _ in range(count)]


def patiently(attempt: Callable[[], object]) -> None:
    deadline = time.monotonic() + 90
    while True:
        try:
            attempt()
            return
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


@contextlib.contextmanager
def running(command: list[str], log: Path, variables: Variables | None = None) -> Iterator[None]:
    with (
        log.open("w") as out,
        subprocess.Popen(command, stdout=out, stderr=out, env=os.environ | (variables or {})) as server,
    ):
        try:
            yield
        finally:
            server.kill()


def put(url: str, data: bytes = b"", headers: Variables | None = None) -> None:
    urllib.request.urlopen(urllib.request.Request(url, data, headers or {}, method="PUT"), timeout=20).close()


@contextlib.contextmanager
def s3(cache: Path, folder: Path) -> Iterator[Variables]:
    """The bucket `private` needs the keys. Anyone may use `public`."""
    key, secret, parts = secrets.token_hex(10), secrets.token_hex(20), ["master", "volume", "filer", "s3"]
    identities = [
        {"name": "tests", "credentials": [{"accessKey": key, "secretKey": secret}], "actions": ["Admin"]},
        {"name": "anonymous", "actions": ["Read:public", "List:public", "Write:public"]},
    ]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    (folder / "s3").mkdir()
    ports = dict(zip([f"{part}.port{kind}" for part in parts for kind in ["", ".grpc"]], free_ports(8), strict=True))
    command = [
        str(cache / "seaweedfs/bin/weed"),
        "server",
        "-s3",
        f"-ip={HOST}",
        f"-ip.bind={HOST}",
        f"-dir={folder}/s3",
    ]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=100", "-master.volumeSizeLimitMB=1024"]
    command += [f"-s3.config={folder}/s3.json", *(f"-{name}={port}" for name, port in ports.items())]
    with running(command, folder / "s3.log"):
        endpoint = f"http://{HOST}:{ports['s3.port']}"
        for bucket in ["private", "public"]:
            url = f"http://{HOST}:{ports['filer.port']}/buckets/{bucket}/ready"
            patiently(lambda url=url: put(url, b"ready" * 1000))  # type: ignore[misc]
        patiently(lambda: urllib.request.urlopen(f"{endpoint}/public/ready", timeout=20).close())
        yield {"WEIR_TEST_S3": endpoint, "WEIR_TEST_S3_KEY": key, "WEIR_TEST_S3_SECRET": secret}


@contextlib.contextmanager
def azure(cache: Path, folder: Path) -> Iterator[Variables]:
    """The account `weir` has the container `private`."""
    key, [port] = secrets.token_bytes(32), free_ports(1)
    command = [str(cache / "node/node_modules/.bin/azurite-blob"), "--blobHost", HOST, "--blobPort", str(port)]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck", "--silent"]
    with running(command, folder / "azure.log", {"AZURITE_ACCOUNTS": f"weir:{base64.b64encode(key).decode()}"}):
        headers = {"x-ms-date": email.utils.formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
        lines = ["PUT", *[""] * 4, "text/plain", *[""] * 6, *(f"{name}:{value}" for name, value in headers.items())]
        signed = "\n".join([*lines, "/weir/weir/private", "restype:container"]).encode()
        signature = base64.b64encode(hmac.digest(key, signed, "sha256")).decode()
        headers |= {"Authorization": f"SharedKey weir:{signature}", "Content-Type": "text/plain"}
        patiently(lambda: put(f"http://{HOST}:{port}/weir/private?restype=container", headers=headers))
        settings = (
            f"AccountName=weir;AccountKey={base64.b64encode(key).decode()};BlobEndpoint=http://{HOST}:{port}/weir"
        )
        yield {"WEIR_TEST_AZURE": settings}


@contextlib.contextmanager
def postgres(folder: Path) -> Iterator[Variables]:
    """It offers TLS, with a certificate for `localhost`."""
    programs, data, [port] = max(glob.glob("/usr/lib/postgresql/*/bin")), folder / "postgres", free_ports(1)
    password, is_root = secrets.token_hex(12), os.geteuid() == 0
    owner = ["runuser", "-u", "postgres", "--"] if is_root else []
    data.mkdir()
    (data / "password").write_text(password)
    if is_root:
        folder.chmod(0o755)
        shutil.chown(data, "postgres")

    def run(command: str) -> None:
        subprocess.run(owner + shlex.split(command), check=True, capture_output=True, cwd=data)

    run(f"{programs}/initdb -D db -U weir -E UTF8 -A scram-sha-256 --pwfile password --no-sync")
    run(
        "openssl req -x509 -newkey rsa:2048 -nodes -keyout db/server.key -out db/server.crt -subj /CN=localhost "
        "-addext subjectAltName=DNS:localhost -addext basicConstraints=CA:FALSE"
    )
    settings = f"-c port={port} -c listen_addresses={HOST} -c unix_socket_directories= -c ssl=on"
    control = f"{programs}/pg_ctl -D {data}/db -l {data}/log -s -w -o '{settings}'"
    run(f"{control} start")
    try:
        yield {
            "WEIR_TEST_POSTGRES": f"postgres://weir:{password}@{HOST}:{port}/postgres",
            "WEIR_TEST_POSTGRES_CERTIFICATE": f"{data}/db/server.crt",
            "WEIR_TEST_POSTGRES_RESTART": f"cd {data} && {shlex.join(owner)} {control} -m immediate restart",
        }
    finally:
        run(f"{control} -m immediate stop")


def main() -> None:
    cache, variables = Path(sys.argv[1]), dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="weir-servers-") as name, contextlib.ExitStack() as stack:
        for server in [s3(cache, Path(name)), azure(cache, Path(name)), postgres(Path(name))]:
            variables |= stack.enter_context(server)
        sys.exit(subprocess.run(sys.argv[2:], env=variables, check=False).returncode)


if __name__ == "__main__":
    main()
