"""A llama.cpp that cannot use the daemon, or would get other results from it, stops and names the cause."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import files
from convert import CASES_FOLDER
from hosting import API, EXEC, LLAMA_SOURCE, bench_command, logits, plain_logits, refusal, server_command
from llama_server import ready
from programs import BUILD, MOECTL, ROOT, run, serving
from source import RELEASES, source

BACKEND = BUILD / "client/libggml-moed.so"


# ---- Other experts ----


@pytest.mark.parametrize(
    "case, tensor, index",
    [
        ("mixtral_sharded", "blk.1.ffn_gate_exps.weight", 0),
        ("mixtral_sharded", "blk.1.ffn_down_exps.weight", 7),
        ("gemma4", "blk.1.ffn_gate_up_exps.weight", np.s_[3, :32]),
        ("gemma4", "blk.1.ffn_gate_up_exps.weight", np.s_[3, 32:]),
        ("gemma4", "blk.1.ffn_down_exps.scale", 5),
        ("gpt_oss", "blk.1.ffn_up_exps.bias", np.s_[6, 17]),
    ],
    ids=str,
)
def test_a_change_to_one_expert(gguf, socket, tmp_path, case, tensor, index):
    keys, tensors = files.read(gguf(case))
    tensors[tensor][index] += 0.25
    with serving(socket, "--model", f"m={gguf(case)}"):
        assert "m: has other experts in layer 1" in refusal(server_command(files.write(tmp_path / "f", keys, tensors)))


def test_the_same_weights_in_another_type(gguf, model, socket):
    with serving(socket, "--model", model):
        assert "has other experts in layer" in refusal(server_command(gguf("mixtral_sharded", "bf16")))


def test_the_safetensors_original(model, socket):
    with serving(socket, "--model", CASES_FOLDER / "mixtral_sharded/model"):
        assert "was not loaded from a GGUF file" in refusal(server_command(model))


def test_a_daemon_with_only_some_layers(model, socket):
    with serving(socket, "--model", model, "--layers", 0):
        assert "has no layer 1" in refusal(server_command(model))


def test_the_digest_chooses_among_models_unless_one_is_named(gguf, model, socket):
    with serving(socket, "--model", f"a={gguf('granitemoe')}", "--model", f"b={model}"):
        with ready(server_command(model)) as server:
            assert np.allclose(logits(server), plain_logits(model), rtol=0, atol=1e-5)
            assert "as its model b" in server.log()
        named = [MOECTL, "exec", "--model", "a", "--"]
        assert "(a: has other experts" in refusal(server_command(model, prefix=named))


# ---- Other arithmetic ----


def test_the_same_experts_with_the_weights_in_another_place(gguf, socket, tmp_path):
    keys, tensors = files.read(gguf("llama4"))
    keys = files.as_architecture(keys, "llama")
    tensors = {name: array for name, array in tensors.items() if "shexp" not in name}
    with serving(socket, "--model", files.write(tmp_path / "m.gguf", keys, tensors)):
        output = refusal(server_command(gguf("llama4")))
    assert re.search("llama.cpp computes SwiGLU .* weighted inputs, but the daemon .* weighted outputs", output)


def test_the_same_experts_with_another_clamp(gguf, socket, tmp_path):
    keys, tensors = files.read(gguf("gpt_oss"))
    keys |= {"gpt-oss.swiglu_clamp_exp": [5.0, 5.0]}
    with serving(socket, "--model", files.write(tmp_path / "m.gguf", keys, tensors)):
        output = refusal(server_command(gguf("gpt_oss")))
    assert re.search(r"llama.cpp computes SwiGLU .* limit 7\).* but the daemon .* limit 5\)", output)


def adapter(path, tensor, columns, rows, experts=()):
    keys = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    shapes = {"lora_a": (*experts, 4, columns), "lora_b": (*experts, rows, 4)}
    random = np.random.default_rng(0)
    tensors = {f"{tensor}.{name}": random.normal(0, 0.1, shape).astype("float32") for name, shape in shapes.items()}
    return files.write(path, keys | {"adapter.lora.alpha": 4.0}, tensors)


def test_a_lora_adapter_on_the_experts(model, socket, tmp_path):
    lora = adapter(tmp_path / "lora.gguf", "blk.1.ffn_up_exps.weight", 64, 32, experts=[8])
    with serving(socket, "--model", model):
        assert "LoRA adapters to experts" in refusal(server_command(model, "--lora", lora))


def test_a_lora_adapter_on_attention_is_no_obstacle(model, socket, tmp_path):
    lora = adapter(tmp_path / "lora.gguf", "blk.0.attn_v.weight", 64, 8)
    with serving(socket, "--model", model), ready(server_command(model, "--lora", lora)) as server:
        assert np.allclose(logits(server), plain_logits(model, "--lora", lora), rtol=0, atol=1e-5)


# ---- Experts that would stay in llama.cpp ----


def test_a_dense_model(model, socket, tmp_path):
    dense = files.write(tmp_path / "dense.gguf", *files.as_dense(files.read(model)))
    with serving(socket, "--model", model):
        assert "has given moed no experts" in refusal(server_command(dense))


@pytest.mark.parametrize("on_gpu, message", [(99, "has given moed no experts"), (2, "keeps for itself")])
def test_llama_bench_on_a_gpu_needs_the_option_that_it_names(model, socket, gpu, on_gpu, message):
    with serving(socket, "--model", model):
        output = run(*bench_command(model, "-ngl", on_gpu), status=1, cwd=gpu)
        assert message in output
        run(*bench_command(model, "-ngl", on_gpu, "-ot", re.findall("-ot '(.*)'", output)[0]), cwd=gpu)


def test_other_tensors_than_experts(model, socket):
    with serving(socket, "--model", model):
        output = refusal(server_command(model, "-ot", "0.ffn_norm=MOED", "--fit", "off"))
    assert "gave moed blk.0.ffn_norm.weight" in output


def test_a_back_end_that_is_missing(model, socket, monkeypatch):
    """A wrapper hides the program's name from moectl, so here llama.cpp has to stop by itself."""
    monkeypatch.setenv("GGML_BACKEND_PATH", f"/nowhere/{BACKEND.name}")
    with serving(socket, "--model", model):
        output = refusal(server_command(model, prefix=[*EXEC, "env"]))
    assert "-Dllama_cpp=" in output and "unknown buffer type" in output


