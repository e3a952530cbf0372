"""How GGUF files are found and read, and what is refused."""

import json
import os
import struct
from dataclasses import replace

import gguf
import numpy as np
import pytest

from check import check_layer, serve
from models import Tensor, Type, evaluate, experts_of, floats, inputs, qwen
from programs import MOECTL, MOED, relative, run, synth

MODEL = qwen(experts_of("Q8_0"), 64, 32, layers=2)
OTHER = qwen(experts_of("Q8_0"), 64, 32, layers=2, seed=1)
UP, DOWN, ROUTER = (f"blk.1.ffn_{name}.weight" for name in ("up_exps", "down_exps", "gate_inp"))
X = inputs(20, 64)
COMMIT = "c0" * 20


def inspect(name, **options):
    return json.loads(run(MOECTL, "inspect", "--json", name, **options))


def refusal(name, **options):
    return run(MOECTL, "inspect", name, status=1, **options)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    """What `moectl inspect` says of MODEL, with its fingerprints and identities."""
    return inspect(MODEL.write(tmp_path_factory.mktemp("plain") / "m.gguf"))["layers"]


def patch(path, after, skip, form, value):
    """Overwrites a number that lies `skip` bytes after some text."""
    data = bytearray(path.read_bytes())
    struct.pack_into(form, data, data.index(after.encode()) + len(after) + skip, value)
    path.write_bytes(data)


# ---- What is read ----


def test_the_container_does_not_change_a_layer(tmp_path, layers):
    tokenizer = {"tokenizer.ggml.tokens": [f"token {i}" for i in range(9000)], "tokenizer.chat_template": "x" * 70000}
    tokenizer["tokenizer.ggml.scores"] = [0.5] * 9000
    attention = {"blk.0.attn_q.weight": Tensor(Type.IQ2_XS, np.zeros((2, 74), "uint8")), "new": floats(np.ones(8))}
    attention["blk.0.ffn_norm.weight"] = floats(np.ones(64))
    full = MODEL.but(tokenizer, attention).write(tmp_path / "full.gguf")
    patch(full, "\0new", 12, "<I", 200)  # A type from the future does no harm outside the MoE blocks.
    older = MODEL.write(tmp_path / "older.gguf")
    patch(older, "GGUF", 0, "<I", 2)

    for path in [
        full,
        older,
        MODEL.write(tmp_path / "sha256-of-ollama"),
        MODEL.write(tmp_path / "aligned.gguf", alignment=4096),
        MODEL.write(tmp_path / "split.gguf", split_max_tensors=3),
        MODEL.write(tmp_path / "keys-first.gguf", split_max_tensors=5, small_first_shard=True),
        MODEL.but({"split.count": 0, "split.no": 0}).write(tmp_path / "merged.gguf"),
        MODEL.but({".expert_used_count": [2, 2], ".expert_group_count": 0}).write(tmp_path / "arrays.gguf"),
    ]:
        assert inspect(path)["layers"] == layers, path


def test_the_fingerprint_is_as_the_protocol_defines_it(layers):
    names = sorted(name for name in MODEL.tensors if name.startswith("blk.1."))
    tensors = [MODEL.tensors[name] for name in names]
    stream = b"".join(
        f"{name.removeprefix('blk.1.')}\0{tensor.type.name}\0{list(tensor.values().shape)}\0".encode()
        for name, tensor in zip(names, tensors, strict=True)
    )
    for i in range(64):
        data = tensors[i * 1000003 % len(tensors)].data.tobytes()
        stream += data[(i + 1) * 0x9E3779B97F4A7C15 % 2**64 % len(data) :][:32]
    value = 0xCBF29CE484222325
    for byte in stream:
        value = (value ^ byte) * 0x100000001B3 % 2**64
    assert layers[1]["fingerprint"] == f"{value:016x}"


