"""The part of a LoRA adapter that belongs to modules in the client: attention, routers, shared experts, dense MLPs."""

from __future__ import annotations

import dataclasses
import math
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from .._errors import invalid, unsupported
from ._weights import is_expert

_DEFAULT_ALPHA = 8
_WRAPPERS = re.compile(r"^((model|language_model|thinker)\.)+")
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """W becomes W + B A. Both are in float32, as PEFT keeps them, and B includes the scale."""

    a: Tensor
    b: Tensor


def merge(weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (weight + (b @ a).to(weight.device)).to(weight.dtype)


def add_product(y: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.to(y.device), b.to(y.device)
    return (y + x.to(a) @ a.T @ b.T).to(y.dtype)


class _Merge(nn.Module):
    """A parametrization, for a router: that is no Linear, and uses its weight as it likes."""

    a: Tensor
    b: Tensor

    def __init__(self, update: Update, like: Tensor) -> None:
        super().__init__()
        device = "cpu" if like.is_meta else like.device
        self.register_buffer("a", update.a.to(device), persistent=False)
        self.register_buffer("b", update.b.to(device), persistent=False)

    def forward(self, weight: Tensor) -> Tensor:
        return merge(weight, self.a, self.b)


class _AdaptedLinear(nn.Module):
    """Keeps the update apart, since most of it would be rounded away in a 16-bit weight."""

    def __init__(self, base: nn.Linear, update: Update) -> None:
        super().__init__()
        self.base = base
        self.update = _Merge(update, base.weight)
        self.in_features, self.out_features = base.in_features, base.out_features

    def forward(self, x: Tensor) -> Tensor:
        return add_product(self.base(x), x, self.update.a, self.update.b)

    @property
    def weight(self) -> Tensor:
        merged: Tensor = self.update(self.base.weight)
        return merged

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias


def apply(model: nn.Module, updates: dict[str, Update]) -> None:
    for path, update in updates.items():
        module: Any = model.get_submodule(path)
        if type(module) is nn.Linear:
            model.set_submodule(path, _AdaptedLinear(module, update))
        else:
            parametrize.register_parametrization(module, "weight", _Merge(update, module.weight))


def remove(model: nn.Module, updates: dict[str, Update]) -> None:
    for path in updates:
        module = model.get_submodule(path)
        if isinstance(module, _AdaptedLinear):
            model.set_submodule(path, module.base)
        else:
            parametrize.remove_parametrizations(module, "weight", leave_parametrized=False)


def read(
    file: str, config: dict[str, Any], tensors: dict[str, Tensor], model: Any, shapes: dict[str, torch.Size]
) -> dict[str, Update]:
    """Returns the updates by module path. `file` is for messages, and `shapes` has the model's matrices by their names.

    The daemon's loader refuses the options that would change the arithmetic.
    """
    factors: dict[str, dict[str, Tensor]] = {}
    for name in filter(lambda name: not is_expert(name), tensors):
        if not (match := _FACTOR.fullmatch(name)):
            raise unsupported(f"{file}: {name} is not a LoRA factor of a matrix, so moed cannot apply it")
        factors.setdefault(match[1], {})[match[2]] = tensors[name].to(torch.float32, copy=True)

    renamings = [step for step in get_model_conversion_mapping(model) if isinstance(step, WeightRenaming)]
    unwrapped = {_WRAPPERS.sub("", name): name for name in shapes}
    updates = {}
    for target, pair in factors.items():
        name = f"{target}.weight"
        if name not in shapes:  # the adapter may use the checkpoint's names, as transformers 4 did
            name, _ = rename_source_key(name, renamings, [], model.base_model_prefix, shapes)
        if name not in shapes:  # or it may have been trained with or without a multimodal model's wrapper
            name = unwrapped.get(_WRAPPERS.sub("", name), name)
        if name not in shapes:
            raise invalid(f"{file} changes {target}, and the model has no such matrix")
        a, b = pair.get("A"), pair.get("B")
        rows, columns = shapes[name]
        if a is None or b is None or a.shape[1:] != (columns,) or b.shape != (rows, len(a)):
            raise invalid(f"{file}: the factors of {target} do not make a matrix of {rows} by {columns}")
        updates[name.removesuffix(".weight")] = Update(a, b * _scale(config, target, len(a)))
    return updates


def _scale(config: dict[str, Any], target: str, rank: int) -> float:
    alpha: float = config.get("lora_alpha", _DEFAULT_ALPHA)
    as_parameter = any(f".{target}.weight".endswith(f".{name}") for name in config.get("target_parameters") or ())
    for pattern, value in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", f"{target}.weight" if as_parameter else target):
            alpha = value
            break
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
