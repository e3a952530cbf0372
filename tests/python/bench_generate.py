#!/usr/bin/env python3
"""Processes that generate at once, with and without moed, in alternating rounds. See docs/performance.md."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pss import pss_megabytes
from support import Daemon

PROMPT_TOKENS = 32


@dataclasses.dataclass
class Score:
    tokens_per_second: float  # of all processes, from the last first token to the last token
    first_token_seconds: float  # from the prompt
    start_seconds: float  # from starting the processes until all have loaded
    megabytes: float
    clients_per_batch: float
    busy_share: float  # of the daemon


class Clock:
    """A streamer, which generate() gives the prompt and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _tokens: object) -> None:
        self.times.append(time.monotonic())

    def end(self) -> None:
        pass


def generate(options: argparse.Namespace, socket: Path | None, threads: int, seed: int, parent: Connection) -> None:
    import torch
    import transformers

    import moed

    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    transformers.logging.disable_progress_bar()
    model: Any
    if socket:
        model = moed.transformers.from_pretrained(options.model, socket=socket, dtype=torch.bfloat16)
    else:
        model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.bfloat16)
    model.to(options.device)
    prompts = torch.randint(100, 1000, (2, 1, PROMPT_TOKENS), device=options.device)
    keywords = {"attention_mask": torch.ones_like(prompts[0]), "do_sample": True, "pad_token_id": 0}
    parent.send(None)
    model.generate(prompts[0], max_new_tokens=2, **keywords)  # touches the weights, and makes the buffers
    parent.send(None)
    parent.recv()

    clock = Clock()
    model.generate(prompts[1], min_new_tokens=options.tokens, max_new_tokens=options.tokens, streamer=clock, **keywords)
    parent.send(clock.times)
    parent.recv()


@contextlib.contextmanager
def workers(options: argparse.Namespace, socket: Path | None, count: int) -> Iterator[dict[Connection, int]]:
    context = multiprocessing.get_context("spawn")
    threads = max(len(os.sched_getaffinity(0)) // count, 1)
    pids = {}
    with contextlib.ExitStack() as stack:
        for seed in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(target=generate, args=(options, socket, options.threads or threads, seed, theirs))
            process.start()
            stack.callback(process.join)
            stack.callback(process.terminate)
            theirs.close()
            assert process.pid
            pids[ours] = process.pid
        yield pids


def measure(options: argparse.Namespace, count: int, daemon: Daemon | None) -> Score:
    import moed

    started = time.monotonic()
    with workers(options, daemon.socket if daemon else None, count) as pids:
        for pipe in pids:
            pipe.recv()
        loaded = time.monotonic()
        for pipe in pids:
            pipe.recv()
        before = moed.connect(daemon.socket).stats() if daemon else {}
        for pipe in pids:
            pipe.send(None)
        runs: list[list[float]] = [pipe.recv() for pipe in pids]
        memory = pss_megabytes([*pids.values(), *([daemon.process.pid] if daemon else [])])

    merged, busy_seconds = 1.0, 0.0
    if daemon:
        after = moed.connect(daemon.socket).stats()
        shares = [stats["clients_per_batch"] * stats["batches"] for stats in (before, after)]
        merged = (shares[1] - shares[0]) / (after["batches"] - before["batches"])
        busy_seconds = after["busy_seconds"] - before["busy_seconds"]
    first, last = max(times[1] for times in runs), max(times[-1] for times in runs)
    rate = sum(moment > first for times in runs for moment in times) / (last - first)
    first_token = statistics.mean(times[1] - times[0] for times in runs)
    busy = busy_seconds / (last - min(times[0] for times in runs))
    return Score(rate, first_token, loaded - started, memory, merged, busy)


def save_random_model(folder: str) -> str:
    import torch
    import transformers

    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 8}
    config = transformers.AutoConfig.for_model("qwen3_moe", num_hidden_layers=4, vocab_size=1000, **sizes)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def compare(options: argparse.Namespace) -> None:
    scores: dict[tuple[int, str], list[Score]] = {}
    flags = "--model", options.model, "--device", options.device, "--tactic", options.tactic, "--direct", options.direct
    with Daemon(*flags) as daemon:
        for _ in range(options.rounds):
            for count in options.processes:
                scores.setdefault((count, "plain"), []).append(measure(options, count, None))
                scores.setdefault((count, "moed"), []).append(measure(options, count, daemon))

    print("processes experts  tokens/s  first token s  start s  PSS MB  clients/batch  daemon busy")
    for (count, how), rounds in scores.items():
        medians = map(statistics.median, zip(*map(dataclasses.astuple, rounds), strict=True))
        print("{:9} {:7} {:9.1f} {:14.2f} {:8.1f} {:7.0f} {:14.2f} {:12.0%}".format(count, how, *medians))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="a folder or a cached hub id; by default a small random model")
    parser.add_argument("--device", default="cpu", help="of the daemon and the processes")
    parser.add_argument("--tactic", default="auto", help="of a daemon on a GPU")
    parser.add_argument("--direct", default="cpu", help="of the daemon")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--threads", type=int, help="of each process; by default its share of the cores")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        options.model = options.model or save_random_model(scratch)
        compare(options)


if __name__ == "__main__":
    main()
