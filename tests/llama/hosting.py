"""Runs the llama.cpp that Meson names in the environment on the small models, with and without moed."""

import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llama_server import Server, ready, started
from programs import MOECTL, run

LLAMA_BIN, LLAMA_SOURCE = Path(os.environ["LLAMA_BIN"]), Path(os.environ["LLAMA_SOURCE"])
API = int(re.findall(r"API_VERSION (\d+)", (LLAMA_SOURCE / "ggml/src/ggml-backend-impl.h").read_text())[0])

EXEC = [MOECTL, "exec", "--"]
VOCABULARY, PROMPT, GENERATED = 32, [(7 * i + 3) % 32 for i in range(21)], 3

# A cache of 16 bits would turn the last bits of a sum into larger differences. The prompt takes two batches.
SERVER_FLAGS = ["-t", 1, "-c", 128, "-np", 1, "-ub", 16, "-ctk", "f32", "-ctv", "f32", "-fa", "off"]


def server_command(model: Path, *flags: object, prefix: Sequence[str] = EXEC) -> list[object]:
    return [*prefix, LLAMA_BIN / "llama-server", "-m", model, *SERVER_FLAGS, *flags]


def bench_command(model: Path, *flags: object) -> list[object]:
    return [*EXEC, LLAMA_BIN / "llama-bench", "-m", model, "-t", 1, "-p", 8, "-n", 2, "-r", 1, *flags]


def completion() -> dict[str, object]:
    question = {"prompt": PROMPT, "n_predict": GENERATED, "n_probs": VOCABULARY}
    return question | {"temperature": 0, "ignore_eos": True, "cache_prompt": False}


def logits(server: Server) -> NDArray[Any]:
    """Gives a row for the prompt and for each token after it. The server has subtracted a constant from each row."""
    steps = server.ask("/completion", completion())["completion_probabilities"]
    rows = [sorted((each["id"], each["logprob"]) for each in step["top_logprobs"]) for step in steps]
    found = np.array(rows)[:, :, 1]
    assert found.shape == (GENERATED, VOCABULARY) and np.isfinite(found).all()
    return found


def plain_logits(model: Path, *flags: object) -> NDArray[Any]:
    with ready(server_command(model, *flags, prefix=[])) as server:
        return logits(server)


def stats() -> Any:
    return json.loads(run(MOECTL, "stats", "--json"))


def tokens_of_each_layer() -> list[int]:
    return [layer["tokens"] for layer in stats()["models"][0]["layers"]]


def served_logits(model: Path, *flags: object, **options: Any) -> NDArray[Any]:
    """Checks too that every layer ran in the daemon."""
    with ready(server_command(model, *flags), **options) as server:
        before = tokens_of_each_layer()
        found = logits(server)
    assert min(np.subtract(tokens_of_each_layer(), before)) >= GENERATED
    return found


def refusal(command: Sequence[object], **options: Any) -> str:
    """Starts a server that must stop by itself, and gives its output."""
    with started(command, **options) as server:
        assert not server.wait_until_ready(), "llama-server is running"
        assert server.process.returncode == 1, server.log()
        return server.log()
