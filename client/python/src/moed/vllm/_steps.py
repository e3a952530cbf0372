"""Ties the daemon to vLLM's steps. A replayed CUDA graph runs no Python, so its calls cannot raise their own errors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

from .. import torch as moed_torch
from .._model import Model

_models: weakref.WeakSet[Model] = weakref.WeakSet()


def watch(model: Model) -> None:
    _wrap_steps()
    _models.add(model)


@functools.cache
def _wrap_steps() -> None:
    """Only a worker has imported these, and it must have set up its platform first."""
    from vllm.v1.worker.gpu.async_utils import AsyncOutput, AsyncPoolingOutput
    from vllm.v1.worker.gpu_worker import Worker

    Worker.execute_model = _before_a_step(Worker.execute_model)
    for output in (AsyncOutput, AsyncPoolingOutput):
        output.get_output = _after_a_step(output.get_output)


def _before_a_step(execute_model: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(execute_model)
    def execute(*arguments: Any, **keywords: Any) -> Any:
        for model in _models:
            moed_torch.check(model)  # an early pipeline stage has no output at which to check
            moed_torch.wake(model)
        return execute_model(*arguments, **keywords)

    return execute


def _after_a_step(get_output: Callable[..., Any]) -> Callable[..., Any]:
    """This is where vLLM waits for the GPU, before any token of the step leaves the worker."""

    @functools.wraps(get_output)
    def get(*arguments: Any, **keywords: Any) -> Any:
        output = get_output(*arguments, **keywords)
        for model in _models:
            moed_torch.check(model)
        return output

    return get
