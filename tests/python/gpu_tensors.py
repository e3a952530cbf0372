#!/usr/bin/env python3
"""torch's CUDA tensors through a daemon on the GPU and one on the CPU. It needs a real GPU, so the bundle runs it."""

import sys
import tempfile
import time
from pathlib import Path

import torch

import moed
from support import Daemon, synth

DELAY_CYCLES = 20_000_000
CALLS = 1000


def late(values: torch.Tensor) -> torch.Tensor:
    """Holds NaN until the current stream has been busy for some milliseconds."""
    tensor = torch.full_like(values, torch.nan)
    torch.cuda._sleep(DELAY_CYCLES)
    return tensor.copy_(values)


def check_stream_order(model: moed.Model) -> None:
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            for rows in 1, 700, 3:
                x = torch.randn(rows, 64, dtype=torch.bfloat16, device="cuda")
                want = model.layer(0, x.cpu())
                for got in model.layer(0, late(x)), model.submit_layer(0, late(x)).result():
                    assert got.is_cuda and torch.equal(got.cpu(), want), f"{rows} rows differ from the host's"


def check_graph(model: moed.Model) -> None:
    experts = moed.torch.Experts(model, 0)
    x = torch.randn(3, 64, dtype=torch.bfloat16, device="cuda")
    ids = torch.arange(6, device="cuda").view(3, 2)
    assert torch.equal(experts(late(x), ids).cpu(), experts(x.cpu(), ids.cpu())), "a stream-ordered call differs"

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = experts(x, ids)
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y.cpu(), experts(x.cpu(), ids.cpu())), "a replay differs"
        moed.torch.check(model)


def microseconds_per_call(model: moed.Model) -> float:
    x = torch.randn(1, 64, device="cuda")
    start = time.perf_counter()
    for _ in range(CALLS):
        x = model.layer(0, x) + 1
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / CALLS * 1e6


def main(folder: Path, tactic: str = "auto") -> None:
    for flags in ["cuda"], ["cuda", "--no-cuda-ipc"], ["cuda", "--direct", "all"], ["cpu"]:
        daemon = Daemon("--model", folder, "--tactic", tactic, "--device", *flags)
        with daemon, moed.connect(daemon.socket) as client:
            model = client.model()
            check_stream_order(model)
            check_graph(model)
            print(f"daemon on {' '.join(flags)}: right; {microseconds_per_call(model):.0f} us a call", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(synth(Path(scratch)), *sys.argv[1:])
