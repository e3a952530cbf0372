"""How fast weights load beside a plain read of their file, and how a layer's cost grows with a long batch."""

import json
import mmap
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from daemons import moectl, serving

CHECKPOINTS = [
    *(("qwen3-30b", form) for form in ("bf16", "fp8", "int4", "awq", "gptq", "nvfp4")),
    *(("gpt-oss-20b", form) for form in ("bf16", "mxfp4")),
]
ROUNDS = 5
PIECE = 2 << 20
SHORT, LONG = 2048, 20480


def read(path: Path) -> None:
    """With a thread for each core, into huge pages of its own: all that a load without any packing would do."""
    threads, size = len(os.sched_getaffinity(0)), path.stat().st_size
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)

    def read_share(index: int) -> None:
        with path.open("rb") as file, memoryview(memory) as view:
            for start in range(size * index // threads, size * (index + 1) // threads, PIECE):
                os.preadv(file.fileno(), [view[start : start + PIECE]], start)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(read_share, range(threads)))


def seconds(action: Callable[[], object], path: Path, cached: bool) -> float:
    if not cached:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def loading(folder: Path) -> None:
    print(f"{'':18} {'from the disk':>24} {'from the page cache':>28}\n{'':18}" + f"{'load':>12}{'of reading':>15}" * 2)
    with serving("--config", "/dev/null", "--log-level", "error"):
        for shape, form in CHECKPOINTS:
            moectl("synth", "--shape", shape, "--layers", 1, "--format", form, folder / "m")
            path, line = folder / "m/model.safetensors", f"{shape + ' ' + form:18}"
            for cached in (False, True):
                pairs = []
                for _ in range(ROUNDS):
                    actions = partial(read, path), partial(moectl, "load", folder / "m")
                    pairs.append([seconds(action, path, cached) for action in actions])
                    moectl("unload", "m")
                rate = path.stat().st_size / statistics.median(load for _, load in pairs) / 1e9
                line += f"{rate:7.2f} GB/s{statistics.median(plain / load for plain, load in pairs):15.2f}"
            print(line, flush=True)
            shutil.rmtree(folder / "m")


def long_batches(folder: Path) -> None:
    """Each length has a daemon that takes it as one batch."""
    moectl("synth", "--shape", "qwen3-30b", "--layers", 1, folder / "m")
    times: dict[int, list[float]] = {SHORT: [], LONG: []}
    scratch = {}
    for tokens in [SHORT, LONG] * 3:
        with serving("--model", folder / "m", "--max-batch-tokens", tokens):
            result = json.loads(moectl("bench", "--clients", 1, "--tokens", tokens, "--seconds", 10, "--json"))
            times[tokens].append(result["latency_us"]["p50"] / 1e6)
            uses = json.loads(moectl("stats", "--json"))["memory"]
            scratch[tokens] = sum(use["bytes"] for use in uses if use["kind"] == "scratch")
    for tokens in times:
        print(f"{tokens:6} tokens: {statistics.median(times[tokens]):.2f} s, {scratch[tokens] / 1e6:.0f} MB of scratch")
    growth = statistics.median(long / short for short, long in zip(times[SHORT], times[LONG], strict=True))
    print(f"time grows {growth:.1f} times, and scratch {scratch[LONG] / scratch[SHORT]:.1f}")


def main() -> None:
    for part in (loading, long_batches):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            with tempfile.TemporaryDirectory(prefix="moed-") as scratch:
                os.environ["MOED_SOCKET"] = f"{scratch}/sock"
                part(Path(scratch))


if __name__ == "__main__":
    main()
