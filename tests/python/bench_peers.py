#!/usr/bin/env python3
"""Times moed through its socket, ggml and transformers on one layer, by turns, beside this machine's limits.

scripts/bench-peers builds ggml and runs this. It prints a row of JSON for each case, which peers_report.py reads.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

import moed
from peers import Engine, Ggml, GgmlLibrary, load_experts, transformers_engine
from support import Daemon, synth

# For each format of ggml's, moed's that are held against it. A star stands for --activations quantized.
MATCHES = {"BF16": ["bf16"], "Q8_0": ["fp8", "int8", "int8*"], "Q4_0": ["int4", "int4*"], "MXFP4": ["mxfp4", "mxfp4*"]}

# Tensors that hold every expert, as gpt-oss's do, come in no integer format.
STACKED_FORMATS = {"gpt-oss-20b": {"bf16", "fp8", "mxfp4"}}

# transformers is left out of a case in which one call would take longer.
SLOWEST_S = 10

# How far ggml's output may be from moed's in BF16: what its weights' rounding explains, and no more.
TOLERANCES = {"BF16": 0.015, "Q8_0": 0.03, "Q4_0": 0.25, "MXFP4": 0.3}

# Longer than any engine's threads spin for more work.
PAUSE_S = 0.02


class Ceilings:
    def __init__(self) -> None:
        self.library = ctypes.CDLL(str(Path(os.environ["MOED_BUILD"], "tests/bench/libceilings.so")))
        self.library.ceilings_read_rate.restype = self.library.ceilings_flop_rate.restype = ctypes.c_double
        self.handle = ctypes.c_void_p()
        assert self.library.ceilings_create(ctypes.byref(self.handle), None) == 0
        self.threads = int(self.library.ceilings_threads(self.handle))

    def sample(self) -> tuple[float, float]:
        """Operations and bytes a second. Reading comes last, since it also empties the caches."""
        return self.library.ceilings_flop_rate(self.handle), self.library.ceilings_read_rate(self.handle)


def draw(layer: moed.LayerInfo, tokens: int, skewed: bool) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Skewed routing follows Zipf's law, with other favourites each time so that no cache holds them."""
    popularity = 1 / (1.0 + torch.randperm(layer.experts)) if skewed else torch.ones(layer.experts)
    ids = torch.multinomial(popularity.expand(tokens, -1), layer.top_k).int()
    return torch.randn(tokens, layer.hidden).bfloat16().float(), ids, torch.randn(ids.shape).softmax(1)


def time_calls(engine: Engine, problems: list[Any], warm_up: Any) -> list[float]:
    time.sleep(PAUSE_S)
    engine(*warm_up)()
    seconds = []
    for problem in problems:
        call = engine(*problem)
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return seconds


