"""Loads a LoRA adapter in two parts: one for the modules of this process, and one for the daemon's experts."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import safetensors.torch

from .. import _adapter_files
from .._adapter_files import CONFIG_FILE, WEIGHTS_FILE, AdapterFiles
from .._errors import invalid, wrong_weights
from .._model import Adapter, Model, UploadedAdapter
from .._values import Feature
from . import _checkpoint, _lora, _lora_read
from ._lora_names import is_for_daemon


@dataclasses.dataclass(frozen=True)
class LoadedAdapter:
    local: dict[str, _lora.Update]
    remote: Adapter | None


NO_ADAPTER = LoadedAdapter({}, None)


def from_folder(model: Any, folder: Path, name: str | None) -> LoadedAdapter:
    """Shares the operator's copy of the experts' part if there is one, and uploads that part otherwise."""
    description = _checkpoint.inspect(model._folder, "--adapter", folder)
    tensors = safetensors.torch.load_file(folder / WEIGHTS_FILE)
    remote = None
    if any(map(is_for_daemon, tensors)) and not (remote := _open_same(model.moed, name, description)):
        if Feature.UPLOADS not in model.moed.client.daemon().features:
            raise wrong_weights(
                f"the daemon does not hold the adapter {folder}, and takes none from clients; start it with "
                f"--adapter {name or 'NAME'}={folder}"
            )
        return from_files(model, _adapter_files.read(folder, None), name or "default")
    config = json.loads((folder / CONFIG_FILE).read_bytes())
    return LoadedAdapter(_lora_read.read(str(folder / WEIGHTS_FILE), config, tensors, model), remote)


def from_files(model: Any, files: AdapterFiles, name: str, old: LoadedAdapter = NO_ADAPTER) -> LoadedAdapter:
    """Even an adapter that changes no expert is uploaded, since the daemon checks its config.

    If the old adapter was uploaded, its weights are replaced, and that is the last step that can fail.
    """
    try:
        config, tensors = json.loads(files.config), safetensors.torch.load(files.weights)
    except (ValueError, safetensors.SafetensorError) as failure:
        raise invalid(f"the files of the adapter {name} are damaged: {failure}") from None
    local = _lora_read.read(f"the adapter {name}", config, tensors, model)
    if any(map(_lora_read.is_copy, tensors)):  # A copy of the head alone can take most of a client's quota.
        factors = {key: tensor for key, tensor in tensors.items() if not _lora_read.is_copy(key)}
        files = AdapterFiles(files.config, safetensors.torch.save(factors))
    if isinstance(old.remote, UploadedAdapter):
        old.remote._replace(files)
        return LoadedAdapter(local, old.remote)
    remote = model.moed.upload_adapter(files.weights, files.config, name=name)
    return LoadedAdapter(local, remote if any(map(is_for_daemon, tensors)) else None)


def _open_same(model: Model, name: str | None, description: _checkpoint.Json) -> Adapter | None:
    ours = description["adapter"]
    fingerprint, identity = ours["fingerprint"], ours["identity"]
    held = next(entry for entry in model.client.models()["models"] if entry["name"] == model.name)["adapters"]
    matches = [
        entry["name"]
        for entry in held
        if (entry["fingerprint"], entry.get("identity", identity)) == (fingerprint, identity)
    ]
    if matches:
        adapter = model.adapter(name if name and name in matches else matches[0])
        if adapter.fingerprint == int(fingerprint, 16) and adapter.identity in (None, int(identity, 16)):
            adapter.identity = int(identity, 16)  # for a later daemon, if this one gives none
            return adapter
    return None