def test_the_identity_covers_each_expert_and_the_rules(tmp_path, layers):
    changed = [MODEL.but({".expert_used_count": 3}), MODEL.but({".expert_weights_norm": False})]
    for name in (UP, DOWN):
        for expert in range(4):
            data = MODEL.tensors[name].data.copy()
            data[expert] = OTHER.tensors[name].data[expert]
            changed.append(MODEL.but(tensors={name: Tensor(Type.Q8_0, data)}))
    identities = {inspect(model.write(tmp_path / "m.gguf"))["layers"][1]["identity"] for model in changed}
    assert len(identities | {layers[1]["identity"]}) == len(changed) + 1


def test_dense_layers_and_those_for_multi_token_prediction_are_left_out(tmp_path):
    model = qwen(experts_of("F16"), 64, 32, layers=4)
    first = {name: None for name in model.tensors if name.startswith("blk.0.")}
    model = model.but({".nextn_predict_layers": 1}, first | {"blk.0.ffn_up.weight": floats(np.ones((8, 64)))})
    assert [layer["layer"] for layer in inspect(model.write(tmp_path / "m.gguf"))["layers"]] == [1, 2]


# ---- What is refused ----


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b"GG", "is cut short"),
        (bytes(4096), "starts with zeros"),
        (b"\n<!DOCTYPE html><title>401</title>", "is a web page, not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
        (b"Entry not found", "is not a GGUF file"),
    ],
)
def test_a_failed_download_is_named(tmp_path, contents, cause):
    (tmp_path / "m.gguf").write_bytes(contents)
    assert f"m.gguf {cause}" in refusal(tmp_path / "m.gguf")


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    path = MODEL.write(tmp_path / "m.gguf")
    for size in (path.stat().st_size - 1, 2000, *range(700, 0, -53)):
        os.truncate(path, size)
        assert "m.gguf is cut short" in refusal(path)


def test_a_big_endian_file_is_refused(tmp_path):
    path = qwen(experts_of("F32"), 64, 32).write(tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)
    assert "is big-endian" in refusal(path)


# After a tensor's name come its rank (4 bytes), three lengths (8 each), its type (4) and its offset (8).
@pytest.mark.parametrize(
    ("after", "skip", "form", "value", "cause"),
    [
        ("GGUF", 0, "<I", 1, "is GGUF version 1, but only versions 2 and 3 are read"),
        ("GGUF", 0, "<I", 4, "is GGUF version 4"),
        ("GGUF", 4, "<Q", 2**40, "tensors, and the limit is 65536"),
        ("GGUF", 12, "<Q", 2**63, "keys, and the limit is 1024"),
        ("GGUF", 20, "<Q", 300, "the name of a key is over the limit of 255 bytes"),
        ("GGUF", 20, "<Q", 2**64 - 1, "its header runs past the end"),
        ("block_count", 0, "<I", 13, "key qwen3moe.block_count has the unknown type 13"),
        ("a.list", 4, "<I", 9, "key a.list is an array of arrays"),
        ("a.list", 8, "<Q", 2**62, "its header runs past the end"),
        ("a.lis", 0, "<c", b"p", "key a.lisp is listed twice"),
        ("general.alignment", 4, "<I", 48, "general.alignment must be a power of two"),
        (UP, 0, "<I", 5, f"tensor {UP} has 5 axes"),
        (UP, 4, "<Q", 48, f"tensor {UP} has rows of 48 weights, but a block of Q8_0 holds 32"),
        (UP, 12, "<Q", 2**62, f"tensor {UP} has the impossible shape"),
        (UP, 28, "<I", 200, f"tensor {UP} is type 200, which is not served; choose another file"),
        (UP, 32, "<Q", 8, f"tensor {UP} is misaligned"),
        (UP, 32, "<Q", 32, f"and {UP} overlap"),
        (UP, 32, "<Q", 2**64 - 32, f"but tensor {UP} ends at"),
        (UP, 4 - len(UP), "<c", b"0", "tensor blk.0.ffn_up_exps.weight is listed twice"),
    ],
)
def test_a_damaged_header_is_refused(tmp_path, after, skip, form, value, cause):
    path = MODEL.but({"a.list": [1, 2], "a.lisp": 1}).write(tmp_path / "m.gguf", alignment=32)
    patch(path, after, skip, form, value)
    message = refusal(path)
    assert str(path) in message and cause in message


