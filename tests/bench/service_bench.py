"""What idle clients and an idle daemon cost, and how the time to load grows with the number of tensors."""

import contextlib
import os
import resource
import socket
import statistics
import struct
import tempfile
import time
from pathlib import Path

from daemons import activity, moectl, resident_mb, serving

HELLO = bytes.fromhex("0801 1204 0801 1001")  # id 1, versions 1 to 1
CONNECTIONS = 1000
IDLE_SECONDS = 10
EXPERTS = 256
ROUNDS = 5


def idle(folder: Path) -> None:
    moectl("synth", "--shape", "tiny", folder / "tiny")
    with serving("--model", folder / "tiny", "--metrics", 0) as process, contextlib.ExitStack() as stack:
        moectl("bench", "--clients", 4, "--seconds", 1)
        before = resident_mb(process)
        for _ in range(CONNECTIONS):
            peer = stack.enter_context(socket.socket(socket.AF_UNIX))
            peer.connect(os.environ["MOED_SOCKET"])
            peer.sendall(struct.pack("<II", len(HELLO), 0) + HELLO)
            assert peer.recv(4096)
        print(f"{CONNECTIONS} idle connections: {resident_mb(process) - before:.1f} MB")

        time.sleep(1)
        start = activity(process)
        time.sleep(IDLE_SECONDS)
        end = activity(process)
        print(f"idle for {IDLE_SECONDS} s: {end[0] - start[0]} ns on a CPU, {end[1] - start[1]} wake-ups")


def loading(folder: Path) -> None:
    """Two series, since the count can grow with the layers or with the experts of one."""
    sizes = [(16, EXPERTS), (32, EXPERTS), (65, EXPERTS), (130, EXPERTS), (8, 2 * EXPERTS), (8, 16 * EXPERTS)]
    times: dict[tuple[int, int], list[float]] = {size: [] for size in sizes}
    for layers, experts in sizes:
        moectl("synth", "--shape", f"qwen3_moe:32,16,{experts},8", "--layers", layers, folder / f"{layers}x{experts}")
    with serving("--config", os.devnull, "--max-batch-tokens", 64):
        for _ in range(ROUNDS):
            for (layers, experts), samples in times.items():
                start = time.perf_counter()
                moectl("load", f"m={folder}/{layers}x{experts}")
                samples.append(time.perf_counter() - start)
                moectl("unload", "m")
    print("layers  experts  tensors  seconds  us a tensor")
    for (layers, experts), samples in times.items():
        tensors, seconds = layers * (3 * experts + 1), statistics.median(samples)
        print(f"{layers:6} {experts:8} {tensors:8} {seconds:8.2f} {seconds / tensors * 1e6:12.1f}")


def main() -> None:
    resource.setrlimit(resource.RLIMIT_NOFILE, (4 * CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MOED_SOCKET"] = f"{scratch}/sock"
        idle(Path(scratch))
        loading(Path(scratch))


if __name__ == "__main__":
    main()