def test_a_daemon_that_has_gone(model, socket, monkeypatch):
    monkeypatch.setenv("GGML_BACKEND_PATH", str(BACKEND))
    monkeypatch.setenv("MOED_RECONNECT_TIMEOUT", "0")
    assert str(socket) in refusal(server_command(model, "-ot", "exps=MOED", prefix=[]))


# ---- Another llama.cpp ----


def test_a_program_that_exports_no_ggml():
    """A static build of llama.cpp loads the back end in the same way."""
    script = f"import ctypes; ctypes.CDLL('{BACKEND}').ggml_backend_init()"
    assert "-DBUILD_SHARED_LIBS=ON" in run(sys.executable, "-c", script, status=1)


def refusal_of_a_build(model, socket, folder, headers, version):
    """llama-bench is the program that would carry on if the back end merely failed to load."""
    flags = ["-shared", "-fPIC", "-D_GNU_SOURCE", "-Werror", f'-DBUILT_FOR_GGML="{version}"']
    flags += [f"-I{each}" for each in (ROOT, ROOT / "client/include", *headers)]
    libraries = [BUILD / "common/libjson_files.a", BUILD / "common/libcommon.a", BUILD / "client/libmoe.so", "-ljson-c"]
    sources = sorted(ROOT.glob("client/ggml/*.c"))
    run("cc", *flags, *sources, *libraries, f"-Wl,-rpath,{BUILD / 'client'}", "-o", folder / BACKEND.name)
    with serving(socket, "--model", model):
        return run(*bench_command(model), status=1, env=os.environ | {"GGML_BACKEND_PATH": str(folder / BACKEND.name)})


def headers_of(llama_cpp):
    return [llama_cpp / "ggml/include", llama_cpp / "ggml/src"]


MAJOR = int(re.findall(r"GGML_VERSION_MAJOR (\d+)", (LLAMA_SOURCE / "ggml/CMakeLists.txt").read_text())[0])


def test_a_build_for_the_other_api(model, socket, tmp_path):
    other = source(next(api for api in RELEASES if api != API))
    assert "back-end API differs" in refusal_of_a_build(model, socket, tmp_path, headers_of(other), MAJOR)


def test_a_build_for_another_major_version(model, socket, tmp_path):
    assert "major version differs" in refusal_of_a_build(model, socket, tmp_path, headers_of(LLAMA_SOURCE), MAJOR + 1)


@pytest.mark.parametrize(
    "before, added, subject",
    [
        ("GGML_OP_MUL_MAT_ID,", "GGML_OP_NEW,", "numbering of operations"),
        ("int32_t flags;", "int64_t added;", "layout of tensors"),
        ("struct ggml_backend_buffer_i  iface;", "void *added;", "layout of back ends"),
        ("struct ggml_backend_buffer_type_i  iface;", "void *added;", "layout of back ends"),
    ],
)
def test_a_build_for_a_changed_ggml_of_the_same_version(model, socket, tmp_path, before, added, subject):
    for header in ("include/ggml.h", "include/ggml-alloc.h", "include/ggml-backend.h", "src/ggml-backend-impl.h"):
        text = (LLAMA_SOURCE / "ggml" / header).read_text()
        (tmp_path / os.path.basename(header)).write_text(text.replace(before, f"{added} {before}", 1))
    assert f"{subject} differs" in refusal_of_a_build(model, socket, tmp_path, [tmp_path], MAJOR)


def test_an_installed_moectl_finds_the_installed_back_end(model, socket, tmp_path, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--tags", "runtime", "--destdir", tmp_path)
    (moectl,), (backend,) = tmp_path.rglob("bin/moectl"), tmp_path.rglob(BACKEND.name)
    with serving(socket, "--model", model), ready(server_command(model, prefix=[moectl, "exec"])) as server:
        assert str(backend) in Path(f"/proc/{server.process.pid}/maps").read_text()
