"""Compiles each of the product's headers by itself, and all of them together in two orders.

Usage: check_headers.py SOURCE_DIR COMPILER [FLAG...]
"""

import subprocess
import sys
from pathlib import Path

FOLDERS = ("checkpoint", "client", "common", "daemon", "kernels", "proto")
# Each family of kernels includes these as text, after its own definitions.
TEMPLATES = ("kernels/cpu/isa/", "kernels/cpu/simd/")
NEED_CUDA = ("kernels/cuda/", "common/cuda_driver.h")
NEED_GGML = ("client/ggml/",)


def compiles(compiler: list[str], headers: list[str]) -> bool:
    source = "".join(f'#include "{header}"\n' for header in headers)
    return subprocess.run([*compiler, "-fsyntax-only", "-xc", "-"], input=source, text=True).returncode == 0


def main(root: Path, compiler: list[str]) -> int:
    left_out = TEMPLATES + NEED_GGML + (() if "-DHAVE_CUDA=1" in compiler else NEED_CUDA)
    found = sorted(str(path.relative_to(root)) for folder in FOLDERS for path in (root / folder).rglob("*.h"))
    headers = [header for header in found if not header.startswith(left_out)]
    assert "client/include/moe.h" in headers, f"{root} is not the source folder"

    cases = {header: [header] for header in headers} | {"all in order": headers, "all in reverse": headers[::-1]}
    failed = [name for name, included in cases.items() if not compiles(compiler, included)]
    print(f"{len(headers)} headers; failed: {', '.join(failed) or 'none'}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
