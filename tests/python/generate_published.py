#!/usr/bin/env python3
"""Generate text from a published checkpoint in several processes through one daemon, and compare with transformers.

    PYTHONPATH=client/python/src MOED_BUILD=build tests/python/generate_published.py MODEL

CI does not run this. MODEL is a folder, or a hub id in the local cache, and must fit in memory in F32. Half-way
through, the daemon loads the same weights again, and the processes must carry on.
"""

from __future__ import annotations

import argparse
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers

import moed
from moed._native import path_of
from support import Daemon

QUESTIONS = [
    "Why is the sky blue? Answer in one sentence.",
    "What is the capital of Japan?",
    "Write a Python function that reverses a string.",
    "Translate into French: The train leaves at eight.",
]


def answer(model: Any, name: str, question: str, tokens: int) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": question}]
    prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**prompt, max_new_tokens=tokens, do_sample=False)
    return str(tokenizer.decode(output[0, prompt["input_ids"].shape[1] :]))


def plain_answers(name: str, questions: list[str], tokens: int) -> list[str]:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return [answer(model, name, question, tokens) for question in questions]


def served_answers(name: str, question: str, tokens: int, socket: Path, barrier: Any) -> tuple[str, str]:
    """Answers before and after the daemon loads the weights again."""
    torch.set_num_threads(1)
    model = moed.transformers.from_pretrained(name, socket=socket, dtype=torch.float32)
    if not all(layer.identity for layer in model.moed.layers.values()):
        raise RuntimeError("the daemon gave no identities")
    barrier.wait()
    before = answer(model, name, question, tokens)
    if barrier.wait() == 0:
        subprocess.run([path_of("moectl"), "--socket", socket, "load", f"{model.moed.name}={name}"], check=True)
    barrier.wait()
    return before, answer(model, name, question, tokens)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--processes", type=int, default=3, choices=range(1, len(QUESTIONS) + 1))
    parser.add_argument("--tokens", type=int, default=16)
    args = parser.parse_args()

    questions, spawn = QUESTIONS[: args.processes], multiprocessing.get_context("spawn")
    wanted = plain_answers(args.model, questions, args.tokens)
    with Daemon("--model", args.model) as daemon, spawn.Manager() as manager:
        barrier = manager.Barrier(len(questions), timeout=600)
        with ProcessPoolExecutor(len(questions), spawn) as pool:
            futures = [
                pool.submit(served_answers, args.model, q, args.tokens, daemon.socket, barrier) for q in questions
            ]
            answers = [future.result() for future in futures]
        stats = moed.connect(daemon.socket).stats()

    for question, want, got in zip(questions, wanted, answers, strict=True):
        print(f"> {question}\n  {want!r}\n  {'the same both times' if got == (want, want) else f'but moed gave {got}'}")
    print(f"{stats['requests_completed']} requests, {stats['clients_per_batch']:.2f} clients in a batch on average")
    return 0 if answers == [(want, want) for want in wanted] else 1


if __name__ == "__main__":
    sys.exit(main())
