#!/usr/bin/env python3
"""Times moed and transformers' grouped_mm on the same Qwen3-30B experts with balanced routing, and PyTorch's GEMM."""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import moed
from support import Daemon, synth

TOLERANCE = 2e-2  # both sides round to BF16


def median_us(work: Callable[[], object], device: str, runs: int) -> float:
    """As a caller sees it: launches and the final wait are included."""
    times = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def load_experts(folder: Path, config: Qwen3MoeConfig, device: str) -> Qwen3MoeExperts:
    tensors = {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}

    def stack(part: str) -> torch.Tensor:
        names = (f"model.layers.0.mlp.experts.{expert}.{part}.weight" for expert in range(config.num_experts))
        return torch.stack([tensors[name].to(device) for name in names])

    with torch.device("meta"):
        experts = Qwen3MoeExperts(config)
    gate_up = torch.cat([stack("gate_proj"), stack("up_proj")], dim=1)
    experts.load_state_dict({"gate_up_proj": gate_up, "down_proj": stack("down_proj")}, assign=True)
    return experts


def compare(folder: Path, model: moed.Model, device: str, tiny: bool) -> None:
    side, runs = (64, 1) if tiny else (8192, 30)
    config = Qwen3MoeConfig.from_pretrained(folder)
    config._experts_implementation = "grouped_mm"
    experts, top_k = load_experts(folder, config, device), config.num_experts_per_tok
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)

    a = random(side, side)
    rate = 2 * side**3 / median_us(partial(torch.matmul, a, a), device, runs) / 1e6
    print(f"torch.matmul, BF16, {side} cubed: {rate:.1f} TFLOPS")
    print("Microseconds for BF16 experts, given the routing. moed's include the trip to the daemon.")
    print("tokens grouped_mm       moed")
    for rows in (1, 8) if tiny else (1, 8, 32, 128, 512, 2048, 8192):
        ids = torch.arange(rows * top_k, device=device).view(rows, top_k) % config.num_experts
        inputs = random(rows, config.hidden_size), ids, random(rows, top_k)
        theirs, ours = partial(experts, *inputs), partial(model.experts, 0, *inputs)
        expected = theirs().float()
        assert (ours() - expected).norm() < TOLERANCE * expected.norm(), f"they disagree at {rows} tokens"
        print(f"{rows:6} {median_us(theirs, device, runs):10.1f} {median_us(ours, device, runs):10.1f}", flush=True)


def main(device: str, tactic: str, tiny: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = synth(Path(scratch), "tiny" if tiny else "qwen3-30b", layers=1)
        daemon = Daemon("--model", folder, "--device", device, "--tactic", tactic)
        with daemon, moed.connect(daemon.socket) as client:
            compare(folder, client.model(), device, tiny)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tactic", default="auto", help="of a daemon on a GPU")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which measure nothing")
    with torch.inference_mode():
        main(**vars(parser.parse_args()))
