"""llama.cpp gives the same logits with and without moed."""

import numpy as np
import pytest

import files
from cases import CASES
from hosting import (
    API,
    GENERATED,
    bench_command,
    logits,
    plain_logits,
    served_logits,
    server_command,
    stats,
    tokens_of_each_layer,
)
from llama_server import ready
from programs import run, serving

# A llama.cpp of API 2 cannot run these even by itself.
NEED_API_3 = {"deepseek_v4_fp4", "mxfp4"}

EXACT = 1e-5
QUANTIZED = 1e-2  # Each side rounds the experts' inputs to 8 bits in its own way.
TOLERANCES = {"deepseek_v4_fp4": QUANTIZED, "mxfp4": QUANTIZED, "gemma4": 5e-4}  # ggml's GELU is a table of F16.


def difference(a, b):
    return np.abs(a - b).max()


@pytest.mark.parametrize("case", [case for case in CASES if API >= 3 or case not in NEED_API_3])
def test_every_architecture(gguf, socket, case):
    with serving(socket, "--model", gguf(case)):
        assert difference(served_logits(gguf(case)), plain_logits(gguf(case))) < TOLERANCES.get(case, EXACT)


def test_qwen2moe(gguf, socket, tmp_path):
    """Its case has dense layers too, which llama.cpp does not allow in this architecture."""
    path = files.write(tmp_path / "m.gguf", *files.with_only_layers(files.read(gguf("qwen2_moe")), [1, 5]))
    with serving(socket, "--model", path):
        assert difference(served_logits(path), plain_logits(path)) < EXACT


def test_the_comparison_would_notice_a_small_error_in_the_experts(model, tmp_path):
    keys, tensors = files.read(model)
    tensors["blk.1.ffn_down_exps.weight"] *= 1.01
    assert difference(plain_logits(files.write(tmp_path / "m.gguf", keys, tensors)), plain_logits(model)) > 10 * EXACT


@pytest.mark.parametrize("options", [{"fuse_gate_up_exps": True}, {"split_max_tensors": 7}], ids=["fused", "split"])
def test_other_layouts_of_a_file(gguf, socket, options):
    path = gguf("qwen3_next", **options)
    with serving(socket, "--model", path):
        assert difference(served_logits(path), plain_logits(gguf("qwen3_next"))) < EXACT


def test_quantized_experts(gguf, socket):
    path = gguf("granitemoe", "q8_0")
    with serving(socket, "--model", path):
        assert difference(served_logits(path), plain_logits(path)) < QUANTIZED


def test_bf16_experts(gguf, socket):
    """Both sides round x. Only llama.cpp rounds the activations between the products."""
    path = gguf("granitemoe", "bf16")
    with serving(socket, "--model", path):
        assert difference(served_logits(path), plain_logits(path)) < QUANTIZED


def test_each_block_is_one_call(model, socket):
    with serving(socket, "--model", model), ready(server_command(model, "-ub", 64)) as server:
        before = stats()["requests_completed"]
        logits(server)
        assert stats()["requests_completed"] - before == GENERATED * len(tokens_of_each_layer())


@pytest.mark.parametrize("case", ["gemma4", "gpt_oss", "llama4", "mixtral_sharded"])
def test_the_rest_of_the_model_on_a_gpu(gguf, socket, gpu, case):
    with serving(socket, "--model", gguf(case)):
        on_gpu = served_logits(gguf(case), "--device", "STAND_IN", "-ngl", 99, cwd=gpu)
        assert difference(on_gpu, plain_logits(gguf(case))) < TOLERANCES.get(case, EXACT)


@pytest.mark.parametrize(
    "flags", [["--cpu-moe"], ["--n-cpu-moe", 1], ["-ot", "exps=STAND_IN"], ["--fit", "on"], ["-ngl", 2]], ids=str
)
def test_no_option_of_placement_takes_the_experts_away(model, socket, gpu, flags):
    with serving(socket, "--model", model):
        assert difference(served_logits(model, "--device", "STAND_IN", *flags, cwd=gpu), plain_logits(model)) < EXACT


def test_llama_bench_takes_the_back_end_without_an_option(model, socket):
    """It also maps the file, which the server under moectl exec does not."""
    with serving(socket, "--model", model):
        run(*bench_command(model))
        assert min(tokens_of_each_layer()) > 0


def test_a_dense_draft_model_runs_beside_the_experts(model, socket, tmp_path):
    draft = files.write(tmp_path / "draft.gguf", *files.as_dense(files.read(model)))
    question = {"prompt": [1, 2, 3], "n_predict": 8, "temperature": 0, "ignore_eos": True}
    with ready(server_command(model, prefix=[])) as server:
        expected = server.ask("/completion", question)["content"]

    flags = ["--model-draft", draft, "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    with serving(socket, "--model", model), ready(server_command(model, *flags)) as server:
        answer = server.ask("/completion", question)
        assert answer["content"] == expected and answer["timings"]["draft_n"] > 0
        assert min(tokens_of_each_layer()) > 0
