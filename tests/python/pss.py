"""Measures the memory of processes that share pages."""

import re
from collections.abc import Iterable
from pathlib import Path


def pss_megabytes(pids: Iterable[int]) -> float:
    """Returns the sum of their PSS, in which a page that n processes share counts 1/n for each."""
    texts = (Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in pids)
    return sum(int(re.findall(r"^Pss: +(\d+) kB", text, re.MULTILINE)[0]) for text in texts) * 1024 / 1e6
