#!/usr/bin/env python3
"""Several processes write text at once, on one copy of the experts.

moed --model ibm-granite/granite-3.1-1b-a400m-instruct &
client/examples/generate.py ibm-granite/granite-3.1-1b-a400m-instruct
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers

import moed

QUESTIONS = [
    "Why is the sky blue? Answer in one sentence.",
    "What is the capital of Japan?",
    "Write a Python function that reverses a string.",
    "Translate into French: The train leaves at eight.",
]


def answer(name: str, question: str) -> str:
    torch.set_num_threads(1)  # the daemon needs the cores more
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, clean_up_tokenization_spaces=False)
    model = moed.transformers.from_pretrained(name)
    chat = [{"role": "user", "content": question}]
    prompt: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=60, do_sample=False)
    return str(tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True))


def main(name: str) -> None:
    with ProcessPoolExecutor(len(QUESTIONS), multiprocessing.get_context("spawn")) as pool:
        answers = pool.map(answer, [name] * len(QUESTIONS), QUESTIONS)
    for question, text in zip(QUESTIONS, answers, strict=True):
        print(f"> {question}\n{text}\n")
    print(f"Clients in a batch, on average: {moed.connect().stats()['clients_per_batch']:.2f}")


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 and not sys.argv[1].startswith("-") else sys.exit(__doc__)
