"""The README's three commands on a published model. With moed and without, each gives plain transformers' answer."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import urllib.request

import huggingface_hub
import pytest
import transformers

from support import Daemon, eventually

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
SYSTEM, QUESTION, TOKENS = "Be helpful.", "Why is the sky blue?", 24
MESSAGES = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
SERVERS = {
    "vllm": f"vllm serve {MODEL} --dtype float32 --enforce-eager --max-model-len 128 --kv-cache-memory-bytes 128M",
    "transformers": f"transformers serve {MODEL} --dtype float32 --device cpu",
}


@pytest.fixture(scope="module")
def answer():
    folder = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    assert not hasattr(model, "moed")
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, do_sample=False, max_new_tokens=TOKENS)[0, prompt["input_ids"].shape[1] :]
    assert len(tokens) == TOKENS
    return tokenizer.decode(tokens)


@contextlib.contextmanager
def running(words):
    with subprocess.Popen(words, env=os.environ | {"HF_HUB_OFFLINE": "1"}, start_new_session=True) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


@contextlib.contextmanager
def server(name, prefix):
    """Yields a function that asks the question."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def is_up():
        assert process.poll() is None, f"{name} has exited"
        with contextlib.suppress(OSError):
            return opener.open(f"http://127.0.0.1:{port}/health")

    def ask():
        eventually(is_up, 900)
        body = json.dumps({"model": MODEL, "messages": MESSAGES, "temperature": 0, "max_tokens": TOKENS}).encode()
        url, headers = f"http://127.0.0.1:{port}/v1/chat/completions", {"Content-Type": "application/json"}
        return json.load(opener.open(urllib.request.Request(url, body, headers)))["choices"][0]["message"]["content"]

    with running([*prefix, *SERVERS[name].split(), "--host", "127.0.0.1", "--port", str(port)]) as process:
        yield ask


def lm_eval(folder, prefix):
    """The task is a local one, which asks the question."""
    (folder / "question.jsonl").write_text(json.dumps({"question": QUESTION, "answer": ""}))
    task = {"task": "question", "dataset_path": "json", "test_split": "test", "output_type": "generate_until"}
    task["dataset_kwargs"] = {"data_files": {"test": str(folder / "question.jsonl")}, "cache_dir": str(folder)}
    task |= {"doc_to_text": "question", "doc_to_target": "answer", "metric_list": [{"metric": "exact_match"}]}
    task["generation_kwargs"] = {"until": [], "do_sample": False, "max_gen_toks": TOKENS}
    (folder / "question.yaml").write_text(json.dumps(task))
    words = f"lm_eval --model hf --model_args pretrained={MODEL},dtype=float32 --device cpu --apply_chat_template"
    files = ["--tasks", folder / "question.yaml", "--log_samples", "--output_path", folder]
    return running([*prefix, *words.split(), "--system_instruction", SYSTEM, *files])


def answer_of_lm_eval(process, folder):
    assert process.wait() == 0
    (samples,) = folder.rglob("samples_*.jsonl")
    return json.loads(samples.read_text())["resps"][0][0]


def test_three_frontends_share_one_daemon(answer, tmp_path):
    with Daemon("--model", MODEL, "--direct", "cpu") as daemon:
        moectl = ["moectl", "--socket", daemon.socket]
        prefix = [*moectl, "exec", "--"]

        def busy_clients():
            clients = json.loads(subprocess.check_output([*moectl, "clients", "--json"]))["clients"]
            return {client["name"] for client in clients if client["tokens"]}

        with server("vllm", prefix) as ask_vllm, server("transformers", prefix) as ask_transformers:
            assert (ask_transformers(), ask_vllm()) == (answer, answer)
            with lm_eval(tmp_path, prefix) as process:
                eventually(lambda: process.poll() is not None or "lm_eval" in busy_clients(), 900)
                assert busy_clients() == {"vllm", "transformers", "lm_eval"}
                subprocess.run([*moectl, "clients"], check=True)
                assert answer_of_lm_eval(process, tmp_path) == answer


@pytest.mark.parametrize("name", SERVERS)
def test_a_server_without_moed(answer, name):
    with server(name, []) as ask:
        assert ask() == answer


def test_lm_eval_without_moed(answer, tmp_path):
    with lm_eval(tmp_path, []) as process:
        assert answer_of_lm_eval(process, tmp_path) == answer
