"""Loads all of a model but its routed experts."""

from __future__ import annotations

import copy
import json
import os
import shlex
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from .. import _settings
from .._adapter_files import CONFIG_FILE as ADAPTER_CONFIG_FILE
from .._client import Client
from .._errors import NotFoundError, WrongWeightsError, invalid, unsupported, wrong_weights
from .._model import Model
from .._values import Priority
from ..torch import Experts
from . import _checkpoint, _weights
from ._model import served_class

# These would choose other weights than the daemon's, or divide the model among processes.
_REFUSED_KEYWORDS = {
    *("adapter_kwargs", "gguf_file", "state_dict", "subfolder", "variant"),
    *("distributed_config", "tp_plan", "tp_size", "trust_remote_code", "text_config"),
}

# The keys of a config that set arithmetic which only the daemon does.
_ARITHMETIC = ("dense_act_fn", "hidden_act", "hidden_activation", "mlp_hidden_act", "swiglu_alpha", "swiglu_limit")


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str],
    *,
    socket: str | os.PathLike[str] | None = None,
    client: Client | None = None,
    name: str | None = None,
    priority: Priority | str | None = None,
    deadline: float | None = None,
    reconnect_timeout: float | None = None,
    dtype: torch.dtype | str = "auto",
    model_class: type[Any] | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Any:
    """Loads all of a model but its routed experts, which the daemon must hold already.

    Returns an instance of both `ServedModel` and `model_class`, which may be an Auto class and defaults to the
    checkpoint's own architecture. A hub id must be in the local cache. `name` is the daemon's name for the model; by
    default it is found by its weights. `priority` and `deadline` hold for each call of a layer. A `client` from
    `moed.connect()` takes the place of `socket`, `deadline` and `reconnect_timeout`. Other keywords go to transformers.

    As in transformers, a LoRA adapter in the model's folder is loaded too, under the name `adapter_name`, and an
    adapter's own folder stands for its base model with that adapter.
    """
    for keyword in sorted(_REFUSED_KEYWORDS & keywords.keys()):
        if keywords.pop(keyword):
            raise unsupported(f"{keyword} cannot be used when moed holds the experts")
    if client and (socket or deadline is not None or reconnect_timeout is not None):
        raise invalid("give a client or a socket, deadline and reconnect_timeout, not both")
    settings = _settings.read(
        socket=socket, name=name, priority=priority, deadline=deadline, reconnect_timeout=reconnect_timeout
    )
    dtype = keywords.pop("torch_dtype", None) or dtype
    adapter_name = keywords.pop("adapter_name", "default")

    folder = locate_model(path_or_hub_id, revision, cache_dir)
    if "_adapter" in keywords:  # the hook has looked for one, as transformers does
        adapter = keywords.pop("_adapter")
    else:
        folder, adapter = _model_and_adapter(os.fspath(path_or_hub_id), folder, cache_dir)
    description = _checkpoint.inspect(folder)
    model_class = _concrete_class(model_class, folder)
    remote = open_model(client or settings.connect(), settings.name, folder, description)

    asked_quantization = keywords.pop("quantization_config", None)
    config, keywords = _read_config(_checkpoint.config_class(model_class, folder), folder, keywords)
    quantization = _weights.take_quantization(config)
    _refuse_other_quantization(asked_quantization, quantization)
    local = _weights.read_local(folder, _decoded_dtype(dtype, config))
    keywords["generation_config"] = keywords.get("generation_config") or _generation_config(model_class, folder)

    loaded = served_class(model_class, remote, folder, local.needless).from_pretrained(
        None, config=config, state_dict=local.tensors, dtype=dtype, **keywords
    )
    model = loaded[0] if keywords.get("output_loading_info") else loaded
    model.name_or_path = model.config.name_or_path = os.fspath(path_or_hub_id)
    for module in model.modules():
        if isinstance(module, Experts):
            module.priority = settings.priority
    if adapter:
        model.load_adapter(adapter, adapter_name)
    return loaded


