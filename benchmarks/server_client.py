"""Starts `outrider serve` and talks to it, with a client too light to show in a measurement."""

import json
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPResponse
from typing import Any

from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Server:
    port: int
    process: subprocess.Popen[str] | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def send(self, path: str, body: Any = None, **headers: str) -> HTTPConnection:
        """A GET, or a POST of bytes or JSON. Closing the connection hangs up."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        connection.request("GET" if data is None else "POST", path, data, headers)
        return connection

    @contextmanager
    def open(self, path: str, body: Any = None, **headers: str) -> Iterator[HTTPResponse]:
        with closing(self.send(path, body, **headers)) as line, line.getresponse() as response:
            yield response

    def call(self, path: str, body: Any = None, **headers: str) -> tuple[int, Any]:
        with self.open(path, body, **headers) as response:
            return response.status, json.load(response)

    def metric(self, name: str, **labels: str) -> float:
        with self.open("/metrics") as response:
            families = list(text_string_to_metric_families(response.read().decode()))
        samples = [sample for family in families for sample in family.samples]
        [value] = [
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        ]
        return value

    def wait_for(self, name: str, value: float) -> None:
        deadline = time.monotonic() + 60
        while (found := self.metric(name)) != value:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name} is {found}, not {value}")
            time.sleep(0.01)


def events(response: HTTPResponse) -> Iterator[Any]:
    for line in response:
        if line.startswith(b"data: ") and line.strip() != b"data: [DONE]":
            yield json.loads(line.removeprefix(b"data: "))


@contextmanager
def serving(model: object, *flags: str) -> Iterator[Server]:
    command = [sys.executable, "-m", "outrider", "serve", str(model), "--port=0", "--no-access-log"]
    process = subprocess.Popen([*command, *flags], stderr=subprocess.PIPE, text=True)
    assert process.stderr
    try:
        while not (line := process.stderr.readline()).startswith("Serving "):
            if not line:
                raise RuntimeError("the server did not start")
            sys.stderr.write(line)
        threading.Thread(target=sys.stderr.writelines, args=[process.stderr], daemon=True).start()
        yield Server(int(line.rpartition(":")[2]), process)
    finally:
        process.kill()  # its stages follow it
        process.wait()