def test_a_header_has_a_limit(tmp_path):
    path = MODEL.but({"a.list": [1, 2]}).write(tmp_path / "m.gguf")
    patch(path, "a.list", 8, "<Q", 2**27)
    os.truncate(path, 2**30)
    assert "has a header of over 268435456 bytes" in refusal(path)


NO_EXPERTS = {name: None for name in MODEL.tensors} | {"blk.0.ffn_up.weight": floats(np.ones((8, 64)))}
UNSERVED = Tensor(Type.NVFP4, np.zeros((4, 32, 36), "uint8"))
DEEPSEEK4 = replace(MODEL, architecture="deepseek4")


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (MODEL.but({"general.type": "adapter"}), "holds a LoRA adapter, not a model"),
        (MODEL.but({"general.type": "imatrix"}), "holds an importance matrix"),
        (replace(MODEL, architecture="clip"), "holds a multimodal projector (mmproj)"),
        (replace(MODEL, architecture="grok"), 'the architecture "grok" is not served'),
        (replace(MODEL, architecture="qwen3").but(tensors=NO_EXPERTS), "this qwen3 model is dense"),
        (replace(MODEL, architecture="llama").but(tensors=NO_EXPERTS), "this llama model is dense"),
        (MODEL.but({"prism.hadamard.version": 1}), "its weights expect rotated inputs"),
        (MODEL.but({".block_count": None}), "qwen3moe.block_count is missing"),
        (MODEL.but({".expert_count": "four"}), 'qwen3moe.expert_count is "four", but must be an integer'),
        (MODEL.but({".expert_count": 8}), "has shape [4, 64], but the model's header implies [8, 64]"),
        (MODEL.but({".expert_used_count": -1}), "qwen3moe.expert_used_count is -1, but must be an integer from 1"),
        (MODEL.but({".expert_used_count": 5}), "expert_used_count is 5, but there are only 4 experts"),
        (MODEL.but({".expert_used_count": [2, 3]}), "but must be the same for every MoE layer"),
        (MODEL.but({".expert_gating_func": 9}), "expert_gating_func is 9, but is served only as 1 (softmax)"),
        (DEEPSEEK4.but({".swiglu_clamp_exp": [7.0]}), "but must give each layer a number"),
        (DEEPSEEK4.but({".swiglu_clamp_exp": 7.0, ".swiglu_clamp_shexp": -1.0}), "swiglu_clamp_shexp is -1"),
        (MODEL.but(tensors={UP: UNSERVED}), f"tensor {UP} is NVFP4, which is not served; choose another file"),
        (MODEL.but(tensors={ROUTER: Tensor(Type.I32, np.ones((4, 64), "int32"))}), "is I32, which is not served"),
        (MODEL.but(tensors={UP: None}), f"tensor {UP} is missing"),
        (MODEL.but(tensors={ROUTER: None}), f"tensor {ROUTER} is missing"),
        (MODEL.but(tensors={DOWN: None}), "layer 1 has a router but no tensor ffn_down_exps.weight"),
        (MODEL.but(tensors={UP: MODEL.tensors[DOWN]}), f"tensor {UP} has shape [4, 64, 32]"),
        (MODEL.but(tensors={"blk.1.ffn_up_exps.scale": floats(np.ones(4))}), "ffn_up_exps.scale is not expected"),
        (MODEL.but(tensors={"blk.1.exp_probs_b.bias": floats(np.ones(4))}), "exp_probs_b.bias is not expected"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_cannot_be_served_is_refused(tmp_path, model, cause):
    message = refusal(model.write(tmp_path / "m.gguf"))
    assert str(tmp_path / "m.gguf") in message and cause in message


def test_the_parts_must_be_those_of_one_split(tmp_path):
    first = MODEL.write(tmp_path / "m.gguf", split_max_tensors=3)
    second, third = (tmp_path / f"m-0000{number}-of-00003.gguf" for number in (2, 3))
    assert f"is part 2 of 3; name the first part, {first.name}" in refusal(second)

    (tmp_path / "renamed.gguf").symlink_to(first)
    assert "is part 1 of 3, so its name must end in -00001-of-00003.gguf" in refusal(tmp_path / "renamed.gguf")

    larger = MODEL.but(tensors={"output.weight": floats(np.ones(8))})
    larger.write(tmp_path / "larger/m.gguf", split_max_tensors=3)
    (tmp_path / "larger" / third.name).replace(third)
    assert f"{third} is part of a model of 9 tensors, but the first part is of one with 8" in refusal(first)

    patch(third, "split.tensors.count", 4, "<i", 8)
    assert "says that the parts hold 8 tensors, but they hold more" in refusal(first)

    third.replace(second)
    assert f"{second} should be part 2 of 3, but says that it is part 3 of 3" in refusal(first)

    second.unlink()
    assert f"part 2 of 3 was not downloaded: {second} is missing" in refusal(first)


def test_an_adapter_in_gguf_is_refused(tmp_path):
    path = MODEL.write(tmp_path / "m.gguf")
    assert "is a GGUF file; name the PEFT folder" in run(MOECTL, "inspect", "--adapter", path, path, status=1)


# ---- Folders and hub ids ----


def test_a_folder_stands_for_its_only_model(tmp_path, layers):
    replace(MODEL, architecture="clip").write(tmp_path / "mmproj-F16.gguf")
    assert "holds a multimodal projector" in refusal(tmp_path)

    first = MODEL.write(tmp_path / "Q8_0/m.gguf", split_max_tensors=3)
    (tmp_path / "config.json").write_text("{}")
    assert inspect(tmp_path)["folder"] == str(first) and inspect(tmp_path)["layers"] == layers

    OTHER.write(tmp_path / "other.gguf")
    assert f"has 2 GGUF models; name one of Q8_0/{first.name}, other.gguf" in refusal(tmp_path)


def test_safetensors_win_over_a_gguf_beside_them(tmp_path):
    MODEL.write(synth(tmp_path, "tiny") / "m.gguf")
    assert inspect(tmp_path)["family"] == "qwen3_moe"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """A cache with one repository, whose files are links to blobs, as the hub's are."""
    repository = tmp_path / "hub/models--org--repo"
    snapshot = repository / "snapshots" / COMMIT
    MODEL.write(snapshot / "Q8_0/m-Q8_0.gguf", split_max_tensors=3)
    for name in ("m-BF16.gguf", "m.F16.gguf", "mmproj-F16.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"):
        OTHER.write(snapshot / name)
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir()
    (repository / "refs/main").write_text(COMMIT)
    for i, path in enumerate(sorted(snapshot.rglob("*.gguf"))):
        path.symlink_to(os.path.relpath(path.replace(repository / f"blobs/{i}"), path.parent))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.delenv("LLAMA_CACHE", raising=False)
    return snapshot


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("org/repo:q8_0", "Q8_0/m-Q8_0-00001-of-00003.gguf"),
        ("org/repo/Q8_0/m-Q8_0-00001-of-00003.gguf", "Q8_0/m-Q8_0-00001-of-00003.gguf"),
        ("org/repo:F16", "m.F16.gguf"),
        ("org/repo:UD-Q4_K_M@main", "m-UD-Q4_K_M.gguf"),
        (f"org/repo/m-BF16.gguf@{COMMIT}", "m-BF16.gguf"),
    ],
)
def test_a_hub_id_names_a_file(cache, name, file):
    assert inspect(name)["folder"] == str(cache / file)


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("org/repo", "has 5 GGUF models; name one of Q8_0/m-Q8_0-00001-of-00003.gguf, m-BF16.gguf,"),
        ("org/repo:Q4_K_M", "has 2 GGUF models tagged Q4_K_M; name one of m-Q4_K_M.gguf, m-UD-Q4_K_M.gguf"),
        ("org/repo:Q4_K", "has no GGUF model tagged Q4_K, only Q8_0/"),
        ("org/repo:Q6_K", "run `hf download org/repo --include '*Q6_K*'`"),
        ("org/repo/x.gguf", "run `hf download org/repo x.gguf`"),
        ("org/none/x-00001-of-00002.gguf@v2", "run `hf download org/none --include 'x-*' --revision v2`"),
        ("models/x.gguf", "models/x.gguf is missing"),
    ],
)
def test_a_hub_id_that_fits_no_one_file_is_explained(cache, name, cause):
    assert cause in refusal(name)


