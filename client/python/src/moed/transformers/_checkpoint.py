"""Finds a checkpoint, and makes sure that the daemon holds the same one."""

from __future__ import annotations

import errno
import json
import os
import subprocess
import warnings
from pathlib import Path
from typing import Any

import transformers

from .. import _native
from .._client import Client
from .._errors import WrongWeightsError, error, unsupported, wrong_weights
from .._model import Model
from .._values import LayerInfo

Json = dict[str, Any]
_GGUF_FAMILY = "gguf:"
_SAFETENSORS_ONLY = "moed.transformers needs the daemon and transformers to share a safetensors checkpoint"


def locate(
    path_or_hub_id: str | os.PathLike[str], revision: str | None = None, cache_dir: str | os.PathLike[str] | None = None
) -> Path:
    """Finds a model or an adapter as the daemon does. It downloads nothing, since a newer revision would not match."""
    name = os.fspath(path_or_hub_id)
    if os.path.isdir(name):
        return Path(name).absolute()
    if name.endswith(".gguf"):
        raise unsupported(f"{name} is a GGUF file, but {_SAFETENSORS_ONLY}")

    environment = os.environ | ({"HF_HUB_CACHE": os.fspath(cache_dir)} if cache_dir else {})
    hub_id = f"{name}@{revision}" if revision not in (None, "main") else name
    done = _run("inspect", "--path", "--", hub_id, environment=environment)
    if done.returncode != 0:
        raise error(errno.ENOENT, message_of(done.stderr))
    if done.stderr:
        warnings.warn(message_of(done.stderr), stacklevel=3)
    return Path(os.fsdecode(done.stdout).removesuffix("\n")).absolute()


def inspect(folder: Path, *flags: str | Path) -> Json:
    """The daemon's own loader reads the headers, and the samples for fingerprints and identities."""
    done = _run("inspect", "--json", *flags, folder)
    if done.returncode != 0:
        raise unsupported(message_of(done.stderr) or f"moectl could not inspect {folder}")
    description: Json = json.loads(done.stdout.decode(errors="replace"))
    if description["family"].startswith(_GGUF_FAMILY):
        raise unsupported(f"{folder} holds a GGUF model, but {_SAFETENSORS_ONLY}")
    return description


def _run(*words: str | Path, environment: dict[str, str] | None = None) -> subprocess.CompletedProcess[bytes]:
    command = [_native.path_of("moectl"), *words]
    return subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, env=environment)


def message_of(stderr: bytes) -> str:
    return stderr.decode(errors="replace").strip().removeprefix("moectl: ")


def architecture(folder: Path) -> type[transformers.PreTrainedModel]:
    """The class that the config names. If that was the makers' own, it is the one that an Auto class would choose."""
    config = json.loads((folder / "config.json").read_bytes())
    model_type = config.get("model_type")
    auto = transformers.models.auto.modeling_auto
    mappings = (auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    for name in [*(config.get("architectures") or ()), *(mapping.get(model_type) for mapping in mappings)]:
        if name and hasattr(transformers, name):
            found: type[transformers.PreTrainedModel] = getattr(transformers, name)
            return found
    raise unsupported(f"transformers {transformers.__version__} has no model for the model_type {model_type}")


def config_class(model_class: type[Any], folder: Path) -> Any:
    """Some model types have a config of their own, which renames keys, for the class of another type."""
    model_type = json.loads((folder / "config.json").read_bytes()).get("model_type")
    if model_type in transformers.CONFIG_MAPPING and not transformers.CONFIG_MAPPING[model_type].sub_configs:
        return transformers.CONFIG_MAPPING[model_type]
    return model_class.config_class


def open_same_weights(client: Client, name: str | None, folder: Path, description: Json) -> Model:
    names = [name] if name else [model["name"] for model in client.models()["models"]]
    reasons = []
    for candidate in names:
        try:
            return _check(client.model(candidate), description)
        except WrongWeightsError as mismatch:
            reasons.append(str(mismatch))
    raise wrong_weights(f"the daemon does not hold the experts of {folder}: {'; '.join(reasons) or 'it has no model'}")


def _check(model: Model, description: Json) -> Model:
    if model.family.startswith(_GGUF_FAMILY):
        raise wrong_weights(f"its model {model.name} comes from a GGUF file, but {_SAFETENSORS_ONLY}")
    if model.family != description["family"]:
        raise wrong_weights(f"its model {model.name} is a {model.family}, not a {description['family']}")
    for ours in description["layers"]:
        number = ours["layer"]
        if number not in model.layers:
            raise wrong_weights(f"its model {model.name} lacks layer {number}")
        if difference := _difference(model.layers[number], ours):
            raise wrong_weights(f"layer {number} of its model {model.name} has {difference}")
        model._identities[number] = int(ours["identity"], 16)  # for a later daemon, if this one gives none
    if any(layer.identity is None for layer in model.layers.values()):
        warnings.warn(
            "the daemon is too old to give identities, so only fingerprints were compared. They can miss a change to "
            "a few experts, or to config.json; upgrade moed",
            stacklevel=4,
        )
    return model


def _difference(theirs: LayerInfo, ours: Json) -> str | None:
    if theirs.fingerprint != int(ours["fingerprint"], 16):
        return f"the fingerprint {theirs.fingerprint:016x}, not {ours['fingerprint']}"
    if theirs.identity not in (None, int(ours["identity"], 16)):
        return (
            f"the identity {theirs.identity:016x}, not {ours['identity']}, so some of its tensors differ, or what "
            "config.json says of its arithmetic"
        )
    return None
