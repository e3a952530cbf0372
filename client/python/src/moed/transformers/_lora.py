"""The part of a LoRA adapter that belongs to modules in the client: attention, routers, shared experts, dense MLPs."""

from __future__ import annotations

import copy
import dataclasses
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclasses.dataclass(frozen=True, eq=False)
class Update:
    """W becomes W + B A. Both are in float32, as PEFT keeps them, and B includes the scale.

    For a convolution, each row of A is a kernel.
    """

    a: Tensor
    b: Tensor


def merge(weight: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return (weight + (b @ a).to(weight.device)).to(weight.dtype)


def takes_product(module: nn.Module) -> bool:
    """Whether add_product() knows the module. The update is merged into the weight of any other."""
    return type(module) is nn.Linear or isinstance(module, (nn.Embedding, *CONVOLUTIONS))


def add_product(module: Any, y: Tensor, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Adds the update's share to `y`, which is the module's output for `x`."""
    a, b = a.to(y.device), b.to(y.device)
    if isinstance(module, nn.Embedding):
        product = b[x] @ a * getattr(module, "embed_scale", 1)
    elif isinstance(module, CONVOLUTIONS):
        twin: Any = copy.copy(module)
        twin._parameters, channels = {"weight": a, "bias": None}, 1 - a.dim()
        product = (type(twin).forward(twin, x.to(a)).movedim(channels, -1) @ b.T).movedim(-1, channels)
    else:
        product = x.to(a) @ a.T @ b.T
    return (y + product).to(y.dtype)


def input_of(arguments: Any, keywords: dict[str, Any]) -> Any:
    return arguments[0] if arguments else next(iter(keywords.values()))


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
        return add_product(self.base, self.base(x), x, self.update.a, self.update.b)

    @property
    def weight(self) -> Tensor:
        merged: Tensor = self.update(self.base.weight)
        return merged

    @property
    def bias(self) -> Tensor | None:
        return self.base.bias


def _add_own_product(module: Any, arguments: Any, keywords: dict[str, Any], output: Tensor) -> Tensor:
    """A hook, since models read many attributes of their embeddings and convolutions, which a wrapper would hide."""
    return add_product(module, output, input_of(arguments, keywords), module.lora.a, module.lora.b)


def apply(model: nn.Module, updates: dict[str, Update]) -> None:
    for path, update in updates.items():
        module: Any = model.get_submodule(path)
        if type(module) is nn.Linear:
            model.set_submodule(path, _AdaptedLinear(module, update))
        elif takes_product(module):
            module.lora = _Merge(update, module.weight)
            module.lora.hook = module.register_forward_hook(_add_own_product, prepend=True, with_kwargs=True)
        else:
            parametrize.register_parametrization(module, "weight", _Merge(update, module.weight))


def remove(model: nn.Module, updates: dict[str, Update]) -> None:
    for path in updates:
        module: Any = model.get_submodule(path)
        if isinstance(module, _AdaptedLinear):
            model.set_submodule(path, module.base)
        elif takes_product(module):
            module.lora.hook.remove()
            del module.lora
        else:
            parametrize.remove_parametrizations(module, "weight", leave_parametrized=False)


def own_parameter(module: Any, name: str) -> Tensor | None:
    """Returns a module's weight or bias without any update that is applied."""
    if parametrize.is_parametrized(module, name):
        module, name = module.parametrizations[name], "original"
    parameter: Tensor | None = getattr(module.base if isinstance(module, _AdaptedLinear) else module, name, None)
    return parameter
