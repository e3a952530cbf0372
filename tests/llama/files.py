"""Makes altered copies of GGUF files, with the `gguf` package of the pinned llama.cpp."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from convert import import_converter

PER_LAYER = ".recurrent_layers"  # the ending of keys that have an entry for each layer


class Contents(NamedTuple):
    keys: dict[str, Any]
    tensors: dict[str, Any]  # arrays of float32, whose axes are in the reverse of GGUF's order


def read(path: Path) -> Contents:
    reader = import_converter("gguf").GGUFReader(path)
    keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    return Contents(keys, {tensor.name: tensor.data.copy() for tensor in reader.tensors})


def write(path: Path, keys: dict[str, Any], tensors: dict[str, Any]) -> Path:
    gguf = import_converter("gguf")
    writer = gguf.GGUFWriter(path, keys["general.architecture"])
    for name, value in keys.items():
        if name != "general.architecture":
            kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(name, value, kind)
    for name, array in tensors.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_architecture(keys: dict[str, Any], new: str) -> dict[str, Any]:
    old = keys["general.architecture"]
    return {name.replace(f"{old}.", f"{new}.", 1): value for name, value in keys.items()} | {
        "general.architecture": new
    }


def as_dense(model: Contents) -> Contents:
    """Each layer's first expert becomes its MLP."""
    keys = {name: value for name, value in model.keys.items() if ".expert_" not in name}
    kept = {name: array for name, array in model.tensors.items() if "ffn_gate_inp" not in name}
    return Contents(keys, {name.replace("_exps", ""): a[0] if "_exps" in name else a for name, a in kept.items()})


def with_only_layers(model: Contents, numbers: list[int]) -> Contents:
    """The layers that are kept are numbered anew, from 0."""
    tensors = {name: array for name, array in model.tensors.items() if not name.startswith("blk.")}
    for new, old in enumerate(f"blk.{number}." for number in numbers):
        tensors |= {name.replace(old, f"blk.{new}."): a for name, a in model.tensors.items() if name.startswith(old)}
    return Contents(model.keys | {f"{model.keys['general.architecture']}.block_count": len(numbers)}, tensors)


def with_prediction_layer(model: Contents) -> Contents:
    """Appends a layer for multi-token prediction, whose attention and experts are copies of the last layer's."""
    name = model.keys["general.architecture"]
    count, hidden = model.keys[f"{name}.block_count"], model.keys[f"{name}.embedding_length"]
    last = f"blk.{count - 1}."
    added = {key.removeprefix(last): array for key, array in model.tensors.items() if key.startswith(last)}
    added |= {f"nextn.{norm}.weight": np.ones(hidden, "float32") for norm in ("enorm", "hnorm", "shared_head_norm")}
    added["nextn.eh_proj.weight"] = np.random.default_rng(0).normal(0, 0.1, (hidden, 2 * hidden)).astype("float32")

    keys = {key: each + each[-1:] if key.endswith(PER_LAYER) else each for key, each in model.keys.items()}
    keys |= {f"{name}.block_count": count + 1, f"{name}.nextn_predict_layers": 1}
    return Contents(keys, model.tensors | {f"blk.{count}.{key}": array for key, array in added.items()})
