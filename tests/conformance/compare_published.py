#!/usr/bin/env python3
# mypy: disable-error-code="import-not-found"
"""Compare moed with transformers on a published checkpoint. Needs torch and transformers; not run by CI.

    compare_published.py [--bin PREFIX/bin] [--layers 0,11,23] [--device cuda --buffers cuda-ipc] MODEL_DIR

Runs text through the whole model in F32, keeps what goes into and comes out of some MoE blocks, and gives the same
inputs to `moectl run`. The model must fit in memory in F32.
"""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, logging

from check import Tensors, serve
from verify import relative

TEXT = (
    "The lighthouse keeper climbed the hundred and twelve steps each evening, trimmed the wick, and wrote down the "
    "wind, the tide and every ship that passed. Der Winter kam in diesem Jahr früher als sonst. "
    "Le train pour Lyon partira à huit heures. 山の上には小さな村があります。\n\n"
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    return ordered[middle] if len(ordered) % 2 else (ordered[middle - 1] + ordered[middle]) / 2\n\n"
    "If 3x + 7 = 22, then x = 5, and the area of a circle of that radius is about 78.54. "
    "Water expands when it freezes, which is why ice floats and why pipes burst in a hard frost."
)


def moe_blocks(model: torch.nn.Module) -> dict[int, torch.nn.Module]:
    """Layer number -> the module that holds its router and experts."""
    return {
        int(name.split(".")[-2]): module
        for name, module in model.named_modules()
        if isinstance(getattr(module, "experts", None), torch.nn.Module)
    }


def as_rows(tensor: torch.Tensor) -> np.ndarray:
    return tensor.reshape(-1, tensor.shape[-1]).numpy().copy()


def record(block: torch.nn.Module) -> Tensors:
    """The result is filled in when the block runs."""
    seen: Tensors = {}

    def on_block(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: Any) -> None:
        seen["input"] = as_rows(inputs[0])
        seen["output"] = as_rows(output[0] if isinstance(output, tuple) else output)

    def on_experts(_: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        seen["expert_ids"] = as_rows(inputs[1])

    block.register_forward_hook(on_block)
    block.get_submodule("experts").register_forward_pre_hook(on_experts)
    return seen


def capture(folder: Path, text: str, layers: list[int]) -> dict[int, Tensors]:
    """With no layers given, takes the first, middle and last."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    blocks = moe_blocks(model)
    numbers = sorted(blocks)
    if unknown := set(layers) - set(numbers):
        sys.exit(f"no experts in layers {sorted(unknown)}; choose from {numbers}")
    chosen = set(layers or (numbers[0], numbers[len(numbers) // 2], numbers[-1]))
    seen = {number: record(blocks[number]) for number in sorted(chosen)}
    with torch.inference_mode():
        model(AutoTokenizer.from_pretrained(folder)(text, return_tensors="pt").input_ids)
    return seen


def report(layer: int, got: Tensors, want: Tensors, limit: float) -> bool:
    """The error is over every row, so a row that a near tie sends elsewhere counts too."""
    same = (np.sort(got["expert_ids"]) == np.sort(want["expert_ids"])).all(axis=1)
    error, worst = relative(got["output"], want["output"]), relative(got["output"], want["output"], axis=1)
    print(f"{layer:5} {same.sum():5} of {len(same):3} {error:9.1e} {worst:11.1e}")
    return error < limit


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--bin", type=Path, help="the folder that holds moed and moectl; or set $MOED and $MOECTL")
    parser.add_argument("--layers", type=lambda text: [int(n) for n in text.split(",")], default=[])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--buffers", default="host")
    parser.add_argument("--text", default=TEXT)
    args = parser.parse_args()

    logging.disable_progress_bar()
    seen = capture(args.model, args.text, args.layers)
    limit = 1e-4 if args.device == "cpu" else 1.5e-2
    print("layer same experts     error worst token")
    with serve(args.bin, args.model, "--device", args.device, "--layers", ",".join(map(str, seen))) as daemon:
        passed = [
            report(n, daemon.run(n, {"input": want["input"]}, "--buffers", args.buffers), want, limit)
            for n, want in seen.items()
        ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
