"""Folders and caches as downloads and tools leave them, and what a user is told about those that are not served."""

import json
import os
import subprocess

import pytest
from exported import ATTENTION, BLOCK, make, save


def moectl(*words, **environment):
    done = subprocess.run([os.environ["MOECTL"], *words], capture_output=True, text=True, env=os.environ | environment)
    return done.returncode, done.stdout, done.stderr


def identity(folder):
    status, output, message = moectl("inspect", "--json", folder)
    assert status == 0, message
    return json.loads(output)["layers"][0]["identity"]


def refusal(*words):
    status, _, message = moectl("inspect", *words)
    assert status == 1
    return message


def write_shards(folder, model, files, index):
    model.save(folder)
    (folder / "model.safetensors").unlink()
    for name, tensors in files.items():
        save(folder / name, tensors)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


# ---- The index ----


@pytest.mark.parametrize("overlay", ["a.safetensors", "z.safetensors"])
def test_the_index_decides_between_two_copies(overlay, tmp_path):
    model = make()
    newer = {name: 2 * model.stored[name] for name in (f"{BLOCK}.gate.weight", f"{ATTENTION}.weight")}
    index = dict.fromkeys(model.stored, "m.safetensors") | dict.fromkeys(newer, overlay)
    folder = write_shards(tmp_path / "overlaid", model, {"m.safetensors": model.stored, overlay: newer}, index)

    model.stored |= newer
    assert identity(folder) == identity(model.save(tmp_path / "merged"))
    kept = [json.loads(line) for line in moectl("decode", folder)[1].splitlines()]
    assert {entry["name"] for entry in kept if entry["file"].endswith(overlay)} == newer.keys()


def test_a_stale_index_matters_only_within_a_block(tmp_path):
    model = make()
    files, index = {"m.safetensors": model.stored}, dict.fromkeys(model.stored, "m.safetensors")
    folder = write_shards(tmp_path / "stale", model, files, index | {"mtp.norm.weight": "m.safetensors"})
    assert identity(folder) == identity(model.save(tmp_path / "clean"))

    write_shards(folder, model, files, index | {f"{BLOCK}.gate.bias": "m.safetensors"})
    assert f"lacks tensor {BLOCK}.gate.bias" in refusal(folder)


def test_the_config_may_name_the_weights(tmp_path):
    model = make()
    want = identity(model.save(tmp_path))
    model.config["transformers_weights"] = "own.safetensors"
    (model.save(tmp_path) / "model.safetensors").rename(tmp_path / "own.safetensors")
    assert identity(tmp_path) == want


# ---- The hub's cache ----


def snapshot(cache, digit, age, ref=None, weights=True):
    repository = cache / "models--org--name"
    folder = make().save(repository / "snapshots" / (digit * 40))
    if not weights:
        (folder / "model.safetensors").unlink()
    if ref:
        (repository / "refs" / ref).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / ref).write_text(folder.name)
    os.utime(folder, (1e9 - age, 1e9 - age))
    return folder


def test_the_newest_complete_snapshot_stands_in_for_one_without_weights(tmp_path):
    snapshot(tmp_path, "a", age=5)
    complete = snapshot(tmp_path, "b", age=4)
    write_shards(snapshot(tmp_path, "c", age=3), make(), {}, {"a": "absent.safetensors"})
    snapshot(tmp_path, "d", age=2, ref="pr/1")
    newest = snapshot(tmp_path, "e", age=1, ref="main", weights=False)

    _, path, message = moectl("inspect", "--path", "org/name", HF_HUB_CACHE=str(tmp_path))
    assert path == f"{complete}\n" and f"newest complete one is used: {complete.name}" in message
    assert moectl("inspect", "--path", f"org/name@{newest.name}", HF_HUB_CACHE=str(tmp_path)) == (0, f"{newest}\n", "")


@pytest.mark.parametrize("root", ["$SCRATCH/hub", "${SCRATCH}/hub"])
def test_variables_in_the_cache_s_path_are_expanded(root, tmp_path):
    folder = snapshot(tmp_path / "hub", "a", age=0, ref="main")
    assert moectl("inspect", "--path", "org/name", HF_HUB_CACHE=root, SCRATCH=str(tmp_path))[1] == f"{folder}\n"


# ---- Messages ----


@pytest.mark.parametrize(
    ("config", "cause", "advice"),
    [
        ({"model_type": "llama"}, '"llama" is a dense model', "run this model without it"),
        ({"model_type": "llava", "text_config": {"model_type": "qwen3"}}, '"qwen3" is a dense', "without it"),
        ({"model_type": "gemma4", "num_hidden_layers": 2}, "the model is dense", "run this model without it"),
        ({"model_type": "novel", "n_experts": 8}, '"novel" is not served', "page on models"),
    ],
)
def test_a_model_that_is_not_served_gets_the_cause(config, cause, advice, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    message = refusal(tmp_path)
    assert cause in message and advice in message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"quantization": {"bits": 4, "group_size": 64}}, "MLX"),
        ({"quantization_config": {"bits": 4, "group_size": 64, "mode": "affine"}}, "MLX"),
        ({"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}, "bitsandbytes"),
        ({"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
    ],
)
def test_a_format_that_is_not_served_gets_the_cause(keys, cause, tmp_path):
    model = make()
    model.config |= keys
    message = refusal(model.save(tmp_path))
    assert cause in message and "download the original model" in message


@pytest.mark.parametrize(
    ("key", "cause"), [("use_dora", "merge this adapter"), ("novelty", "unknown to moed, and could change the result")]
)
def test_an_adapter_s_option_gets_the_cause(key, cause, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", key: True}))
    message = refusal("--adapter", tmp_path, make().save(tmp_path / "model"))
    assert f"{key} is true" in message and cause in message