def test_the_cache_of_llama_cpp_is_searched_too(cache, tmp_path, layers):
    moved = os.environ | {"HF_HUB_CACHE": str(tmp_path / "none"), "LLAMA_CACHE": str(tmp_path / "hub")}
    assert inspect("org/repo:Q8_0", env=moved)["layers"] == layers


# ---- The daemon ----


def test_models_are_named_after_their_files(cache, tmp_path):
    split = MODEL.write(tmp_path / "big-Q8_0.gguf", split_max_tensors=3)
    (tmp_path / "conf").write_text(f"model = {split.name}\nmodel = org/repo/m-BF16.gguf\n")
    assert "2 " in run(MOED, "--config", tmp_path / "conf", "--check-config")
    with serve(None, split, "--device", "cpu", "--activations", "exact") as daemon:
        for name in ("org/repo:Q8_0", "org/repo/m-BF16.gguf", MODEL.write(tmp_path / "v1.5.gguf")):
            daemon.ctl("load", name)
        models = json.loads(daemon.ctl("models", "--json"))["models"]
        assert {model["name"] for model in models} == {"big-Q8_0", "repo:Q8_0", "m-BF16", "v1.5"}
        assert {model["family"] for model in models} == {"gguf:qwen3moe"}
        assert check_layer(daemon, 1, evaluate(MODEL, X, 1), ["--model", "repo:Q8_0"]) < 1e-4


