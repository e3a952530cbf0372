"""moed gives no derivatives. Left alone, torch would take the experts for a constant, and so get wrong ones."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"moed serves inference only, so there is no {what} through its experts. Derivatives need a model that holds "
        "its own experts, such as one from plain transformers"
    )


def refuse_backward() -> NoReturn:
    _refuse("backward pass")


def _in_forward_mode() -> bool:
    """It is on or off whatever no_grad says."""
    return forward_ad._current_level >= 0


def refuse_forward_mode() -> None:
    """This is for code that cannot see whether its inputs have tangents, such as an operator in a compiled graph."""
    if _in_forward_mode():
        _refuse("forward-mode derivative")


def refuse_tangents(inputs: Sequence[Any]) -> None:
    """Also refuses what torch.func tracks, since an outer transform's tangent is hidden behind an inner one."""
    if not (_in_forward_mode() or torch._C._are_functorch_transforms_active()):
        return
    for array in inputs:
        if not isinstance(array, torch.Tensor):
            continue
        if forward_ad.unpack_dual(array).tangent is not None:
            _refuse("forward-mode derivative")
        if not torch.compiler.is_compiling() and torch._C._functorch.is_gradtrackingtensor(array):
            _refuse("derivative by torch.func")


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(_context: Any, output: torch.Tensor, *_inputs: torch.Tensor) -> torch.Tensor:
        return output.detach()

    @staticmethod
    def backward(_context: Any, *_gradients: Any) -> NoReturn:
        refuse_backward()


# The mode that counts is the one in which the request was made, and a future's result may be taken in another.
@torch.inference_mode(False)
@torch.enable_grad()
def without_backward(output: torch.Tensor, inputs: Sequence[torch.Tensor]) -> Any:
    return _NoBackward.apply(output.clone() if output.is_inference() else output, *inputs)
