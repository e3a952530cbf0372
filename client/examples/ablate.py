#!/usr/bin/env python3
"""Takes one expert away at a time, in this process alone, and shows how much worse a text is predicted.

moed --model ibm-granite/granite-3.1-1b-a400m-instruct &
client/examples/ablate.py ibm-granite/granite-3.1-1b-a400m-instruct 12
"""

import functools
import sys

import torch
import transformers

import moed

TEXT = "Water expands when it freezes, which is why ice floats and why pipes burst in a hard frost."
SHOWN = 5

Inputs = tuple[torch.Tensor, torch.Tensor, torch.Tensor]


def without(expert: int, _module: torch.nn.Module, inputs: Inputs) -> Inputs:
    x, ids, weights = inputs
    return x, ids.masked_fill(ids == expert, -1), weights  # an id of -1 adds nothing


@torch.inference_mode()
def main(name: str, layer: int) -> None:
    model = moed.transformers.from_pretrained(name, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")["input_ids"]
    layers = {module.layer: module for module in model.modules() if isinstance(module, moed.torch.Experts)}
    if layer not in layers:
        sys.exit(f"the layers with experts are {list(layers)}")

    whole = model(tokens, labels=tokens).loss.item()
    losses = {}
    for expert in range(layers[layer].num_experts):
        with layers[layer].register_forward_pre_hook(functools.partial(without, expert)):
            losses[expert] = model(tokens, labels=tokens).loss.item()

    print(f"loss with every expert: {whole:.4f}")
    for expert, loss in sorted(losses.items(), key=lambda item: -item[1])[:SHOWN]:
        print(f"without expert {expert:3}: {loss - whole:+.4f}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2])) if len(sys.argv) == 3 else sys.exit(__doc__)
