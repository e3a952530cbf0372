"""Two ranks of one thread each against one such rank, what they cost when idle, and how even a placement comes out."""

import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from daemons import MOED, activity, moectl, resident_mb

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
JOBS = [(1, 1, "expert"), (2, 1, "expert"), (2, 1, "tensor"), (1, 2, "expert")]  # ranks, threads and mode
ROUNDS = {1: 9, 64: 21, 2048: 5}  # by tokens
IDLE_SECONDS = 5


@contextlib.contextmanager
def job(model: Path, ranks: int, threads: int, mode: str) -> Iterator[tuple[Path, list[Path]]]:
    """Yields its socket, and its ranks' folders in /proc."""
    socket = model.with_name(f"{ranks}-{threads}-{mode}")
    flags = ["--model", model, "--socket", socket, "--device", "cpu", "--log-level", "error"]
    flags += ["--threads", threads, "--parallel", mode]
    with subprocess.Popen(list(map(str, [*MPIRUN, "-n", ranks, MOED, *flags])), stdin=subprocess.DEVNULL) as process:
        try:
            moectl("--socket", socket, "wait")
            children = " ".join(path.read_text() for path in Path(f"/proc/{process.pid}").glob("task/*/children"))
            yield socket, [Path("/proc", pid) for pid in children.split()]
        finally:
            process.terminate()


def latency_ms(socket: Path, tokens: int) -> float:
    result = moectl("--socket", socket, "bench", "--clients", 1, "--tokens", tokens, "--seconds", 0.7, "--json")
    return float(json.loads(result)["latency_us"]["p50"]) / 1e3


def speed(folder: Path) -> None:
    moectl("synth", "--shape", "qwen3-30b", "--layers", 1, folder / "m")
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(job(folder / "m", *kind)) for kind in JOBS]
        for tokens, n_rounds in ROUNDS.items():
            rounds = [[latency_ms(socket, tokens) for socket, _ in jobs] for _ in range(n_rounds)]
            memory = [max(map(resident_mb, ranks)) for _, ranks in jobs]
            for i, (ranks, threads, mode) in enumerate(JOBS):
                gains = [times[0] / times[i] for times in rounds]
                print(
                    f"{tokens:4} tokens, {ranks} x {threads} {mode}: "
                    f"{statistics.median(times[i] for times in rounds):7.1f} ms, "
                    f"{statistics.median(gains):.2f} times one rank ({min(gains):.2f} to {max(gains):.2f}); "
                    f"the larger holds {memory[i]:.0f} MB, {memory[i] / memory[0]:.0%}",
                    flush=True,
                )
        time.sleep(1)
        processes = jobs[1][1]
        before = [activity(process)[0] for process in processes]
        time.sleep(IDLE_SECONDS)
        print(
            "idle, of a core:",
            *(f"{(activity(p)[0] - ns) / IDLE_SECONDS / 1e9:.2%}" for p, ns in zip(processes, before, strict=True)),
        )


def placement(folder: Path) -> None:
    """Tokens choose 8 distinct experts by Zipf's law. The placement is made on one sample and tried on another."""
    random = np.random.default_rng(0)
    for experts, groups in ((128, 2), (128, 8), (256, 8), (256, 16), (256, 64)):
        bias = -np.log(1 + random.permutation(experts))
        chosen = np.argsort(-(random.gumbel(size=(2, 20000, experts)) + bias))[..., :8]
        recorded, later = (np.bincount(sample.ravel(), minlength=experts) for sample in chosen)
        layer = {"layer": 0, "tokens": 20000, "expert_counts": recorded.tolist()}
        (folder / "stats").write_text(json.dumps({"models": [{"name": "m", "layers": [layer]}]}))
        placed = json.loads(moectl("placement", "--stats", folder / "stats", "--groups", groups))["layers"][0]
        before, after = (
            np.bincount(owners, later).max()
            for owners in (np.arange(experts) * groups // experts, placed["expert_groups"])
        )
        mean = later.sum() / groups
        print(
            f"{experts} experts on {groups} ranks, over the mean: "
            f"in order {before / mean:.2f}, placed {after / mean:.2f}, "
            f"the busiest expert alone {later.max() / mean:.2f}"
        )


if __name__ == "__main__":
    for part in (placement, speed):
        with tempfile.TemporaryDirectory(prefix="moed-") as scratch:
            part(Path(scratch))
