"""How fast weights load beside a plain read of their file, and how a layer's cost grows with a long batch."""

import argparse
import json
import mmap
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from daemons import moectl, serving

SAFETENSORS = (
    "bf16 f16 f32 fp8 fp8-tensor fp8-channel int8 int4 int4-asym gptq gptq-act-order awq w4a8 mxfp4 nvfp4 nvfp4-ct"
)
GGUF = "BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
# A format in capitals is written as a GGUF file.
CHECKPOINTS = [
    *(("qwen3-30b", form) for form in f"{SAFETENSORS} {GGUF}".split()),
    *(("gpt-oss-20b", form) for form in ("bf16", "fp8", "mxfp4", "Q8_0", "Q4_0", "MXFP4")),
]
CACHED_ROUNDS, DISK_ROUNDS = 5, 3
PIECE = 2 << 20
SHORT, LONG = 2048, 20480


def read(path: Path) -> mmap.mmap:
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
    return memory


def seconds(action: Callable[[], object], path: Path, cached: bool) -> float:
    """The time to release the action's result is left out, as the time to unload is."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        if not cached:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    start = time.perf_counter()
    _result = action()
    return time.perf_counter() - start


def user_seconds(process: Path) -> float:
    return int((process / "stat").read_text().rpartition(")")[2].split()[11]) / os.sysconf("SC_CLK_TCK")


def compare(model: Path, path: Path, cached: bool) -> str:
    """Returns the columns for the speed of loading the model, and for its ratio to the speed of reading its file."""
    pairs = []
    for _ in range(CACHED_ROUNDS if cached else DISK_ROUNDS):
        actions = partial(read, path), partial(moectl, "load", f"m={model}")
        pairs.append([seconds(action, path, cached) for action in actions])
        moectl("unload", "m")
    rate = path.stat().st_size / statistics.median(load for _, load in pairs) / 1e9
    return f"{rate:7.2f} GB/s{statistics.median(plain / load for plain, load in pairs):12.2f}"


def loading(folder: Path, options: argparse.Namespace) -> None:
    heads = f"{'load':>12}{'of reading':>12}"
    print(f"{'':26}{'from the page cache':>36}" + f"{'from the disk':>24}" * options.disk)
    print(f"{'':26}{heads}{'user time':>12}" + heads * options.disk)
    with serving("--config", "/dev/null", "--log-level", "error", "--activations", options.activations) as daemon:
        for shape, form in CHECKPOINTS:
            if shape not in options.shapes or form not in options.formats:
                continue
            model = folder / "m" / "m.gguf" if form.isupper() else folder / "m"
            path = model if form.isupper() else model / "model.safetensors"
            moectl("synth", "--shape", shape, "--layers", 1, "--format", form, model)

            before = user_seconds(daemon)
            line = f"{shape + ' ' + form:26}" + compare(model, path, cached=True)
            line += f"{(user_seconds(daemon) - before) / CACHED_ROUNDS / path.stat().st_size * 1e9:7.2f} s/GB"
            print(line + (compare(model, path, cached=False) if options.disk else ""), flush=True)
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


def parse_options() -> argparse.Namespace:
    shapes, formats = (list(dict.fromkeys(names)) for names in zip(*CHECKPOINTS, strict=True))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=["loading", "long_batches"], help="by default, both")
    parser.add_argument("--shapes", nargs="+", choices=shapes, default=shapes)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats, help="those in capitals are GGUF's")
    parser.add_argument("--activations", choices=["auto", "exact", "quantized"], default="auto", help="for loading")
    parser.add_argument("--no-disk", dest="disk", action="store_false", help="load only from the page cache")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    parts: dict[str, Callable[[Path], None]] = {
        "loading": partial(loading, options=options),
        "long_batches": long_batches,
    }
    for name in [options.part] if options.part else parts:
        with tempfile.TemporaryDirectory(prefix="moed-") as scratch:
            os.environ["MOED_SOCKET"] = f"{scratch}/sock"
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
