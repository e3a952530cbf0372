"""Times llama-bench with and without moed, in alternating rounds, and prints the median tokens per second.

Processes that run at once get an equal share of the cores, and only the time in which all of them run is counted."""

import argparse
import itertools
import json
import os
import re
import signal
import statistics
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from threading import Barrier, BrokenBarrierError
from typing import NamedTuple

from hosting import LLAMA_BIN
from programs import MOECTL, serving
from pss import pss_megabytes

REPETITIONS = 3
RUN_STARTS = re.compile(r": (prompt|generation) run \d+/\d+$")


class Run(NamedTuple):
    start: float
    end: float


def hold(process: subprocess.Popen[str], barrier: Barrier) -> None:
    process.send_signal(signal.SIGSTOP)
    with suppress(BrokenBarrierError):  # Another process has failed, and reports it.
        barrier.wait()
    process.send_signal(signal.SIGCONT)


def timed_runs(command: list[object], loaded: Barrier) -> list[Run]:
    """llama-bench says when each run starts, and at the end how long each took.

    Its first run is not counted. That one waits until every process has loaded the model, and then warms up."""
    words = [*map(str, command), "--no-warmup", "--repetitions", str(1 + REPETITIONS), "--progress", "--output", "json"]
    log, starts = "", []
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        assert process.stdout and process.stderr
        for line in process.stderr:
            log += line
            if RUN_STARTS.search(line):
                starts.append(time.monotonic())
                if len(starts) == 1:
                    hold(process, loaded)
        output = process.stdout.read()
    loaded.abort()
    assert process.returncode == 0, log

    (result,) = json.loads(output)
    return [Run(start, start + ns / 1e9) for start, ns in zip(starts, result["samples_ns"], strict=True)][1:]


def runs_per_second(processes: list[list[Run]]) -> float:
    start, end = max(runs[0].start for runs in processes), min(runs[-1].end for runs in processes)
    assert start < end, "the processes never ran all at once; ask for more tokens"

    def share_counted(run: Run) -> float:
        return max(min(run.end, end) - max(run.start, start), 0) / (run.end - run.start)

    return sum(share_counted(run) for runs in processes for run in runs) / (end - start)


def bench_command(prefix: list[str], model: Path, processes: int, prompt: int, generated: int) -> list[object]:
    threads = max(len(os.sched_getaffinity(0)) // processes, 1)
    return [*prefix, LLAMA_BIN / "llama-bench", "-m", model, "-t", threads, "-p", prompt, "-n", generated]


def tokens_per_second(prefix: list[str], model: Path, processes: int, prompt: int, generated: int) -> float:
    command = bench_command(prefix, model, processes, prompt, generated)
    with ThreadPoolExecutor(processes) as pool:
        runs = list(pool.map(timed_runs, [command] * processes, [Barrier(processes)] * processes))
    return (prompt + generated) * runs_per_second(runs)


def exec_prefix(socket: Path) -> list[str]:
    return [MOECTL, "--socket", str(socket), "exec", "--"]


def compare(rounds: int, sockets: list[Path], model: Path, processes: int, prompt: int, generated: int) -> str:
    prefixes = [[], *map(exec_prefix, sockets)]
    plain, *served = zip(
        *(
            [tokens_per_second(prefix, model, processes, prompt, generated) for prefix in prefixes]
            for _ in range(rounds)
        ),
        strict=True,
    )
    cells = [model.stem, f"A prompt of {prompt}" if prompt else f"Generating {generated}", str(processes)]
    cells.append(f"{statistics.median(plain):.1f}")
    for rates in served:
        ratios = [with_moed / without for with_moed, without in zip(rates, plain, strict=True)]
        cells.append(f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")
    return "| " + " | ".join(cells) + " |"


def memory_mb(prefix: list[str], model: Path, processes: int, daemons: list[int]) -> float:
    """Returns the sum of the PSS of the daemons and of the processes, once each of those has generated some tokens."""
    words = [*map(str, bench_command(prefix, model, processes, 0, 32)), "--repetitions", "1000", "--progress"]
    with ExitStack() as stack:
        running = []
        for _ in range(processes):
            running.append(
                stack.enter_context(
                    subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
                )
            )
            stack.callback(running[-1].terminate)
        for process in running:
            assert process.stderr and any("generation run 2/" in line for line in process.stderr)
        return pss_megabytes([*daemons, *(process.pid for process in running)])


def print_memory(options: argparse.Namespace) -> None:
    """Only one daemon runs at a time, since processes share the pages of libraries."""
    print("| Model | Processes | MB alone |", *(f"With `--direct {mode}` |" for mode in options.direct))
    print("|---" * (3 + len(options.direct)) + "|")
    for model, processes in itertools.product(options.models, options.processes):
        sizes = [memory_mb([], model, processes, [])]
        for mode in options.direct:
            with tempfile.TemporaryDirectory() as folder:
                socket = Path(folder, mode)
                with serving(socket, "--model", model, "--direct", mode, "--log-level", "warning") as daemon:
                    sizes.append(memory_mb(exec_prefix(socket), model, processes, [daemon.pid]))
        print(f"| {model.stem} | {processes} |", *(f"{size:.0f} |" for size in sizes), flush=True)


def print_speeds(options: argparse.Namespace) -> None:
    print("| Model | Work | Processes | Tokens/s alone |", *(f"With `--direct {mode}` |" for mode in options.direct))
    print("|---" * (4 + len(options.direct)) + "|")
    for model in options.models:
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            sockets = [Path(folder, mode) for mode in options.direct]
            for socket in sockets:
                flags = "--model", model, "--direct", socket.name, "--activations", options.activations
                stack.enter_context(serving(socket, *flags, "--log-level", "warning"))
            for work in filter(any, [(options.prompt, 0), (0, options.generate)]):
                for processes in options.processes:
                    print(compare(options.rounds, sockets, model, processes, *work), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", metavar="FILE.gguf")
    parser.add_argument("--processes", type=int, nargs="+", default=[1, 4])
    parser.add_argument("--prompt", type=int, default=256, help="tokens; 0 leaves this test out")
    parser.add_argument("--generate", type=int, default=32, help="tokens; 0 leaves this test out")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--direct", nargs="+", default=["none", "cpu"], help="a daemon runs with each")
    parser.add_argument("--activations", default="auto", help="of the daemons")
    parser.add_argument("--memory", action="store_true", help="measure memory instead of speed")
    options = parser.parse_args()

    (print_memory if options.memory else print_speeds)(options)


if __name__ == "__main__":
    main()
