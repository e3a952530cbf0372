"""The daemon's experts as a torch module, which `torch.compile` keeps in its graph and a CUDA graph can capture."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch

from . import _lib
from ._derivatives import refuse_backward, refuse_forward_mode, refuse_tangents
from ._future import Operands
from ._model import Model
from ._values import Options, Priority

if TYPE_CHECKING:
    from ._values import Adapters

__all__ = ["Experts", "check", "wake"]

# An operator takes only tensors and numbers, so it finds its module by a key.
_modules: weakref.WeakValueDictionary[int, Experts] = weakref.WeakValueDictionary()
_keys = itertools.count()


def check(model: Model) -> None:
    """Raises the first failure of the calls on CUDA tensors that have ended, among all of the model's client.

    Call it once the stream has finished a step, and before you use the step's output. It does not wait for the stream.
    """
    model.client._streams.check()


def wake(model: Model) -> None:
    """Tells an idle daemon that a graph is about to be replayed. It is optional, and saves up to 100 ms."""
    model.client._streams.wake()


def _describe(adapters: Any) -> Any:
    """A hashable value that is equal for the same adapters on the same rows."""
    if isinstance(adapters, Mapping):
        return tuple((rows, _describe(adapter)) for rows, adapter in adapters.items())
    if isinstance(adapters, list):
        return tuple(map(_describe, adapters))
    return tuple(getattr(adapters, name, None) for name in ("name", "fingerprint", "identity"))


class Experts(torch.nn.Module):
    """The routed experts of one layer. It has no parameters, and taking a derivative through it fails.

    `adapter` and `priority` may be assigned between calls. On the CPU that does not recompile a graph. On CUDA it does,
    since a CUDA graph keeps those that it was captured with.

    On a CUDA tensor a call returns before it has run, and its failure is raised by a later call or by `check`.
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

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("adapter", "priority"):
            self._variant = hash((_describe(self.adapter), getattr(self, "priority", None)))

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
        y: torch.Tensor = _experts(x, ids, weights, self._key, logits, self._variant if x.is_cuda else 0)
        return y

    def prepare(
        self,
        x: torch.Tensor,
        ids: torch.Tensor,
        weights: torch.Tensor | None = None,
        logits: torch.Tensor | None = None,
    ) -> None:
        """Lets a CUDA graph capture calls like this one, of up to as many rows. Making the call does that too."""
        if x.is_cuda:
            self.model.client._streams.prepare(self._operands(x, ids, weights, logits))

    def _options(self) -> Options:
        return {"adapter": self.adapter, "priority": self.priority} if self.adapter or self.priority else {}

    def _operands(self, *arrays: torch.Tensor | None) -> Operands:
        inputs = dict(zip(("x", "ids", "weights", "logits"), arrays, strict=True))
        return Operands(self.model, _lib.OP_EXPERTS, self.layer, inputs, self._options())

    def _call(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor | None, logits: torch.Tensor | None
    ) -> torch.Tensor:
        y: torch.Tensor | None = None
        if x.is_cuda:
            y = self.model.client._streams.launch(self._operands(x, ids, weights, logits))
        return self.model.experts(self.layer, x, ids, weights, logits=logits, **self._options()) if y is None else y

    def extra_repr(self) -> str:
        return f"model={self.model.name!r}, layer={self.layer}"


# `variant` keeps torch.compile from replaying a CUDA graph after the module's adapter or priority has changed.
@torch.library.custom_op("moed::experts", mutates_args=())
def _experts(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    key: int,
    logits: torch.Tensor | None = None,
    variant: int = 0,
) -> torch.Tensor:
    refuse_forward_mode()
    return _modules[key]._call(x, ids, weights, logits)


@_experts.register_fake
def _(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor | None,
    key: int,
    logits: torch.Tensor | None = None,
    variant: int = 0,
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
    return _backward(gradient, x), None, None if weights is None else _backward(gradient, weights), None, None, None


_experts.register_autograd(_gradients, setup_context=_save_inputs)
