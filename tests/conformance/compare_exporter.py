#!/usr/bin/env python3
"""Quantizes a tiny model with a real exporter, and compares moed's logits on its files with the exporter's own.

It needs a Python with torch, transformers and moed. exporters.py says what each exporter's recipes are."""

from __future__ import annotations

import argparse
import importlib
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import exporters
from exporters import torch

LIMIT = 2e-2  # Exporters keep their own copy of the weights in 16 bits. A misread format is off by 0.1 or more.


def served_logits(folder: Path, socket: Path) -> Any:
    served, path_of = importlib.import_module("moed.transformers"), importlib.import_module("moed._native").path_of
    subprocess.run([path_of("moectl"), "inspect", folder], check=True)
    with subprocess.Popen([path_of("moed"), "--socket", socket, "--device", "cpu", "--model", folder]) as daemon:
        try:
            subprocess.run([path_of("moectl"), "--socket", socket, "wait"], check=True)
            return exporters.logits(served.from_pretrained(folder, socket=socket, dtype=torch.float32))
        finally:
            daemon.terminate()


def compare(python: str, exporter: str, recipe: str, scratch: Path) -> float:
    """Returns the median over tokens of the relative error, since rounding may change the experts of a few."""
    subprocess.run([python, exporters.__file__, exporter, recipe, scratch], cwd=scratch, check=True)
    want = torch.load(scratch / exporters.LOGITS)
    got = served_logits(next((scratch / "quantized").rglob("config.json")).parent, scratch / "socket")
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default=sys.executable, help="the absolute path of one that has the exporter")
    parser.add_argument("exporter", choices=exporters.EXPORTERS)
    parser.add_argument("recipes", nargs="+", metavar="recipe")
    options = parser.parse_args()

    errors = []
    for recipe in options.recipes:
        with tempfile.TemporaryDirectory() as scratch:
            errors.append(compare(options.python, options.exporter, recipe, Path(scratch)))
        print(f"{options.exporter} {recipe}: relative error {errors[-1]:.1e}", flush=True)
    return 0 if all(error < LIMIT for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
