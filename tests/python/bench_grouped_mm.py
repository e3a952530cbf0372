#!/usr/bin/env python3
"""Times transformers' grouped_mm experts at Qwen3-30B's shape with balanced routing, and PyTorch's own GEMM."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from transformers.models.qwen3_moe.configuration_qwen3_moe import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

TOP_K = 8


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


def main(device: str, tiny: bool) -> None:
    hidden, width, count, side, runs = (64, 32, 16, 64, 1) if tiny else (2048, 768, 128, 8192, 30)
    config = Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=count)
    random = partial(torch.randn, dtype=torch.bfloat16, device=device)
    with torch.device(device):
        experts = Qwen3MoeExperts(config).bfloat16()
    for weights in experts.parameters():
        weights.normal_(std=hidden**-0.5)

    a = random(side, side)
    rate = 2 * side**3 / median_us(partial(torch.matmul, a, a), device, runs) / 1e6
    print(f"torch.matmul, BF16, {side} cubed: {rate:.1f} TFLOPS")
    print("grouped_mm experts, BF16, given the routing; compare with the call column of the layer times")
    for rows in (1, 8) if tiny else (1, 8, 32, 128, 512, 2048, 8192):
        ids = torch.arange(rows * TOP_K, device=device).view(rows, TOP_K) % count
        work = partial(experts, random(rows, hidden), ids, random(rows, TOP_K))
        config._experts_implementation = "eager"
        expected = work().float()
        config._experts_implementation = "grouped_mm"
        assert (work() - expected).norm() < 2e-2 * expected.norm(), "it disagrees with the plain loop"
        print(f"{rows:6} tokens {median_us(work, device, runs):10.1f} us", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--tiny", action="store_true", help="toy sizes, which measure nothing")
    with torch.inference_mode():
        main(**vars(parser.parse_args()))
