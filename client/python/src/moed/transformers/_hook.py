"""Makes transformers' own `from_pretrained` load a model with experts through the daemon."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
import transformers.modeling_utils
from transformers.utils.peft_utils import find_adapter_config_file

import _moed_startup

from .. import _native, _settings
from .._errors import unsupported
from .._values import Priority
from ._load import from_pretrained
from ._model import ServedModel

_HUB_KEYWORDS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


def install(
    socket: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    priority: Priority | str | None = None,
    deadline: float | None = None,
    reconnect_timeout: float | None = None,
) -> None:
    """Does what `moectl exec` does, for this process and those that it starts from now on.

    transformers' own `from_pretrained` then gives models whose experts are in the daemon, and loads dense models as
    usual. The options are those of `moed.transformers.from_pretrained`. They are kept in the environment.
    """
    _settings.export(
        socket=socket, name=name, priority=priority, deadline=deadline, reconnect_timeout=reconnect_timeout
    )
    os.environ[_moed_startup.SWITCH] = "1"
    folder, others = str(_native.path_of("sitecustomize").absolute().parent), os.environ.get("PYTHONPATH")
    if not others or folder not in others.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (folder, others)))
    _moed_startup.hook_transformers(transformers.modeling_utils)


def load_any(
    stock: Callable[..., Any], model_class: Any, source: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Stands in for `stock`, which is transformers' `from_pretrained`."""
    if issubclass(model_class, ServedModel):
        if source is None:  # moed itself is loading
            return stock(model_class, source, *arguments, **keywords)
        model_class = model_class.__bases__[1]

    hub = {key: keywords[key] for key in _HUB_KEYWORDS if key in keywords}
    base, adapter = _base_and_adapter(source, keywords.get("adapter_kwargs") or {}, hub)
    config = keywords.get("config")
    if not isinstance(config, transformers.PreTrainedConfig) and model_class.config_class:
        config = model_class.config_class.from_pretrained(config or base, gguf_file=keywords.get("gguf_file"), **hub)
    if config is None or not _has_experts(model_class, config, arguments):
        return stock(model_class, source, *arguments, **keywords)

    if model_class.is_remote_code():
        raise unsupported(
            f"moed cannot take the experts out of {base}'s own code; leave out trust_remote_code, and transformers "
            "uses its class for the model"
        )
    if arguments or base is None:
        raise unsupported(f"moed loads a {model_class.__name__} only from a folder or a hub id, and by keywords")

    for spent in ("adapter_kwargs", "trust_remote_code"):
        keywords.pop(spent, None)
    return from_pretrained(base, model_class=model_class, _adapter=adapter, **keywords)


def _base_and_adapter(source: Any, adapter_keywords: dict[str, Any], hub: dict[str, Any]) -> tuple[Any, Any]:
    """transformers takes the name of a PEFT adapter in place of a model's. An Auto class has looked for one already."""
    if source is None or "_adapter_model_path" in adapter_keywords:
        return source, adapter_keywords.get("_adapter_model_path")
    if not (file := find_adapter_config_file(source, **hub)):
        return source, None
    if Path(source, "config.json").exists():
        return source, source
    return json.loads(Path(file).read_bytes())["base_model_name_or_path"], source


def _has_experts(model_class: Any, config: Any, arguments: tuple[Any, ...]) -> bool:
    """A dense model's config may have keys for experts too, so such a model is built, without memory, to find out."""
    if not _mentions_experts(config.to_dict()):
        return False
    with torch.device("meta"):
        model = model_class(copy.deepcopy(config), *arguments)
    return any("experts" in f"{path} {type(module).__name__}".lower() for path, module in model.named_modules())


def _mentions_experts(values: Mapping[Any, Any]) -> bool:
    return any(
        "expert" in str(key) or (isinstance(value, Mapping) and _mentions_experts(value))
        for key, value in values.items()
    )
