"""Runs llama-server on a Unix socket, and asks it questions."""

import http.client
import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

START_SECONDS = 120


@dataclass
class Server:
    process: subprocess.Popen[bytes]
    folder: Path

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def request(self, path: str, body: object = None) -> tuple[int, Any]:
        connection = http.client.HTTPConnection("localhost")
        with socket.socket(socket.AF_UNIX) as connection.sock:
            connection.sock.connect(str(self.folder / "http.sock"))
            connection.request("GET" if body is None else "POST", path, None if body is None else json.dumps(body))
            response = connection.getresponse()
            return response.status, json.load(response)

    def ask(self, path: str, body: object) -> Any:
        status, answer = self.request(path, body)
        assert status == 200, (answer, self.log())
        return answer

    def is_ready(self) -> bool:
        try:
            return self.request("/health")[0] == 200
        except (FileNotFoundError, ConnectionError):
            return False

    def wait_until_ready(self) -> bool:
        """Returns False if the server exits instead."""
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and not self.is_ready():
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        return self.process.poll() is None


@contextmanager
def started(command: Sequence[object], **options: Any) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as name, open(f"{name}/log", "w") as log:
        words = [*map(str, command), "--host", f"{name}/http.sock"]
        with subprocess.Popen(words, stdout=log, stderr=log, **options) as process:
            try:
                yield Server(process, Path(name))
            finally:
                process.kill()


@contextmanager
def ready(command: Sequence[object], **options: Any) -> Iterator[Server]:
    with started(command, **options) as server:
        assert server.wait_until_ready(), server.log()
        yield server