def _model_and_adapter(source: str, folder: Path, cache_dir: str | os.PathLike[str] | None) -> tuple[Path, Path | None]:
    if not (folder / ADAPTER_CONFIG_FILE).exists():
        return folder, None
    if Path(source, "config.json").exists():
        return folder, folder
    try:
        base = os.fspath(json.loads((folder / ADAPTER_CONFIG_FILE).read_bytes())["base_model_name_or_path"])
    except (ValueError, KeyError, TypeError):
        base = None
    if base == source:
        return folder, folder
    if (folder / "config.json").exists() and any(folder.glob("model*.safetensors")):
        warnings.warn(
            f"{source} has both a model and an adapter for {base or 'another'}. moed loads the model alone, since the "
            "adapter may be merged into it already; if it is not, call load_adapter() with the same id",
            stacklevel=3,
        )
        return folder, None
    if not base:
        raise invalid(f"{source} is an adapter that names no base model; load the model, and call load_adapter()")
    return locate_model(base, None, cache_dir), folder


def locate_model(
    source: str | os.PathLike[str], revision: str | None, cache_dir: str | os.PathLike[str] | None = None
) -> Path:
    try:
        return _checkpoint.locate(source, revision, cache_dir)
    except NotFoundError as absent:
        absent.strerror = f"{absent}; the daemon needs it too: moectl load {shlex.quote(os.fspath(source))}"
        raise


def open_model(client: Client, name: str | None, folder: Path, description: _checkpoint.Json) -> Model:
    """Opens the daemon's model that has the folder's experts, or says how to load it."""
    try:
        return _checkpoint.open_same_weights(client, name, folder, description)
    except WrongWeightsError as mismatch:
        source = shlex.quote(f"{name}={folder}" if name else str(folder))
        raise wrong_weights(f"{mismatch}; to load them, run: moectl load {source}") from None


def refuse_other_arithmetic(config: Any, stored: Any) -> None:
    for key in _ARITHMETIC:
        value, wanted = (getattr(each.get_text_config(), key, None) for each in (config, stored))
        if value != wanted:
            raise unsupported(
                f"{key} cannot be used to change the experts, which moed holds: it is {value!r}, and the checkpoint "
                f"has {wanted!r}"
            )


def _concrete_class(asked: type[Any] | None, folder: Path) -> type[Any]:
    if asked is None:
        return _checkpoint.architecture(folder)
    if issubclass(asked, transformers.PreTrainedModel):
        return asked
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    with torch.device("meta"):
        return type(asked.from_config(config, trust_remote_code=False))


def _read_config(config_class: Any, folder: Path, keywords: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Returns the caller's config or the folder's, and the keywords that are not for the config."""
    given = keywords.pop("config", None)
    if isinstance(given, transformers.PreTrainedConfig):
        config = copy.deepcopy(given)
    else:
        config, keywords = config_class.from_pretrained(given or folder, return_unused_kwargs=True, **keywords)
    for key in keywords.keys() & _ARITHMETIC:
        setattr(config.get_text_config(), key, keywords.pop(key))
    refuse_other_arithmetic(config, config_class.from_pretrained(folder))
    return config, keywords


def _refuse_other_quantization(asked: Any, stored: dict[str, Any]) -> None:
    """lm_eval passes a checkpoint's own config back, and transformers would not quantize such a checkpoint anew."""
    if asked and dict(asked).get("quant_method") != stored.get("quant_method", ""):
        raise unsupported(
            "quantization_config cannot be used when moed holds the experts; serve a quantized checkpoint"
        )


def _decoded_dtype(asked: torch.dtype | str | None, config: Any) -> torch.dtype:
    chosen = (config.dtype or torch.bfloat16) if asked in ("auto", None) else asked
    dtype = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise invalid(f"the dtype must be float32, bfloat16 or float16, not {chosen}")
    assert isinstance(dtype, torch.dtype)
    return dtype


def _generation_config(model_class: type[Any], folder: Path) -> Any:
    """transformers reads this only when it is given the folder, and here it is given tensors."""
    if (folder / "generation_config.json").exists():
        return getattr(model_class, "generation_config_class", transformers.GenerationConfig).from_pretrained(folder)
    return None
