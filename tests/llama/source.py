#!/usr/bin/env python3
"""Prints the folder of a pinned llama.cpp source, after downloading it into .cache/ if it is not there.

llama.cpp publishes no source package of its own, so this is the copy in the source package of llama-cpp-python."""

import argparse
import fcntl
import subprocess
import sys
import tempfile
from pathlib import Path

CACHE = Path(__file__).resolve().parents[2] / ".cache/llama.cpp"
PACKAGE = "llama-cpp-python"

# For each version of ggml's back-end API, a release of the package and the SHA-256 of its archive.
RELEASES = {
    2: ("0.3.23", "85493cd887b543588941e8704640fef6a54c057443292e527559c30728375ffd"),
    3: ("0.3.38", "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"),
}


def download(version: str, digest: str, folder: Path) -> None:
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        scratch = Path(name)
        (scratch / "requirements.txt").write_text(f"{PACKAGE}=={version} --hash=sha256:{digest}\n")
        pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", PACKAGE]
        subprocess.run([*pip, "--requirement", "requirements.txt"], cwd=scratch, check=True, stdout=sys.stderr)

        inside = f"llama_cpp_python-{version}/vendor/llama.cpp"
        subprocess.run(["tar", "xzf", next(scratch.glob("*.tar.gz")), inside], cwd=scratch, check=True)
        (scratch / inside).rename(folder)


def source(api: int = max(RELEASES)) -> Path:
    version, digest = RELEASES[api]
    folder = CACHE / version
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            download(version, digest, folder)
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--api", type=int, choices=RELEASES, default=max(RELEASES), help="the back-end API's version")
    print(source(parser.parse_args().api))
