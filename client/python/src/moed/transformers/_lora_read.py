"""Turns the tensors of an adapter into updates to the modules of this process."""

from __future__ import annotations

import collections
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import invalid, unsupported
from ._lora import CONVOLUTIONS, Update, own_parameter
from ._lora_names import Modules, Place, is_for_daemon, name_in_model
from ._weights import is_expert

_DEFAULT_ALPHA = 8
_FACTOR = re.compile(r"(.+)\.lora_([AB](?=\.weight$)|embedding_[AB]$)(?:\.weight)?")
_COPY = re.compile(r"(.+?)(?:\.base_layer)?\.(weight|bias)")


def is_copy(name: str) -> bool:
    """PEFT also saves the model's own embeddings and head if it updates them, in case they have been resized."""
    return ".lora_" not in name and not is_expert(name) and bool(_COPY.fullmatch(name))


def read(file: str, config: dict[str, Any], tensors: dict[str, Tensor], model: Any) -> dict[str, Update]:
    """Returns the updates by module path. `file` is for messages.

    The daemon's loader refuses the options that would change the arithmetic.
    """
    modules = Modules(model, model._weight_shapes, model._folder)
    keeps_experts = any(is_expert(name) for name, _ in model.named_parameters())  # in a tower, or a talker
    factors: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in ((name_in_model(name), tensor) for name, tensor in tensors.items() if not is_for_daemon(name)):
        if is_expert(name):
            if keeps_experts:
                raise unsupported(f"{file}: {name} is for experts outside the language model, which moed cannot adapt")
        elif is_copy(name):
            _check_copy(file, name, tensor, model, modules)
        elif match := _FACTOR.fullmatch(name):
            factors[match[1]][match[2]] = tensor.to(torch.float32, copy=True)
        else:
            raise _no_factor(file, name)

    updates: dict[str, Update] = {}
    for target, pair in factors.items():
        if (place := modules.find(target)) is None:
            raise invalid(f"{file} changes {target}, and the model has no such matrix")
        if place.paths:
            a, b = _checked_factors(f"{file}: the factors of {target}", pair, place, model)
            for path, update in _spread(Update(a, b * _scale(config, target, len(a))), place, model._weight_shapes):
                updates[path] = _sum(updates[path], update) if path in updates else update
    return updates


def _no_factor(file: str, name: str) -> Exception:
    return unsupported(f"{file}: {name} is not a LoRA factor of a matrix, so moed cannot apply it")


def _check_copy(file: str, name: str, saved: Tensor, model: Any, modules: Modules) -> None:
    """PEFT would put the copy in the place of the model's weight for good, and so change every other adapter too."""
    target, _, part = name.replace(".base_layer.", ".").rpartition(".")
    place = modules.find(target)
    if place and not place.paths:
        return
    own = own_parameter(model.get_submodule(place.paths[0]), part) if place else None
    if own is None:
        raise _no_factor(file, name)
    if own.is_meta:
        raise unsupported(f"{file} has a copy of {target}.{part}, which moed cannot check while that is offloaded")
    if not _equal_but_for_rounding(own, saved.to(own.device)):
        raise unsupported(
            f"{file}: {name} would replace a weight of the model with other values, as after the vocabulary has been "
            "resized; merge this adapter into its model"
        )


def _equal_but_for_rounding(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first, second.to(first.dtype)) or torch.equal(first.to(second.dtype), second)


def _checked_factors(subject: str, pair: dict[str, Tensor], place: Place, model: Any) -> tuple[Tensor, Tensor]:
    """Returns A and B as Update has them."""
    module, shapes = model.get_submodule(place.paths[0]), [model._weight_shapes[path] for path in place.paths]
    rows, inputs = sum(shape[0] for shape in shapes) // place.parts, shapes[0][1:]
    if len(inputs) > 1 and not (isinstance(module, CONVOLUTIONS) and module.groups == 1):
        raise unsupported(
            f"{subject} are for neither a matrix nor a convolution without groups, so moed cannot apply them"
        )
    if isinstance(module, nn.Embedding):  # PEFT's factors make the transpose of its weight
        a, b = (pair[key].t().contiguous() if key in pair else None for key in ("embedding_B", "embedding_A"))
    else:
        a, b = pair.get("A"), pair.get("B")
    ones = (1,) * (len(inputs) - 1)
    if a is None or b is None or len(pair) > 2 or a.shape[1:] != inputs or b.shape != (rows, len(a), *ones):
        raise invalid(f"{subject} do not make a matrix of {' by '.join(map(str, (rows, *inputs)))}")
    return a, b.flatten(1)


def _spread(update: Update, place: Place, shapes: dict[str, torch.Size]) -> Iterator[tuple[str, Update]]:
    rows = len(update.b)
    b = nn.functional.pad(update.b, (0, 0, place.part * rows, (place.parts - place.part - 1) * rows))
    for path, part in zip(place.paths, torch.split(b, [shapes[path][0] for path in place.paths]), strict=True):
        yield path, Update(update.a, part)


def _sum(first: Update, second: Update) -> Update:
    return Update(torch.cat([first.a, second.a]), torch.cat([first.b, second.b], 1))


def _scale(config: dict[str, Any], target: str, rank: int) -> float:
    alpha: float = config.get("lora_alpha", _DEFAULT_ALPHA)
    as_parameter = any(f".{target}.weight".endswith(f".{name}") for name in config.get("target_parameters") or ())
    for pattern, value in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", f"{target}.weight" if as_parameter else target):
            alpha = value
            break
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
