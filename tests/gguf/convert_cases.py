"""Converts to GGUF all that test_architectures.py needs: convert_cases.py FOLDER. It needs a Python with torch."""

import logging
import sys
from pathlib import Path

from cases import CASES
from convert import CASES_FOLDER, convert


def main(folder: Path) -> None:
    logging.basicConfig(level=logging.ERROR)
    for case in [*CASES, *(adapter.parent.name for adapter in CASES_FOLDER.glob("*/adapter"))]:
        convert(case, folder / f"{case}.gguf")
    convert("qwen3_next", folder / "fused.gguf", fuse_gate_up_exps=True)
    convert("gemma4", folder / "split.gguf", split_max_tensors=20)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
