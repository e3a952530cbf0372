"""Records what the MoE blocks of a transformers model compute, and compares a model of the daemon with that."""

from __future__ import annotations

from typing import Any

import torch

import moed
from moed.transformers import _split

Seen = dict[int, dict[str, torch.Tensor]]

TOKENS = torch.tensor([[5, 9, 14, 3, 7, 11, 8, 12]])


def logits(model: Any) -> Any:
    keywords = {"decoder_input_ids": TOKENS} if "decoder" in dict(model.base_model.named_children()) else {}
    return getattr(model, "thinker", model)(input_ids=TOKENS, use_cache=False, **keywords).logits


def assert_near(got: torch.Tensor, want: torch.Tensor) -> None:
    assert (got - want).norm() < 1e-4 * want.norm()


def watch_blocks(model: Any) -> Seen:
    """Returns a dict that a forward pass fills with the input and the output of each layer's MoE block."""
    seen: Seen = {}

    def watch(path: str, block: Any) -> None:
        entry = seen.setdefault(_split._layer_number(path, model.config), {})
        if hasattr(block, "pre_feedforward_layernorm_2"):  # Gemma's block is a part of its layer
            block.pre_feedforward_layernorm.register_forward_pre_hook(lambda _, x: entry.update(x=x[0]))
            block.post_feedforward_layernorm.register_forward_pre_hook(lambda _, y: entry.update(y=y[0]))
            return
        block.register_forward_pre_hook(lambda _, x: entry.update(x=x[0].clone()))
        block.register_forward_hook(lambda _, x, y: entry.update(y=(y[0] if isinstance(y, tuple) else y).clone()))
        if shared := getattr(model.get_submodule(path.rpartition(".")[0]), "shared_mlp", None):
            shared.register_forward_hook(lambda _, x, y: entry.update(y=entry["y"] + y))

    for path, block in model.named_modules():
        if "experts" in block._modules and not _split._OTHER_MODEL.search(path):
            watch(path, block)
    return seen


def assert_same_layers(remote: moed.Model, seen: Seen) -> None:
    assert sorted(remote.layers) == sorted(seen)
    for number, entry in seen.items():
        x = entry["x"].flatten(0, -2)
        token_ids = TOKENS[0] if remote.layers[number].vocabulary else None
        assert_near(remote.layer(number, x, token_ids=token_ids), entry["y"].reshape(x.shape))
