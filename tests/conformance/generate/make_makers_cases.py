#!/usr/bin/env python3
"""Generate the cases of the families that transformers lacks, with their makers' modelling code.

Run with transformers 4.57 and einops. README.md says what the folder given as --reference must hold.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import re
import shutil
import sys
import zlib
from pathlib import Path

import torch
from torch import Tensor, nn

import tokens
from case_files import read_tensors, write_case, write_json, write_tensors
from cases import MAKERS_CASES, Case
from families import Dims, Json, Tensors
from makers import MAKERS, Blocks, Maker


def draw(name: str, shape: torch.Size) -> Tensor:
    """Values large enough to matter. Selection biases are F32, and all else is BF16."""
    noise = torch.randn(shape)
    if "bias" in name:
        return 0.15 * noise
    return ((0.3 * noise).exp() if len(shape) == 1 else 1.5 * noise / shape[1] ** 0.5).bfloat16()


def save_model(maker: Maker, config: Json, directory: Path) -> None:
    """The checkpoint holds only the MoE blocks, with the tensors that the makers' code gives them."""
    directory.mkdir(parents=True)
    write_json(directory / "config.json", config)
    tensors = {
        f"{maker.prefix.format(layer)}.{name}": draw(name, t.shape)
        for layer, block in maker.blocks(config).items()
        for name, t in block.state_dict().items()
    }
    write_tensors(directory, tensors)


def load_blocks(maker: Maker, directory: Path) -> Blocks:
    """Load from disk, so that the expected values depend on nothing but the stored bytes."""
    blocks, tensors = maker.blocks(json.loads((directory / "config.json").read_text())), read_tensors(directory)
    for layer, block in blocks.items():
        prefix = maker.prefix.format(layer) + "."
        block.eval().load_state_dict({k.removeprefix(prefix): t for k, t in tensors.items() if k.startswith(prefix)})
    return blocks


def run_block(block: nn.Module, x: Tensor) -> Tensors:
    """Run the block on x [T, H], and record what its router decided."""
    seen: list[Tensor] = []
    with block.gate.register_forward_hook(lambda _m, _in, out: seen.extend(out[:2])):
        output = block(x[None].clone())
    ids, weights = sorted(seen, key=torch.is_floating_point)  # the makers return them in either order
    ids, order = ids.sort(-1)
    return {
        "input": x,
        "output": (output[0] if isinstance(output, tuple) else output).reshape(x.shape),
        "router_logits": x @ block.gate.weight.T,  # only one of these routers returns them
        "expert_ids": ids.int(),
        "expert_weights": weights.gather(-1, order),
    }


def golden_layer(maker: Maker, d: Dims, block: nn.Module) -> Tensors:
    """Draw many tokens, keep a few with wide routing margins, and run the block on those."""
    x = torch.randn(tokens.POOL, d.hidden).bfloat16().float()
    trial = run_block(block, x)
    usable = tokens.stable(maker.score, trial["router_logits"], block.state_dict()[maker.select_bias], d, 0.0)
    return run_block(block, x[tokens.pick(usable, trial["expert_ids"], tokens.TOKENS)])


def describe(code: Path) -> Json:
    return {
        "code": (code / "ORIGIN").read_text().strip(),
        "sha256": {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in code.glob("*.py")},
        "torch": torch.__version__,
        "dtype": "float32",
        "independence": "The generator loaded these tensors into that code's own MoE block, and ran it.",
    }


def make_case(case: Case, size: str, seed: int, root: Path, reference: Path) -> None:
    torch.manual_seed(zlib.crc32(f"{seed}/{size}/{case.name}".encode()))
    maker, d = MAKERS[case.family], getattr(case, size)
    description = describe(reference / case.family)
    shutil.rmtree(root, ignore_errors=True)
    save_model(maker, maker.config(d, case.config), root / "model")
    golden = {layer: golden_layer(maker, d, block) for layer, block in load_blocks(maker, root / "model").items()}
    write_case(root, case, size, seed, {layer: maker.prefix.format(layer) for layer in golden}, golden, description)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference", type=Path, required=True, help="holds a folder of code for each family")
    parser.add_argument("--out", type=Path, required=True, help="a case's directory under it is replaced")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--size", choices=("small", "odd"), required=True)
    parser.add_argument("--only", default="", metavar="REGEX", help="make only the cases whose names match")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    sys.path.append(str(args.reference))
    for case in MAKERS_CASES:
        if re.search(args.only, case.name):
            print(case.name, flush=True)
            make_case(case, args.size, args.seed, args.out / case.name, args.reference)


if __name__ == "__main__":
    main()
