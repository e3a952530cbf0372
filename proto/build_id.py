"""Writes a header with a hash of the sources that a daemon and a client must share for the client to run its layers.

Usage: build_id.py SOURCE_DIR ARCHITECTURE OUTPUT DEPFILE
"""

import hashlib
import sys
from pathlib import Path

PATTERNS = ("client/direct/*", "common/*", "kernels/*", "kernels/cpu/**/*", "kernels/cuda/*", "proto/call_log.*")
SUFFIXES = (".c", ".h", ".cu", ".cuh")


def main(root: Path, architecture: str, output: Path, depfile: Path) -> None:
    sources = sorted(path for pattern in PATTERNS for path in root.glob(pattern) if path.suffix in SUFFIXES)
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    output.write_text(f'#pragma once\n#define MOED_BUILD_ID "{architecture}-{digest[:16]}"\n')
    depfile.write_text(f"{output}: " + " ".join(str(path).replace(" ", "\\ ") for path in sources) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]), Path(sys.argv[4]))
