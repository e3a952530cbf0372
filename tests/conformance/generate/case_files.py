"""Reading and writing the files of a case."""

from __future__ import annotations

import json
from pathlib import Path

from safetensors.torch import load, save_file

from cases import Case
from families import Dims, Json, Tensors
from tokens import TOKENS


def write_json(path: Path, value: Json) -> None:
    path.write_text(json.dumps(value, indent=2, sort_keys=True) + "\n")


def read_tensors(directory: Path) -> Tensors:
    return {k: t for file in sorted(directory.glob("*.safetensors")) for k, t in load(file.read_bytes()).items()}


def write_tensors(directory: Path, tensors: Tensors, shards: int = 1) -> None:
    """Replace the weights. Shards are dealt in turn, which parts each weight from its scale."""
    names, weight_map = sorted(tensors), {}
    for old in directory.glob("model*.safetensors*"):
        old.unlink()
    for i in range(shards):
        file = "model.safetensors" if shards == 1 else f"model-{i + 1:05}-of-{shards:05}.safetensors"
        save_file({k: tensors[k].contiguous() for k in names[i::shards]}, directory / file, {"format": "pt"})
        weight_map |= dict.fromkeys(names[i::shards], file)
    if shards > 1:
        write_json(
            directory / "model.safetensors.index.json",
            {"metadata": {"total_size": sum(t.nbytes for t in tensors.values())}, "weight_map": weight_map},
        )


def write_case(
    root: Path, case: Case, size: str, seed: int, prefixes: dict[int, str], golden: dict[int, Tensors], reference: Json
) -> None:
    """Write the expected values and the description, beside a model that is already there."""
    d: Dims = getattr(case, size)
    save_file(
        {f"layers.{n}.{k}": t.contiguous() for n, g in golden.items() for k, t in g.items()},
        root / "expected.safetensors",
    )
    write_json(
        root / "case.json",
        {
            "name": case.name,
            "family": case.family,
            "format": case.format,
            "exercises": case.exercises,
            "adapter": case.lora,
            "seed": seed,
            "size": size,
            "tokens": TOKENS,
            "hidden": d.hidden,
            "intermediate": d.inter,
            "experts": d.experts,
            "top_k": d.top_k,
            "moe_layers": sorted(golden),
            "tensor_prefixes": {str(n): p for n, p in prefixes.items()},
            "expert_order": "ascending id",
            "reference": reference,
        },
    )
    for file in root.rglob("*.safetensors"):  # the writer leaves them readable by the owner only
        file.chmod(0o644)
