"""Folders as downloads and tools leave them, and what a user is told about those that are not served."""

import json
import os
import subprocess

import pytest
from exported import ATTENTION, BLOCK, fp8, gptq, make, save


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


def test_a_stale_index_matters_only_for_what_could_change_a_block(tmp_path):
    model = make()
    files, index = {"m.safetensors": model.stored}, dict.fromkeys(model.stored, "m.safetensors")
    unread = ["mtp.norm.weight", f"{BLOCK}.experts.gate_up_proj", f"{BLOCK}.experts.0.up_proj.input_scale"]
    folder = write_shards(tmp_path / "stale", model, files, index | dict.fromkeys(unread, "m.safetensors"))
    assert identity(folder) == identity(model.save(tmp_path / "clean"))

    for name in (f"{BLOCK}.gate.bias", f"{BLOCK}.experts.0.up_proj.g_idx", f"{BLOCK}.experts.1.up_proj.weight"):
        files["m.safetensors"].pop(name, None)
        write_shards(folder, model, files, index | {name: "m.safetensors"})
        assert f"lacks tensor {name}" in refusal(folder)


def test_the_stack_of_a_wrapper_is_found(tmp_path):
    model = make()
    model.config = {"model_type": "ovis2_6_moe", "llm_config": model.config}
    want = identity(model.save(tmp_path))
    model.stored = {f"llm.{name}": tensor for name, tensor in model.stored.items()}
    assert identity(model.save(tmp_path)) == want


def test_a_client_is_not_given_the_layers_that_predict_more_tokens(tmp_path):
    model = make()
    for module in ("model.layers.1.eh_proj", "mtp.fc", "model.mtp_layers.0.fc"):
        model.add(module, 64, 64, fp8())
    status, output, message = moectl("decode", model.save(tmp_path))
    assert status == 0, message
    assert {json.loads(line)["name"].rpartition(".layers.0.")[1] for line in output.splitlines()} == {".layers.0."}


def test_gptq_s_own_file_stands_in_for_the_key(tmp_path):
    keys = {"bits": 4, "group_size": 32, "desc_act": False}
    model = make(keys, gptq())
    want = identity(model.save(tmp_path))
    del model.config["quantization_config"]
    (model.save(tmp_path) / "quantize_config.json").write_text(json.dumps(keys))
    assert identity(tmp_path) == want

    (tmp_path / "quantize_config.json").write_text(json.dumps(keys | {"bits": 3}))
    assert "quantize_config.json: bits is 3" in refusal(tmp_path)
    assert identity(make().save(tmp_path)) != want


def test_the_config_may_name_the_weights(tmp_path):
    model = make()
    want = identity(model.save(tmp_path))
    model.config["transformers_weights"] = "own.safetensors"
    (model.save(tmp_path) / "model.safetensors").rename(tmp_path / "own.safetensors")
    assert identity(tmp_path) == want


# ---- Messages ----


@pytest.mark.parametrize(
    ("config", "cause", "advice"),
    [
        ({"model_type": "llama"}, '"llama" is a dense model', "run this model without it"),
        ({"model_type": "llava", "text_config": {"model_type": "qwen3"}}, '"qwen3" is a dense', "without it"),
        ({"model_type": "gemma4", "num_hidden_layers": 2}, "the model is dense", "run this model without it"),
        (
            {"model_type": "granitemoe", "num_hidden_layers": 2, "hidden_size": 8, "num_local_experts": 0},
            "dense",
            "without it",
        ),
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


def test_one_expert_without_a_router_is_a_dense_model(tmp_path):
    model = make()
    model.config |= {"num_experts": 1, "num_experts_per_tok": 1}
    model.stored = {name: tensor for name, tensor in model.stored.items() if not name.startswith(BLOCK)}
    assert "so the model is dense" in refusal(model.save(tmp_path))


def test_the_first_layer_that_fails_is_named(tmp_path):
    model = make()
    model.config["num_hidden_layers"] = 40
    model.stored = {
        name.replace(".0.", f".{layer}.", 1): tensor for layer in range(11) for name, tensor in model.stored.items()
    }
    assert "model.layers.11.mlp.gate.weight is missing" in refusal(model.save(tmp_path))


def test_mlx_is_known_by_its_names_too(tmp_path):
    model = make()
    model.stored[f"{BLOCK}.switch_mlp.gate_proj.weight"] = model.stored.pop(f"{BLOCK}.experts.0.gate_proj.weight")
    assert "MLX's layout, which is not served; download the original" in refusal(model.save(tmp_path))


@pytest.mark.parametrize(
    ("key", "cause"), [("use_dora", "merge this adapter"), ("novelty", "unknown to moed, and could change the result")]
)
def test_an_adapter_s_option_gets_the_cause(key, cause, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", key: True}))
    message = refusal("--adapter", tmp_path, make().save(tmp_path / "model"))
    assert f"{key} is true" in message and cause in message