def measure(
    engines: dict[str, Engine], layer: moed.LayerInfo, tokens: int, skewed: bool, ceilings: Ceilings, budget_s: float
) -> dict[str, Any]:
    """Each round gives every engine the same problems. The times are of all rounds, in order, so they pair up."""
    expert, deadline = 3 * layer.hidden * layer.width, time.monotonic() + budget_s
    seconds: dict[str, list[float]] = {name: [] for name in [*engines, "floor"]}
    rates = []
    while time.monotonic() < deadline:
        rates.append(ceilings.sample())
        operations_a_second, bytes_a_second = rates[-1]
        problems = [draw(layer, tokens, skewed) for _ in range(max(8 // tokens, 1))]
        for name, engine in engines.items():
            seconds[name] += time_calls(engine, problems, draw(layer, 1, skewed))
        for _, ids, _ in problems:
            reading = 2 * expert * len(ids.unique()) / bytes_a_second
            seconds["floor"].append(max(reading, 2 * expert * ids.numel() / operations_a_second))
    flops, bandwidth = map(statistics.median, zip(*rates, strict=True))
    return {"rounds": len(rates), "flops": flops, "bandwidth": bandwidth, "seconds": seconds}


@contextlib.contextmanager
def serving(shape: str, form: str, threads: int, scratch: Path) -> Iterator[moed.Model]:
    folder = scratch / form.rstrip("*")
    if not folder.exists():
        synth(folder, shape, layers=1, form=folder.name)
    activations = "quantized" if form.endswith("*") else "exact"
    flags = "--model", folder, "--threads", threads, "--activations", activations, "--log-level", "warning"
    with Daemon(*flags) as daemon, moed.connect(daemon.socket) as client:
        yield client.model()


def moed_engine(model: moed.Model) -> Engine:
    return lambda x, ids, weights: partial(model.experts, 0, x, ids, weights)


def require_agreement(name: str, engine: Engine, problem: Any, expected: torch.Tensor, tolerance: float) -> None:
    error = float((engine(*problem)().float() - expected).norm() / expected.norm())
    assert error < tolerance, f"{name} is off by {error:.2g}, so it does not compute the same layer"


def measure_cases(
    engines: dict[str, Engine],
    layer: moed.LayerInfo,
    cases: list[tuple[int, bool]],
    ceilings: Ceilings,
    budget_s: float,
    labels: dict[str, Any],
) -> None:
    token_s = 0.0  # of transformers, in its latest case
    for tokens, skewed in cases:
        running = {
            name: engine for name, engine in engines.items() if name != "transformers" or tokens * token_s < SLOWEST_S
        }
        result = measure(running, layer, tokens, skewed, ceilings, budget_s)
        if "transformers" in running:
            token_s = statistics.median(result["seconds"]["transformers"]) / tokens
        print(
            json.dumps(labels | {"tokens": tokens, "skewed": skewed, "threads": ceilings.threads} | result), flush=True
        )
        print(f"{labels['shape']}, {labels['format']}, {tokens} tokens", file=sys.stderr)


def measure_shape(shape: str, options: argparse.Namespace, ceilings: Ceilings, scratch: Path) -> None:
    with serving(shape, "bf16", ceilings.threads, scratch) as model:
        layer = model.layers[0]
        problem = draw(layer, 2, False)
        expected = moed_engine(model)(*problem)()
    experts = load_experts(scratch / "bf16")

    for form in options.formats:
        matches = [own for own in MATCHES[form] if own.rstrip("*") in STACKED_FORMATS.get(shape, [own.rstrip("*")])]
        if not matches:
            continue
        with contextlib.ExitStack() as stack:
            ggml = Ggml(GgmlLibrary(options.ggml), experts, form, ceilings.threads)
            stack.callback(ggml.close)
            engines: dict[str, Engine] = {"ggml": ggml}
            if form == "BF16":
                engines["transformers"] = transformers_engine(experts, "grouped_mm")
            for name, engine in engines.items():
                require_agreement(name, engine, problem, expected, TOLERANCES[form])
            for own in matches:
                engines[own] = moed_engine(stack.enter_context(serving(shape, own, ceilings.threads, scratch)))

            cases = [(tokens, False) for tokens in options.tokens] + [(tokens, True) for tokens in options.skewed]
            measure_cases(
                engines,
                layer,
                cases,
                ceilings,
                options.seconds,
                {"shape": shape, "format": form, "repacked": bool(ggml.repacked)},
            )
        for folder in scratch.iterdir():
            shutil.rmtree(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ggml", type=Path, required=True, help="the folder that holds libggml-cpu.so")
    parser.add_argument("--shapes", nargs="+", default=["qwen3-30b", "gpt-oss-20b", "mixtral-8x7b"])
    parser.add_argument("--formats", nargs="+", default=list(MATCHES), choices=list(MATCHES), help="ggml's")
    parser.add_argument("--tokens", nargs="*", type=int, default=[1, 8, 64, 512, 2048])
    parser.add_argument("--skewed", nargs="*", type=int, default=[64], help="token counts with skewed routing")
    parser.add_argument("--seconds", type=float, default=4, help="after which a case starts no further round")
    options = parser.parse_args()

    ceilings = Ceilings()
    torch.set_num_threads(ceilings.threads)
    for shape in options.shapes:
        with tempfile.TemporaryDirectory(prefix="moed-") as scratch:
            measure_shape(shape, options, ceilings, Path(scratch))


if __name__ == "__main__":
    with torch.inference_mode():
        main()
