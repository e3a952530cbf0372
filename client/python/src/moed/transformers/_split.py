"""Puts the daemon's experts in the place of a model's own."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import unsupported, wrong_weights
from .._model import Model
from ._routing import BlockExperts, keep_logits
from ._weights import is_expert

# The daemon has the language model's experts. Those of these parts stay in the client.
_OTHER_MODEL = re.compile(r"(^|\.)(talker|visual|(audio|vision)_\w+)\.")


class _FlatChoiceExperts(BlockExperts):
    """DBRX gives its input as [batch, tokens, hidden], but its choice with one axis for both."""

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor | None = None, logits: Tensor | None = None) -> Tensor:
        return super().forward(x.flatten(0, -2), ids, weights, logits).view(x.shape)


class _OneHotExperts(BlockExperts):
    """Switch Transformers gives its choice as [tokens, 1, experts], with no 1 for a token beyond the capacity."""

    def chosen(self, ids: Tensor) -> Tensor:
        chosen, index = ids.max(-1)
        return torch.where(chosen > 0, index, -1)


@functools.cache
def _sparse_llama4(dense: type[nn.Module]) -> type[nn.Module]:
    """Llama 4's block sends every token to every expert, most with a weight of 0. This one sends only the choice."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights, logits=logits), logits

    def reduce(self: Any) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one has the name of its base."""
        return _blank_llama4_block, (dense,), vars(self)

    return type(dense.__name__, (dense,), {"forward": forward, "__reduce__": reduce})


def _blank_llama4_block(dense: Any) -> nn.Module:
    return object.__new__(_sparse_llama4(dense))


def split(model: Any, remote: Model) -> None:
    """Called while the model is on the meta device, so its own experts never get memory."""
    blocks = [
        (_layer_number(path, model.config), block)
        for path, block in model.named_modules()
        if isinstance(getattr(block, "experts", None), nn.Module) and not _OTHER_MODEL.search(path)
    ]
    if not blocks:
        raise unsupported(f"{type(model).__name__} has no modules named experts, so moed cannot split it")
    if missing := {number for number, _ in blocks} - remote.layers.keys():
        raise wrong_weights(
            f"transformers has experts in layer {min(missing)} of {remote.name}, and the daemon has not"
        )
    for number, block in blocks:
        _replace_experts(block, remote, number)
        keep_logits(block)
    for module in model.modules():  # DiffusionGemma's encoder and decoder share their experts
        tied = vars(module).get("all_tied_weights_keys", {})
        for name in [name for name in tied if is_expert(name)]:
            del tied[name]


def adapted_experts(model: nn.Module) -> list[BlockExperts]:
    """DiffusionGemma runs each layer in its encoder and then in its decoder, and an adapter names only the latter."""
    return list({module.layer: module for module in model.modules() if isinstance(module, BlockExperts)}.values())


def _layer_number(path: str, config: Any) -> int:
    match = re.search(r"(?:^|\.)(?:layers|blocks|(encoder|decoder)\.block)\.(\d+)(\.|$)", path)
    if not match:
        raise unsupported(f"moed cannot tell which layer of {config.model_type} {path} is")
    return int(match[2]) + (config.num_layers if match[1] == "decoder" else 0)


def _replace_experts(block: Any, remote: Model, number: int) -> None:
    kind = type(block.experts).__name__
    if hasattr(block.experts, "has_gate"):  # the mark of transformers' common interface: (x, ids, weights) -> y
        block.experts = BlockExperts(remote, number)
    elif kind == "DbrxExperts":
        block.experts = _FlatChoiceExperts(remote, number)
    elif kind == "Llama4TextExperts":
        block.experts = BlockExperts(remote, number)
        block.__class__ = _sparse_llama4(block.__class__)
    elif kind == "SwitchTransformersExperts":
        block.experts = _OneHotExperts(remote, number)
    else:
        raise unsupported(
            f"moed cannot split {remote.family} in transformers, whose {kind} has an interface of its own"
        )
    if kind == "LongcatFlashExperts":
        block.zero_expert_num = 0  # or the block would send an identity expert's slots to real ones, with a weight of 0
    if kind in ("Qwen3OmniMoeThinkerTextExperts", "SwitchTransformersExperts"):
        block._is_hf_initialized = True  # its initialiser would look for the experts' weights