def test_a_file_that_only_the_client_sees_is_explained(tmp_path):
    path = MODEL.write(tmp_path / "m.gguf")
    with serve(None, path, "--device", "cpu") as daemon:
        message = run(*daemon.moectl, "load", "/proc/self/cwd/m.gguf", status=1, cwd=tmp_path)
        (tmp_path / "empty").mkdir()
        for visible_to_both_or_neither in (tmp_path / "empty", tmp_path / "absent.gguf"):
            assert "its own user" not in run(*daemon.moectl, "load", visible_to_both_or_neither, status=1)
    assert "m.gguf is missing; the daemon opens it as its own user" in message


@pytest.mark.parametrize("by_folder", [False, True])
def test_a_reload_notices_a_change_to_any_part(tmp_path, by_folder):
    first = MODEL.write(tmp_path / "old/m.gguf", split_max_tensors=4)
    OTHER.write(tmp_path / "new/m.gguf", split_max_tensors=4)
    with serve(None, first.parent if by_folder else first, "--device", "cpu", "--activations", "exact") as daemon:
        assert "as they were" in daemon.ctl("reload")
        (tmp_path / "new/m-00002-of-00002.gguf").replace(tmp_path / "old/m-00002-of-00002.gguf")
        assert "as they were" not in daemon.ctl("reload")
        assert check_layer(daemon, 1, evaluate(OTHER, X, 1), []) < 1e-4


@pytest.mark.parametrize(("kind", "rounds"), [("Q4_K", True), ("F16", False)])
def test_activations_are_rounded_by_default_if_the_weights_are(tmp_path, kind, rounds):
    model = qwen(experts_of(kind), 256, 256)
    path, want = model.write(tmp_path / "m.gguf"), evaluate(model, inputs(20, 256))
    outputs = {}
    for mode in ("", "auto", "exact", "quantized"):
        with serve(None, path, "--device", "cpu", *(["--activations", mode] if mode else [])) as daemon:
            assert check_layer(daemon, 0, want, []) < (2e-2 if rounds and mode != "exact" else 1e-4)
            outputs[mode] = daemon.run(0, {"input": want["input"].astype("float32")})["output"]
    assert np.array_equal(outputs[""], outputs["auto"]) and np.array_equal(outputs["auto"], outputs["quantized"])
    assert (relative(outputs["auto"], outputs["exact"]) > 0) == rounds
