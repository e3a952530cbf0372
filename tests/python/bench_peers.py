#!/usr/bin/env python3
"""Times moed, ggml, ik_llama.cpp and transformers on the experts of one GGUF file, by turns.

scripts/bench-peers builds ggml and runs this. It prints a row of JSON for each case, which peers_report.py reads.
"""

from __future__ import annotations

import argparse
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch

import moed
from peers import Engine, Ggml, Ik, Moed, Problem, make_codes_symmetric, read_layers, transformers_engine
from support import Daemon, synth

FORMATS = ["BF16", "Q8_0", "Q6_K", "Q4_K", "Q4_0", "MXFP4"]

# A small shape gets enough layers to be far larger than a cache.
LAYERS = {"granite-1b": 12}

# The rows of these are no multiple of 256, which the K types need.
WITHOUT_K_TYPES = {"gpt-oss-20b"}

# The engines have the same weights, and differ in how they round inputs to 8 bits or to BF16.
TOLERANCE = 0.03

# These run only once in a case if that takes over SLOW_S, and not at all if it would take ten times as long.
MAY_BE_SLOW = ("ggml", "transformers")
SLOW_S = 0.5

MIN_ROUNDS = 5

# The first lets the threads of the previous engine stop spinning. The second is a client's attention between layers.
ENGINE_PAUSE_S, CALL_PAUSE_S = 0.02, 500e-6

THREADS = len(os.sched_getaffinity(0))

Draw = Callable[[int], Problem]


def draw(model: moed.Model, skewed: bool, tokens: int) -> Problem:
    """Skewed routing follows Zipf's law, with other favourites each time so that no cache holds them."""
    layer = model.layers[int(torch.randint(len(model.layers), ()))]
    popularity = 1 / (1.0 + torch.randperm(layer.experts)) if skewed else torch.ones(layer.experts)
    ids = torch.multinomial(popularity.expand(tokens, -1), layer.top_k).int()
    return Problem(layer.number, torch.randn(tokens, layer.hidden), ids, torch.randn(ids.shape).softmax(1))


def time_calls(engine: Engine, problems: list[Problem], warm_up: Problem) -> list[float]:
    time.sleep(ENGINE_PAUSE_S)
    engine(warm_up)()
    seconds = []
    for problem in problems:
        call = engine(problem)
        time.sleep(CALL_PAUSE_S)
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def measure(engines: dict[str, Engine], draw: Draw, tokens: int, budget_s: float) -> dict[str, list[float]]:
    """Each round gives every engine the same problems. The times are of all rounds, in order, so they pair up."""
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    deadline, rounds = time.monotonic() + budget_s, 0
    while rounds < MIN_ROUNDS or time.monotonic() < deadline:
        problems = [draw(tokens) for _ in range(max(16 // tokens, 1))]
        for name, engine in engines.items():
            if name not in MAY_BE_SLOW or min(seconds[name], default=0) < SLOW_S:
                seconds[name] += time_calls(engine, problems, draw(1))
        rounds += 1
    return seconds


def require_agreement(engines: dict[str, Engine], problem: Problem) -> None:
    expected = next(iter(engines.values()))(problem)()
    for name, engine in engines.items():
        error = float((engine(problem)().float() - expected).norm() / expected.norm())
        assert error < TOLERANCE, f"{name} is off by {error:.2g}, so it does not compute the same layer"


def open_engines(
    stack: ExitStack, path: Path, form: str, options: argparse.Namespace
) -> tuple[moed.Model, dict[str, Engine]]:
    """moed's engines are named for their --activations."""
    engines: dict[str, Engine] = {}
    for activations in ("exact", "bf16") if form == "BF16" else ("quantized",):
        flags = "--model", path, "--activations", activations, "--direct", "cpu", "--log-level", "warning"
        daemon = stack.enter_context(Daemon(*flags))
        for name, direct in ("direct", True), ("socket", False):
            engines[f"{activations} {name}"] = own = stack.enter_context(closing(Moed(daemon.socket, direct)))
    model = own.model

    layers = read_layers(path, len(model.layers))
    for name, kind, folder in ("ik", Ik, options.ik), ("ggml", Ggml, options.ggml):
        if folder:
            engines[name] = stack.enter_context(closing(kind(folder, layers, THREADS)))
    if form == "BF16":
        engines["transformers"] = transformers_engine(layers)
    return model, engines


def measure_file(path: Path, shape: str, form: str, options: argparse.Namespace) -> None:
    with ExitStack() as stack:
        model, engines = open_engines(stack, path, form, options)
        require_agreement(engines, draw(model, False, 2))
        # ik_llama.cpp has other kernels for an expert with many rows.
        require_agreement({n: e for n, e in engines.items() if n != "transformers"}, draw(model, True, 64))

        token_s = dict.fromkeys(MAY_BE_SLOW, 0.0)  # in the engine's latest case
        for tokens, skewed in [(n, False) for n in options.tokens] + [(n, True) for n in options.skewed]:
            running = {name: e for name, e in engines.items() if tokens * token_s.get(name, 0) < 10 * SLOW_S}
            seconds = measure(running, partial(draw, model, skewed), tokens, options.seconds)
            token_s |= {name: min(seconds[name]) / tokens for name in MAY_BE_SLOW if name in seconds}
            labels = {"shape": shape, "format": form, "tokens": tokens, "skewed": skewed, "threads": THREADS}
            print(json.dumps(labels | {"seconds": seconds}), flush=True)
            print(f"{shape}, {form}, {tokens} tokens", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, help="the folder that holds ggml's libggml-cpu.so")
    parser.add_argument("--ik", type=Path, help="the folder that holds ik_llama.cpp's libggml.so")
    parser.add_argument("--shapes", nargs="+", default=["qwen3-30b", "gpt-oss-20b", "granite-1b"])
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="GGUF's types")
    parser.add_argument("--tokens", nargs="*", type=int, default=[1, 8, 64, 512, 2048])
    parser.add_argument("--skewed", nargs="*", type=int, default=[64], help="token counts with skewed routing")
    parser.add_argument("--seconds", type=float, default=1, help="after which a case starts no further round")
    options = parser.parse_args()

    torch.set_num_threads(THREADS)
    for shape in options.shapes:
        for form in options.formats:
            if shape in WITHOUT_K_TYPES and form.endswith("_K"):
                continue
            with tempfile.TemporaryDirectory(prefix="moed-") as scratch:
                path = synth(Path(scratch, "model.gguf"), shape, LAYERS.get(shape, 1), form=form)
                make_codes_symmetric(path)
                measure_file(path, shape, form, options)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
