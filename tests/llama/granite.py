"""Checks llama.cpp through moed on a published model, Granite 3.1 1B, as BF16 and as Q4_K_M.

Two servers must answer chat requests through one daemon, each must have shed the experts' memory, and the perplexity
must be that of llama.cpp alone. This downloads 3 GB, and writes 4 GB of GGUF files unless they exist."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from convert import import_converter
from hosting import EXEC, LLAMA_BIN, stats
from llama_server import Server, ready
from programs import serving
from source import CACHE, source

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CAPITALS = {"Japan": "Tokyo", "France": "Paris"}
TEXTS = ["CONTRIBUTING.md", "SECURITY.md"]  # of the pinned llama.cpp, which is newer than the model
MAX_PERPLEXITY_CHANGE = 0.005
MIN_SHARE_SHED = 0.9


def output_of(*words: object) -> str:
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert done.returncode == 0, done.stdout
    return done.stdout


def make_files(folder: Path) -> list[Path]:
    bf16, quantized, partial = folder / "granite-BF16.gguf", folder / "granite-Q4_K_M.gguf", folder / "partial"
    folder.mkdir(parents=True, exist_ok=True)
    if not bf16.exists():
        original = importlib.import_module("huggingface_hub").snapshot_download(MODEL)
        output_of(sys.executable, source() / "convert_hf_to_gguf.py", original, "--outtype=bf16", "--outfile", partial)
        partial.rename(bf16)
    if not quantized.exists():
        output_of(LLAMA_BIN / "llama-quantize", bf16, partial, "Q4_K_M")
        partial.rename(quantized)
    return [bf16, quantized]


def experts_mb(model: Path) -> float:
    tensors = import_converter("gguf").GGUFReader(model).tensors
    return sum(int(tensor.n_bytes) for tensor in tensors if "_exps." in tensor.name) / 1e6


def memory_mb(server: Server, key: str = "VmRSS") -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(rf"{key}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def chat(server: Server, country: str) -> None:
    question = {"role": "user", "content": f"What is the capital of {country}?"}
    answer = server.ask("/v1/chat/completions", {"messages": [question], "max_tokens": 24, "temperature": 0})
    assert CAPITALS[country] in answer["choices"][0]["message"]["content"], answer


def check_servers(model: Path) -> None:
    command = [LLAMA_BIN / "llama-server", "-m", model, "-c", 2048, "-t", 1]
    with ready(command) as plain:
        chat(plain, "Japan")
        alone = memory_mb(plain)

    # The second server maps the file, as llama.cpp does without moectl exec.
    mapping = os.environ | {"LLAMA_ARG_LOAD_MODE": "mmap", "LLAMA_ARG_MMAP": "1"}
    with ready([*EXEC, *command]) as first, ready([*EXEC, *command], env=mapping) as second:
        before = stats()["requests_completed"]
        with ThreadPoolExecutor() as pool:
            list(pool.map(chat, [first, second], CAPITALS))
        assert stats()["requests_completed"] > before

        print(f"{model.stem}: the experts are {experts_mb(model):.0f} MB, and a server alone has {alone:.0f} MB")
        for name, server in {"reads": first, "maps": second}.items():
            resident, peak = memory_mb(server), memory_mb(server, "VmHWM")
            print(f"  with moed, a server that {name} the file has {resident:.0f} MB, after a peak of {peak:.0f} MB")
            assert alone - resident > MIN_SHARE_SHED * experts_mb(model)


def check_perplexity(model: Path, text: Path) -> None:
    command = [LLAMA_BIN / "llama-perplexity", "-m", model, "-f", text, "-c", 512]
    outputs = [output_of(*prefix, *command) for prefix in ([], EXEC)]
    alone, served = (float(re.findall(r"PPL = ([\d.]+)", output)[0]) for output in outputs)
    (chunks,) = re.findall(r"over (\d+) chunks", outputs[0])
    print(f"  perplexity of {chunks} x 512 tokens: {alone} alone, {served} with moed ({served / alone - 1:+.2%})")
    assert "moed runs the experts" in outputs[1] and abs(served / alone - 1) < MAX_PERPLEXITY_CHANGE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=CACHE / "granite", help="where the GGUF files are kept")

    with tempfile.TemporaryDirectory() as scratch:
        socket, text = Path(scratch, "sock"), Path(scratch, "text")
        os.environ["MOED_SOCKET"] = str(socket)
        text.write_text("".join((source() / name).read_text() for name in TEXTS))
        for model in make_files(parser.parse_args().folder):
            with serving(socket, "--model", model, "--log-level", "warning"):
                check_servers(model)
                check_perplexity(model, text)


if __name__ == "__main__":
    main()
