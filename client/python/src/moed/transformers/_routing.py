"""Watches the routers: passes their logits to the daemon, and records their choices."""

from __future__ import annotations

import collections
import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from .._errors import invalid
from ..torch import Experts

# A block calls its router and then its experts, and drops the logits between the two. They wait here meanwhile.
_waiting = threading.local()


class BlockExperts(Experts):
    """The experts in one of transformers' blocks, which get the logits of its router without the block's help."""

    def chosen(self, ids: Tensor) -> Tensor:
        """Turns the block's form of its choice into ids."""
        return ids

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor | None = None, logits: Tensor | None = None) -> Tensor:
        kept, _waiting.logits = getattr(_waiting, "logits", None), None
        if logits is None and kept is not None and kept.numel() * x.shape[-1] == x.numel() * self.num_experts:
            logits = kept.reshape(*x.shape[:-1], self.num_experts)
        return super().forward(x, self.chosen(ids), weights, logits)


def keep_logits(block: nn.Module) -> None:
    """Most routers return their logits first. Those of Gemma 4 and Switch Transformers leave them to a Linear."""
    router = getattr(block, "gate", None) or getattr(block, "router", None)
    if isinstance(router, nn.Module):
        source = next((child for child in router.children() if isinstance(child, nn.Linear)), router)
        if type(router).__name__ == "LongcatFlashTopkRouter":  # it uses its Linear's weight, and never calls it
            source = router
        source.register_forward_hook(_keep)


def _keep(_module: nn.Module, _arguments: Any, output: Any) -> None:
    _waiting.logits = output[0] if isinstance(output, tuple) else output


class RoutingRecord:
    """Which experts each token chose. Get one from `ServedModel.record_routing()`.

    Passes follow each other along the positions, as the steps of `generate` do. An id of -1 stands for no expert.
    """

    def __init__(self) -> None:
        self._passes: dict[int, list[Tensor]] = collections.defaultdict(list)
        self._rows = 0  # in the batch of the block that is running

    @property
    def layers(self) -> list[int]:
        """The numbers of the layers that have run, in ascending order."""
        return sorted(self._passes)

    def layer(self, number: int) -> NDArray[np.int16]:
        """The ids of one layer, as [rows, positions, top_k]."""
        if number not in self._passes:
            raise invalid(f"layer {number} has not run during this record; it has the layers {self.layers}")
        passes = self._passes[number]
        if len(rows := {len(ids) for ids in passes}) > 1:
            raise invalid(f"the passes had batches of {sorted(rows)} rows; make a record for each batch")
        return torch.cat(passes, 1).cpu().numpy()

    def ids(self) -> NDArray[np.int16]:
        """The ids of all layers, as [rows, positions, layers, top_k]."""
        layers = [self.layer(number) for number in self.layers]
        if len({ids.shape for ids in layers}) != 1:
            cause = "have seen different tokens; read them one by one with layer()" if layers else "have not run"
            raise invalid(f"the layers {cause}")
        return np.stack(layers, 2)

    def _begin_block(self, _block: nn.Module, arguments: Any, keywords: Any) -> None:
        self._rows = len(arguments[0] if arguments else keywords["hidden_states"])

    def _add(self, experts: BlockExperts, arguments: Any, _output: Tensor) -> None:
        ids = experts.chosen(arguments[1])
        self._passes[experts.layer].append(ids.to(torch.int16).reshape(self._rows, -1, ids.shape[-1]))


@contextlib.contextmanager
def recording(model: nn.Module) -> Iterator[RoutingRecord]:
    record, thread = RoutingRecord(), threading.get_ident()

    def in_this_thread(hook: Any, *arguments: Any) -> None:
        if threading.get_ident() == thread:
            hook(*arguments)

    begin, add = (functools.partial(in_this_thread, hook) for hook in (record._begin_block, record._add))
    with contextlib.ExitStack() as stack:
        for block in model.modules():
            if isinstance(experts := getattr(block, "experts", None), BlockExperts):
                stack.enter_context(block.register_forward_pre_hook(begin, with_kwargs=True))
                stack.enter_context(experts.register_forward_hook(add))
        yield record
