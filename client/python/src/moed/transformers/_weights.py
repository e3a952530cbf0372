"""Reads the tensors that the client keeps: all but the routed experts'."""

from __future__ import annotations

import collections
import dataclasses
import io
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

import safetensors
import torch

from .. import _native
from .._errors import unsupported
from ._checkpoint import message_of

_DTYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}

_EXPERT = re.compile(r"(^|\.)experts\.|\.block_sparse_moe\.(input|output)_linear\.")

# The client quantizes neither activations nor the KV cache.
_UNUSED = re.compile(
    r"\.((input|input_global|activation|output|prob_output|k|v|kv|q|prob)_(scale|zero_point)|[kv]_proj\.[kv]_bias)$"
)

# What a module may have beside its weight. Anything else could be a part of the quantization.
_PARAMETERS = re.compile(r"bias|tid2eid")


def is_expert(name: str) -> bool:
    """Whether a name in an adapter or a state dict is that of a routed expert's tensor."""
    return bool(_EXPERT.search(name))


@dataclasses.dataclass
class Local:
    tensors: dict[str, torch.Tensor]
    needless: set[str]  # the names of those that the model may well have no use for


def take_quantization(config: Any) -> dict[str, Any]:
    """Removes it from the config. transformers' quantizers would rebuild the experts, or replace the whole block."""
    found: dict[str, Any] = {}
    for part in (config.get_text_config(), config):
        found = vars(part).pop("quantization_config", None) or found
    return found


def read_local(folder: Path, dtype: torch.dtype) -> Local:
    """Tensors stay mapped from their files, but for quantized matrices, which moectl decodes to `dtype`.

    Those are a small part of a model. Holding them decoded needs no GPU and no quantization library, where
    transformers' own quantizers need one or both.
    """
    decoded, stored = _run_decoder(folder, dtype)
    local = Local(dict(decoded), set())
    for file, names in stored.items():
        with safetensors.safe_open(file, "pt") as shard:
            for name in names:
                local.tensors[name] = tensor = shard.get_tensor(name)
                module, _, part = name.rpartition(".")
                if _UNUSED.search(name):
                    local.needless.add(name)
                elif f"{module}.weight" in decoded and not _PARAMETERS.search(part):
                    raise unsupported(f"cannot decode {module}.weight: its {part} is not understood")
                elif f"{module}.weight" in decoded and part == "bias" and not tensor.any():
                    local.needless.add(name)  # some exporters give every matrix a bias
    return local


def _run_decoder(folder: Path, dtype: torch.dtype) -> tuple[dict[str, torch.Tensor], dict[str, list[str]]]:
    """Returns the decoded matrices, and for each file the names of the tensors to take from it as they are."""
    decoded, stored = {}, collections.defaultdict(list)
    command: list[str | Path] = [_native.path_of("moectl"), "decode", "--dtype", _DTYPE_NAMES[dtype], folder]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe) as decoder:
        assert isinstance(decoder.stdout, io.BufferedReader) and decoder.stderr
        while (line := decoder.stdout.readline()).endswith(b"\n"):
            entry = json.loads(os.fsdecode(line))
            if "file" in entry:
                stored[entry["file"]].append(entry["name"])
            else:
                decoded[entry["name"]] = matrix = torch.empty(entry["shape"], dtype=dtype, device="cpu")
                decoder.stdout.readinto(matrix.view(torch.uint8).numpy().data)
        message = message_of(decoder.stderr.read())
    if decoder.returncode != 0:
        raise unsupported(message or f"moectl could not decode {folder}")
    return decoded, stored
