"""Gives each row of a batch an adapter of its own.

A module sees the batch as [rows, ...], or flattened to [rows * positions, ...], and beam search repeats each row. In
every case, one row is an equal and consecutive part of the first dimension.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import invalid, unsupported
from ._adapters import LoadedAdapter
from ._lora import Update, add_product, input_of, merge, takes_product
from ._split import adapted_experts

# Neighbouring rows with one update, and how many they are.
_Runs = list[tuple[Update | None, int]]


def check_batch(n_adapters: int, arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    """The arguments are those of a model's forward() or generate()."""
    inputs = [*arguments[:1], *map(keywords.get, ("input_ids", "inputs", "inputs_embeds"))]
    rows = next((len(tensor) for tensor in inputs if tensor is not None), n_adapters)
    if rows != n_adapters:
        raise invalid(f"adapter_names has {n_adapters} names, and the batch has {rows} rows")


@contextlib.contextmanager
def applied(model: nn.Module, adapters: Sequence[LoadedAdapter]) -> Iterator[None]:
    """The model must have no other adapter meanwhile."""
    with contextlib.ExitStack() as stack:
        for path in {path for adapter in adapters for path in adapter.local}:
            module = model.get_submodule(path)
            updates = itertools.groupby(adapter.local.get(path) for adapter in adapters)
            runs = [(update, len(list(rows))) for update, rows in updates]
            if takes_product(module):
                hook = functools.partial(_add_products, runs)
            else:
                hook = functools.partial(_run_merged, runs, _merged_copies(module, runs))
            stack.enter_context(module.register_forward_hook(hook, prepend=True, with_kwargs=True))
        for experts in adapted_experts(model):
            stack.callback(setattr, experts, "adapter", experts.adapter)
            experts.adapter = [adapter.remote for adapter in adapters]
        yield


def _split(tensor: Tensor, runs: _Runs) -> tuple[Tensor, ...]:
    rows = sum(count for _, count in runs)
    if len(tensor) % rows:
        raise unsupported(f"an adapted module has {len(tensor)} rows, which {rows} adapters cannot share evenly")
    return torch.split(tensor, [count * len(tensor) // rows for _, count in runs])


def _add_products(runs: _Runs, module: nn.Module, arguments: Any, keywords: Any, output: Tensor) -> Tensor:
    parts = zip(runs, _split(input_of(arguments, keywords), runs), _split(output, runs), strict=True)
    return torch.cat([add_product(module, y, x, update.a, update.b) if update else y for (update, _), x, y in parts])


def _merged_copies(module: Any, runs: _Runs) -> dict[Update, nn.Module]:
    copies = {update: copy.copy(module) for update, _ in runs if update}
    for update, twin in copies.items():
        twin._parameters = module._parameters | {"weight": merge(module.weight, update.a, update.b)}
    return copies


def _run_merged(
    runs: _Runs, copies: dict[Update, nn.Module], module: nn.Module, arguments: Any, keywords: Any, output: Any
) -> Any:
    """This is for a router, which is small: each copy runs the whole batch, and gives the outputs of its own rows."""
    outputs: dict[Update | None, Any] = {None: output}
    outputs.update((update, type(module).forward(twin, *arguments, **keywords)) for update, twin in copies.items())

    def choose(*tensors: Tensor) -> Tensor:
        return torch.cat([_split(tensor, runs)[i] for i, tensor in enumerate(tensors)])

    by_run = [outputs[update] for update, _ in runs]
    return choose(*by_run) if isinstance(output, Tensor) else tuple(map(choose, *by_run))
