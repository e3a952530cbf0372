"""Measures what a steady client keeps of its rate beside clients that ask for too much. See docs/performance.md."""

import contextlib
import json
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import raw_client as raw
from daemons import moectl, serving

ROUNDS = 5
SECONDS = 1

Neighbour = Callable[[Path, int], None]


def reconnect(rows: int, hidden: int) -> Neighbour:
    def one_request(path: Path, _port: int) -> None:
        with raw.RawClient.greeted(path) as client:
            model = raw.unpack(client.call(raw.OPEN_MODEL)[raw.MODEL])[1]
            client.call(raw.new_memfd(4 * rows * hidden))
            client.say(raw.submit(model, 1, rows))
            while raw.RESULT not in (reply := client.hear()):
                assert raw.ERROR not in reply, raw.refusal(reply)

    return one_request


def repeat(command: raw.Message, at_once: int) -> Neighbour:
    def on_one_connection(path: Path, _port: int) -> None:
        with raw.RawClient.greeted(path) as client:
            while True:
                client.say(command, at_once)
                for _ in range(at_once):
                    client.hear()

    return on_one_connection


def query_once(path: Path, _port: int) -> None:
    with raw.RawClient.greeted(path) as client:
        client.call(raw.QUERY_STATS)


def scrape(_path: Path, port: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as scraper, scraper.makefile("rb") as reply:
        scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        assert b"moed_tokens_total" in reply.read()


def for_ever(neighbour: Neighbour, path: Path, port: int) -> None:
    while True:
        neighbour(path, port)


@contextlib.contextmanager
def beside(neighbours: list[Neighbour], port: int) -> Iterator[None]:
    path, context = Path(os.environ["MOED_SOCKET"]), multiprocessing.get_context("fork")
    processes = [context.Process(target=for_ever, args=(neighbour, path, port)) for neighbour in neighbours]
    for process in processes:
        process.start()
    try:
        time.sleep(0.3)
        yield
        assert all(process.is_alive() for process in processes)
    finally:
        for process in processes:
            process.kill()
            process.join()


def rate(rows: int) -> float:
    report = json.loads(moectl("bench", "--json", "--clients=1", f"--tokens={rows}", f"--seconds={SECONDS}"))
    return float(report["tokens_per_second"]) / rows


def measure(shape: str, layers: int, rows: int, cases: dict[str, list[Neighbour]]) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MOED_SOCKET"] = f"{folder}/socket"
        moectl("synth", f"--shape={shape}", f"--layers={layers}", f"{folder}/model")
        with serving("--model", f"{folder}/model", "--metrics", port):
            print(f"{rows} rows on {layers} layers of {shape}: median (least to most) of {ROUNDS} rounds")
            for title, neighbours in cases.items():
                alone, kept = [], []
                for _ in range(ROUNDS):
                    alone.append(rate(rows))
                    with beside(neighbours, port):
                        kept.append(rate(rows) / alone[-1])
                print(
                    f"  beside {title:48} {statistics.median(kept):4.0%} ({min(kept):.0%} to {max(kept):.0%})",
                    f"of {statistics.median(alone):.0f} requests a second",
                    flush=True,
                )


def main() -> None:
    measure(
        "qwen3_moe:512,256,16,4", 1, 384, {"two workers that reconnect for each request": [reconnect(384, 512)] * 2}
    )
    measure(
        "qwen3_moe:16,8,256,8",
        58,
        1,
        {
            "a client that polls statistics": [repeat(raw.QUERY_STATS, 1)],
            "four that reconnect to poll statistics": [query_once] * 4,
            "a loop of scrapes": [scrape],
            "a flood of requests that are refused": [repeat(raw.submit(99, 1, 1), 200)],
            "a flood of OpenModel": [repeat(raw.OPEN_MODEL, 200)],
        },
    )


if __name__ == "__main__":
    main()
