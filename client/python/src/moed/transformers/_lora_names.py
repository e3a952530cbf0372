"""Finds the weights of a model that the names in an adapter stand for."""

from __future__ import annotations

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .._errors import unsupported
from . import _checkpoint
from ._weights import is_expert

# The daemon drops the same words and roots, and knows the same towers.
_ADDED_WORDS = re.compile(r"(?<![^.])_(orig_mod|fsdp_wrapped_module|checkpoint_wrapped_module)\.")
_ADAPTER_NAME = re.compile(r"(\.lora_\w+)\.default(?![^.])")
_ROOT = re.compile(r"^((.*\.)?base_model\.model\.)?(module\.)?")
_TOWER = re.compile(r"(^|\.)(visual|talker|mtp|(vision|audio)_(encoder|model|tower))\.")

_STEP_EXPERTS = re.compile(r"\.moe\.(gate|up|down)_proj\.")
_WRAPPERS = re.compile(r"^((model|language_model|thinker)\.)+")


def name_in_model(name: str) -> str:
    """Drops what PEFT, a trainer and PyTorch's wrappers have added to a tensor's name."""
    return _ROOT.sub("", _ADAPTER_NAME.sub(r"\1", _ADDED_WORDS.sub("", name)))


def is_for_daemon(name: str) -> bool:
    """Whether an adapter's tensor belongs to the routed experts of the language model."""
    name = name_in_model(name)
    return bool(is_expert(name) or _STEP_EXPERTS.search(name)) and not _TOWER.search(name)


def weight_shapes(model: nn.Module) -> dict[str, torch.Size]:
    """Those of the weights that LoRA can update, by the paths of their modules."""
    return {
        path: weight.shape
        for path, module in model.named_modules()
        if (weight := module._parameters.get("weight")) is not None and weight.dim() >= 2
    }


@dataclasses.dataclass(frozen=True)
class Place:
    """A weight on disk is the rows of these modules' weights in turn, or one of a weight's equal parts."""

    paths: list[str]
    part: int = 0
    parts: int = 1


class _ClassNames:
    """The modules of one class. Their names may differ on disk, and transformers 4 had those names in memory too."""

    def __init__(self, model: Any, shapes: dict[str, torch.Size]) -> None:
        self.unwrapped = {_unwrap(path): path for path in shapes}
        self._weights = {f"{path}.weight": shape for path, shape in shapes.items()}
        self._prefix = model.base_model_prefix
        steps = get_model_conversion_mapping(model)
        self._renamings = [step for step in steps if isinstance(step, WeightRenaming)]
        self._converters = [step for step in steps if isinstance(step, WeightConverter)]

    def find(self, target: str) -> Place | None:
        name = f"{target}.weight"
        if name in self._weights:
            return Place([target])
        if path := self._path(rename_source_key(name, self._renamings, [], self._prefix, self._weights)[0]):
            return Place([path])
        for converter in self._converters:
            converted, source = rename_source_key(name, self._renamings, [converter], self._prefix, self._weights)
            if source is not None and (path := self._path(converted)):
                return _converted_place(target, path, converter, source)
        return Place([path]) if (path := self._path(name)) else None

    def _path(self, name: str) -> str | None:
        path = name.removesuffix(".weight")
        return path if name in self._weights else self.unwrapped.get(_unwrap(path))


def _unwrap(path: str) -> str:
    return _WRAPPERS.sub("", path)


def _converted_place(target: str, path: str, converter: Any, source: str) -> Place:
    """`path` is that of the converter's first result."""
    steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]
    sources, results = converter.source_patterns, converter.target_patterns
    if steps == [("Concatenate", 0)] and "*" not in source:
        return Place([path], sources.index(source), len(sources))
    if steps in ([("Split", 0)], [("Chunk", 0)]):
        return Place([f"{path}.weight".replace(results[0], each).removesuffix(".weight") for each in results])
    raise unsupported(
        f"the adapter changes {target} as it is on disk, and moed cannot follow what transformers does to that weight "
        f"at load ({', '.join(name for name, _ in steps)})"
    )


class Modules:
    """An adapter may have been trained through another class than the model's, such as a multimodal wrapper."""

    def __init__(self, model: Any, shapes: dict[str, torch.Size], folder: Path) -> None:
        self._own = _ClassNames(model, shapes)
        self._folder = folder

    def find(self, target: str) -> Place | None:
        """The place has no paths if it is in a part of the checkpoint that the model's class leaves out."""
        if place := self._own.find(target) or self._own.find(target.removesuffix(".linear")):  # Unsloth's router
            return place
        if not (place := self._whole.find(target)):
            return None
        names = [_unwrap(path) for path in place.paths]
        if all(name in self._own.unwrapped for name in names):
            return dataclasses.replace(place, paths=[self._own.unwrapped[name] for name in names])
        return Place([]) if self._lacks_part(place.paths[0]) else None

    def _lacks_part(self, path: str) -> bool:
        """Whether the model has none of the outermost module of this path, such as a vision tower."""
        part = _unwrap(path).partition(".")[0]
        return all(name.partition(".")[0] != part for name in self._own.unwrapped)

    @functools.cached_property
    def _whole(self) -> _ClassNames:
        kind: Any = _checkpoint.architecture(self._folder)
        config = _checkpoint.config_class(kind, self._folder).from_pretrained(self._folder)
        with torch.device("meta"):
            model = kind(config)
        return _ClassNames(model, weight_shapes(model))
