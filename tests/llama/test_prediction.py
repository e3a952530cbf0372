"""The daemon does not serve layers for multi-token prediction, so llama.cpp must skip their experts or keep them."""

import numpy as np
import pytest

import files
from hosting import API, bench_command, plain_logits, refusal, served_logits, server_command, tokens_of_each_layer
from llama_server import ready
from programs import MOECTL, run, serving

# A llama.cpp of API 2 drafts only with Qwen3.5, and takes such a layer of DeepSeek for one of the model's own.
DRAFTING = ["qwen3_5_moe"] + ["glm4_moe", "deepseek_v3"] * (API >= 3)
DRAFT_FLAGS = ["--spec-type", "draft-mtp", "--spec-draft-p-min", 0]
QUESTION = {"prompt": [1, 2, 3], "n_predict": 8, "temperature": 0, "ignore_eos": True}


@pytest.fixture
def extended(gguf, tmp_path):
    def write(case, **options):
        return files.write(tmp_path / "mtp.gguf", *files.with_prediction_layer(files.read(gguf(case, **options))))

    return write


@pytest.mark.parametrize("case", sorted({"glm4_moe", *DRAFTING}))
def test_a_layer_that_is_not_used(gguf, extended, socket, case):
    path = extended(case)
    with serving(socket, "--model", path):
        assert np.allclose(served_logits(path), plain_logits(gguf(case)), rtol=0, atol=1e-5)


def test_a_layer_of_which_llama_cpp_loads_a_part(gguf, extended, socket):
    """It skips the layer's down matrices, but loads merged gate and up matrices all the same."""
    path = extended("qwen3_5_moe", fuse_gate_up_exps=True)
    with serving(socket, "--model", path):
        assert np.allclose(served_logits(path), plain_logits(gguf("qwen3_5_moe")), rtol=0, atol=1e-5)
        run(*bench_command(path))


def drafted(command, **options):
    with ready(command, **options) as server:
        answer = server.ask("/completion", QUESTION)
    assert answer["timings"]["draft_n"] > 0
    return answer["content"], answer["timings"]["draft_n"], answer["timings"]["draft_n_accepted"]


@pytest.mark.parametrize("case", DRAFTING)
def test_a_layer_that_drafts_tokens(extended, socket, gpu, case):
    path = extended(case)
    expected = drafted(server_command(path, *DRAFT_FLAGS, prefix=[]))
    with serving(socket, "--model", path):
        assert drafted(server_command(path, *DRAFT_FLAGS)) == expected
        assert min(tokens_of_each_layer()) > 0
        assert drafted(server_command(path, *DRAFT_FLAGS, "--device", "STAND_IN", "-ngl", 99), cwd=gpu) == expected


def test_beside_a_longer_model_the_model_must_be_named(gguf, extended, socket):
    path = extended("qwen3_5_moe")
    with serving(socket, "--model", f"m={path}", "--model", f"longer={gguf('nemotron_h')}"):
        assert "m: has no layer 2; if that is for multi-token" in refusal(server_command(path, *DRAFT_FLAGS))
        drafted(server_command(path, *DRAFT_FLAGS, prefix=[MOECTL, "exec", "--model", "m", "--"]))
