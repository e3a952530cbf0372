#!/usr/bin/env python3
"""A rollout worker, whose policy is a LoRA adapter on the experts that changes at every step.

moed --model ibm-granite/granite-3.1-1b-a400m-instruct &
client/examples/rollout.py ibm-granite/granite-3.1-1b-a400m-instruct 20

The worker needs only the clients' socket, and carries on if the daemon restarts. The trainer stands in for a real one:
it holds the whole model with PEFT, and scores each rollout again, which shows how closely the two agree. For this
model, that takes over 5 GB of memory and most of the time.
"""

import sys
from typing import Any

import peft
import torch
import transformers

import moed

NEW_TOKENS = 8
TOLERANCE = 1e-4


class Trainer:
    def __init__(self, name: str) -> None:
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        experts = ["experts.gate_up_proj", "experts.down_proj"]
        self.config = peft.LoraConfig(r=4, lora_alpha=8, target_modules=["q_proj"], target_parameters=experts)
        self.model = peft.get_peft_model(base, self.config).eval()

    def step(self) -> dict[str, torch.Tensor]:
        """Noise takes the place of a gradient."""
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.002)
        tensors: dict[str, torch.Tensor] = peft.get_peft_model_state_dict(self.model)
        return tensors

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.model(tokens[:, :-1], logits_to_keep=NEW_TOKENS).logits
        return logits


def roll_out(worker: Any, prompts: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the prompts with the sampled tokens, and the logits that those were sampled from."""
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    options = {"do_sample": True, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    output = worker.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths, **options)
    return output.sequences, torch.stack(output.logits, 1)


def distance(got: torch.Tensor, want: torch.Tensor) -> float:
    return float((got - want).norm() / want.norm())


@torch.no_grad()
def main(name: str, steps: int) -> None:
    torch.manual_seed(0)
    trainer = Trainer(name)
    worker = moed.transformers.from_pretrained(name, dtype=torch.float32, reconnect_timeout=120)
    prompts = torch.randint(worker.config.vocab_size, (2, 6))
    policy = {"adapter_name": "policy", "peft_config": trainer.config}
    worker.load_adapter(adapter_state_dict=trainer.step(), **policy)

    for step in range(1, steps + 1):
        worker.load_adapter(adapter_state_dict=trainer.step(), hotswap=True, **policy)
        with worker.record_routing() as record:
            tokens, logits = roll_out(worker, prompts)

        error = distance(logits, trainer.logits(tokens))
        used = len(set(record.layer(record.layers[0]).flat))
        print(
            f"step {step}: the logits are within {error:.1e} of PEFT's; the first layer used {used} experts", flush=True
        )
        if not error < TOLERANCE:
            sys.exit("the worker and the trainer disagree")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2])) if len(sys.argv) == 3 else sys.exit(__doc__)
