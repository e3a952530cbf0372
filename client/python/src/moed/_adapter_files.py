"""Turns a PEFT folder, or a state dict with its config, into the bytes that an upload sends."""

from __future__ import annotations

import ctypes
import dataclasses
import errno
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from . import _lib
from ._errors import error, invalid, unsupported

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
_ROOT = "base_model.model."

# A folder, a state dict, or the contents of a safetensors file.
AdapterSource = str | os.PathLike[str] | Mapping[str, Any] | bytes


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class AdapterFiles:
    config: bytes
    weights: bytes

    def struct(self) -> Any:
        size = ctypes.sizeof(_lib.AdapterFiles)
        return ctypes.byref(_lib.AdapterFiles(size, 0, self.config, len(self.config), self.weights, len(self.weights)))


def read(source: AdapterSource, config: Any) -> AdapterFiles:
    if isinstance(source, (str, os.PathLike)):
        if config is not None:
            raise invalid(f"the folder {os.fspath(source)} has a config of its own, so give none")
        return _read_folder(Path(source))
    if config is None:
        raise invalid("an adapter's tensors need its config: a LoraConfig, a dict, or the bytes of " + CONFIG_FILE)
    return AdapterFiles(_encode_config(config), source if isinstance(source, bytes) else _encode_tensors(source))


def _read_folder(folder: Path) -> AdapterFiles:
    if not (folder / WEIGHTS_FILE).exists() and (folder / "adapter_model.bin").exists():
        raise unsupported(f"{folder} has only adapter_model.bin; save it as safetensors")
    try:
        return AdapterFiles((folder / CONFIG_FILE).read_bytes(), (folder / WEIGHTS_FILE).read_bytes())
    except OSError as failure:
        raise error(failure.errno or errno.EIO, f"cannot read {failure.filename}: {failure.strerror}") from None


def _encode_config(config: Any) -> bytes:
    """PEFT's config holds sets."""
    if isinstance(config, bytes):
        return config
    return json.dumps(dict(config) if isinstance(config, Mapping) else config.to_dict(), default=sorted).encode()


def _encode_tensors(tensors: Mapping[str, Any]) -> bytes:
    """transformers' get_adapter_state_dict() leaves out the root that PEFT puts before the names."""
    tensors = {name if name.startswith(_ROOT) else _ROOT + name: tensor for name, tensor in tensors.items()}
    if all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        import safetensors.numpy

        return safetensors.numpy.save({name: np.ascontiguousarray(array) for name, array in tensors.items()})

    import safetensors.torch

    # safetensors refuses tensors that share memory, such as the slices of a trainer's flat buffer.
    return safetensors.torch.save({name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()})
