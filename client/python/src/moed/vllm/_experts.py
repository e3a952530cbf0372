"""Stands in for the kernels of one MoE layer. vLLM still routes, and runs the shared experts."""

from __future__ import annotations

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from .._errors import unsupported
from ..torch import Experts

# The loader sets this while it builds a model. The function is given each MoE layer, and returns None to leave it be.
take_over: contextvars.ContextVar[Callable[[Any], MoedMethod | None]] = contextvars.ContextVar("take_over")


class MoedMethod(FusedMoEMethodBase):  # type: ignore[misc]
    """vLLM asks a layer's quantization method to allocate and to run its experts. This one allocates nothing.

    vLLM adds up the results of all tensor-parallel ranks, so only the first has `experts`, and the others give zeros.
    """

    def __init__(self, moe_config: Any, experts: Experts | None) -> None:
        super().__init__(moe_config)
        self._experts = experts
        self._logits: torch.Tensor | None = None

    @property
    def topk_indices_dtype(self) -> torch.dtype:
        return torch.int32

    def create_weights(self, *_: Any, **__: Any) -> None:
        pass

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def watch(self, router: Any) -> None:
        """The daemon's statistics need the router's logits, which vLLM does not pass to apply()."""
        select = router.select_experts

        def select_experts(hidden_states: torch.Tensor, router_logits: Any, *arguments: Any, **keywords: Any) -> Any:
            scores_experts = router_logits is not None and router_logits.shape[-1] == self.moe.num_experts
            self._logits = router_logits if scores_experts else None
            return select(hidden_states, router_logits, *arguments, **keywords)

        router.select_experts = select_experts

    def apply(
        self, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, *_: Any, **__: Any
    ) -> torch.Tensor:
        logits, self._logits = self._logits, None
        if self._experts is None:
            return torch.zeros_like(x)
        y: torch.Tensor = self._experts(x, topk_ids, topk_weights, logits)
        return y


def method_chooser(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps the method of vLLM's that chooses a layer's kernels by the checkpoint's quantization."""

    def choose(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if not (take := take_over.get(None)):
            raise unsupported(f"vLLM builds {layer.layer_name} outside its loaders, so moed cannot take its experts")
        return take(layer) or stock(layer, *arguments, **keywords)

    return choose
