"""The daemon's experts as a torch module, which `torch.compile` keeps in its graph."""

from __future__ import annotations

import itertools
import weakref
from typing import TYPE_CHECKING, Any

import torch

from ._derivatives import refuse_backward, refuse_forward_mode, refuse_tangents
from ._model import Model
from ._values import Options, Priority

if TYPE_CHECKING:
    from ._values import Adapters

__all__ = ["Experts"]

# An operator takes only tensors and numbers, so it finds its module by a key.
_modules: weakref.WeakValueDictionary[int, Experts] = weakref.WeakValueDictionary()
_keys = itertools.count()


class Experts(torch.nn.Module):
    """The routed experts of one layer. It has no parameters, and taking a derivative through it fails.

    `adapter` and `priority` may be changed between calls, which does not recompile a graph.
    """

    def __init__(self, model: Model, layer: int) -> None:
        super().__init__()
        if layer not in model.layers:
            raise model._no_such_layer(layer)
        self.model = model
        self.layer = layer
        self.num_experts = model.layers[layer].experts
        self.adapter: Adapters = None
        self.priority = Priority.NORMAL
        self._register()

    def _register(self) -> None:
        self._key = next(_keys)
        _modules[self._key] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def forward(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None = None,
        logits: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """As `Model.experts`."""
        if logits is not None and logits.requires_grad:
            logits = logits.detach()  # the output does not depend on them
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined]
        if not traced and type(x) is torch.Tensor:
            return self._call(x, ids, weights, logits)  # the operator's dispatch would cost as much again
        refuse_tangents((x, weights))  # the operator would drop them
        y: torch.Tensor = _experts(x, ids, weights, self._key, logits)
        return y

    def _call(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, logits: torch.Tensor | None
    ) -> torch.Tensor:
        options: Options = {}
        if self.adapter or self.priority:
            options = {"adapter": self.adapter, "priority": self.priority}
        return self.model.experts(self.layer, x, ids, weights, logits=logits, **options)

    def extra_repr(self) -> str:
        return f"model={self.model.name!r}, layer={self.layer}"


# A graph's replay would skip the call, and transformers turns graphs on by itself for a static cache.
@torch.library.custom_op("moed::experts", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _experts(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, key: int, logits: torch.Tensor | None = None
) -> torch.Tensor:
    refuse_forward_mode()
    return _modules[key]._call(x, ids, weights, logits)


@_experts.register_fake
def _(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, key: int, logits: torch.Tensor | None = None
) -> torch.Tensor:
    return x.new_empty(x.shape)


# torch.compile traces the backward pass when it compiles the forward one, so the refusal is an operator too: that puts
# it off until a backward pass really runs.
@torch.library.custom_op("moed::experts_backward", mutates_args=())
def _backward(gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    refuse_backward()


@_backward.register_fake
def _(gradient: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return like.new_empty(like.shape)


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[0], inputs[2])


def _gradients(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    x, weights = ctx.saved_tensors
    return _backward(gradient, x), None, None if weights is None else _backward(gradient, weights), None, None


_experts.register_autograd(_gradients, setup_context=_save_inputs)
