"""Runs the programs that Meson names in the environment, on the socket at $MOED_SOCKET."""

import contextlib
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

MOED, MOECTL = os.environ["MOED"], os.environ["MOECTL"]


def moectl(*words: object) -> str:
    return subprocess.run([MOECTL, *map(str, words)], check=True, stdout=subprocess.PIPE, text=True).stdout


@contextlib.contextmanager
def serving(*flags: object) -> Iterator[Path]:
    """Yields the daemon's folder in /proc."""
    with subprocess.Popen([MOED, "--device", "cpu", "--log-level", "warning", *map(str, flags)]) as daemon:
        try:
            moectl("wait")
            yield Path("/proc", str(daemon.pid))
        finally:
            daemon.terminate()


def resident_mb(process: Path) -> float:
    return int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6


def activity(process: Path) -> tuple[int, int]:
    """Nanoseconds on a CPU, and times scheduled."""
    threads = [path.read_text().split() for path in process.glob("task/*/schedstat")]
    return sum(int(thread[0]) for thread in threads), sum(int(thread[2]) for thread in threads)
