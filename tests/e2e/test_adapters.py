"""PEFT folders. An adapter must give what the daemon gives for the weights with that adapter merged in."""

import json
import re
import shutil

import numpy as np
import pytest

from programs import MOECTL, MOED, configure, layer_output, load, relative, run, save, serving, synth

RANDOM = np.random.default_rng(0)
BLOCK = "model.layers.0.mlp."
ROOT = f"base_model.model.{BLOCK}"
EXPERTS = 4
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def normal(*shape):
    return RANDOM.standard_normal(shape).astype("float32") / 8


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 3, "lora_alpha": 6} | config))
    save(folder / "adapter_model.safetensors", tensors)
    return folder


def assert_as_merged(socket, model, adapter, updates):
    merged = shutil.copytree(model, model.with_name("merged"))
    weights = load(model / "model.safetensors")
    save(merged / "model.safetensors", {name: weight + updates.get(name, 0) for name, weight in weights.items()})
    assert updates.keys() <= weights.keys()

    x = 8 * normal(20, json.loads((model / "config.json").read_text())["hidden_size"])
    with serving(socket, "--model", f"base={model}", "--adapter", f"a={adapter}", "--model", merged):
        want = layer_output(model.parent, x, "--model", "merged")
        assert relative(layer_output(model.parent, x, "--model", "base", "--adapter", "a"), want) < 1e-5
        assert relative(layer_output(model.parent, x, "--model", "base"), want) > 1e-2


@pytest.mark.parametrize("rslora", [False, True])
def test_ranks_and_alphas_by_pattern(socket, tmp_path, rslora):
    model = synth(tmp_path / "model", f"qwen2_moe:24,16,{EXPERTS},2", "--format", "f32")
    alphas = {r"experts\.\d\.(?:gate|down)_proj": 2, "1.up_proj": 20, "p_proj": 1000, "shared_expert.up_proj": 0.5}
    tensors, updates = {}, {}
    for i, (name, weight) in enumerate(load(model / "model.safetensors").items()):
        module, rank = name.removesuffix(".weight"), (3, 128, 1, 17)[i % 4]
        if name.endswith("_proj.weight") and ".experts.2." not in name:
            a, b = normal(rank, weight.shape[1]).astype("float16" if i % 5 else "float32"), normal(len(weight), rank)
            alpha = next((value for key, value in alphas.items() if re.match(rf"(.*\.)?({key})$", module)), 6)
            tensors |= {f"base_model.model.{module}.lora_A.weight": a, f"base_model.model.{module}.lora_B.weight": b}
            updates[name] = alpha / (rank**0.5 if rslora else rank) * b @ a.astype("float32")
    options = {"rank_pattern": {"up_proj": 17}, "alpha_pattern": alphas, "use_rslora": rslora}
    assert_as_merged(socket, model, write_adapter(tmp_path / "adapter", tensors, **options), updates)


# With H = 2I the gate/up pair is square, and with H = I the down pair: then the other pair or the version must tell.
@pytest.mark.parametrize("width", [8, 16])
@pytest.mark.parametrize("targets", [FUSED, FUSED[:1], FUSED[1:]])
@pytest.mark.parametrize(("version", "flipped"), [("0.18.1", True), ("0.19.0", True), ("0.19.1", False)])
def test_fused_adapters_of_each_version(socket, tmp_path, width, targets, version, flipped):
    model = synth(tmp_path / "model", f"qwen3_moe:16,{width},{EXPERTS},2", "--format", "f32")
    tensors, updates = {}, {}
    for target in targets:
        roles, shape = (["gate", "up"], (2 * width, 16)) if target == FUSED[0] else (["down"], (16, width))
        rows, columns = shape[::-1] if flipped else shape
        a, b = normal(EXPERTS * 3, columns), normal(rows, 3 * EXPERTS)
        module = f"{ROOT}experts.base_layer" if target != targets[-1] else f"{ROOT}experts"
        tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
        for e in range(EXPERTS):
            update = (4 if roles == ["down"] else 2) * b[:, e::EXPERTS] @ a[3 * e : 3 * e + 3]
            parts = np.split(update.T if flipped else update, len(roles))
            updates |= {f"{BLOCK}experts.{e}.{role}_proj.weight": part for role, part in zip(roles, parts, strict=True)}
    options = {"target_parameters": targets, "peft_version": version, "alpha_pattern": {"experts.down_proj": 12}}
    assert_as_merged(socket, model, write_adapter(tmp_path / "adapter", tensors, **options), updates)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("models") / "tiny", "tiny")


def pair(module, rows=32, columns=64, rank=3):
    return {f"{module}.lora_A.weight": normal(rank, columns), f"{module}.lora_B.weight": normal(rows, rank)}


UP = f"{ROOT}experts.0.up_proj"


@pytest.mark.parametrize(
    ("tensors", "config", "cause"),
    [
        ({}, {"use_dora": True}, "adapter_config.json: use_dora is true"),
        ({}, {"modules_to_save": ["gate"]}, "modules_to_save is"),
        ({}, {"lora_bias": True}, "lora_bias is true"),
        ({}, {"bias": "all"}, 'bias is "all"'),
        ({}, {"alora_invocation_tokens": [1]}, "alora_invocation_tokens is"),
        ({}, {"option_of_the_future": {"on": 1}}, "option_of_the_future is"),
        ({}, {"init_lora_weights": "pissa"}, 'init_lora_weights is "pissa"'),
        ({}, {"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({}, {"alpha_pattern": {"up(": 1}}, "alpha_pattern.up( cannot be compiled"),
        ({}, {"alpha_pattern": {"up_proj": None}}, "alpha_pattern.up_proj is null"),
        ({}, {"alpha_pattern": "up_proj"}, 'alpha_pattern is "up_proj"'),
        ({}, {"r": 4}, "up_proj.lora_A.weight has rank 3, but adapter_config.json says 4"),
        (pair(UP, rank=129), {"r": 129}, "has rank 129, and the limit is 128"),
        (pair(UP, rows=33), {}, "up_proj.lora_B.weight has shape [33, 3]"),
        ({f"{UP}.lora_B.weight": np.zeros((32, 3), "int32")}, {}, "lora_B.weight is I32"),
        ({f"{ROOT}experts.1.up_proj.lora_A.weight": normal(3, 64)}, {}, "experts.1.up_proj.lora_B.weight is missing"),
        ({f"{UP}.lora_magnitude_vector": normal(32)}, {}, "lora_magnitude_vector is not a LoRA factor"),
        (pair(f"{ROOT}experts.8.up_proj"), {}, "experts.8.up_proj.lora_A.weight is not a LoRA factor of any expert"),
        (pair(UP.replace("layers.0", "layers.1")), {}, "layers.1.mlp.experts.0.up_proj.lora_A.weight is not"),
        (pair(f"{ROOT}experts", 64, 64, 24), {}, "experts.lora_A.weight is not a LoRA factor"),
    ],
)
def test_what_would_change_the_result_is_refused(socket, tiny, tmp_path, tensors, config, cause):
    adapter = write_adapter(tmp_path / "adapter", pair(UP) | tensors, **config)
    assert cause in run(MOECTL, "inspect", "--adapter", adapter, tiny, status=1)
    assert cause in run(MOED, "--device", "cpu", "--model", tiny, "--adapter", adapter, status=1)


def test_an_update_to_the_router_is_left_to_the_client(socket, tiny, tmp_path):
    adapter = write_adapter(tmp_path / "a", pair(UP) | pair(f"{ROOT}gate", rows=8))
    files = tmp_path / "in", tmp_path / "out"
    with serving(socket, "--model", tiny, "--adapter", adapter):
        save(files[0], {"input": normal(2, 64)})
        assert "also updates model.layers.0.mlp.gate" in run(
            MOECTL, "run", "--layer", 0, "--adapter", "a", *files, status=1
        )
        save(files[0], {"input": normal(2, 64), "expert_ids": np.zeros((2, 1), "int32")})
        run(MOECTL, "run", "--layer", 0, "--adapter", "a", *files)
        assert "no adapter 'b'; it has a" in run(MOECTL, "run", "--layer", 0, "--adapter", "b", *files, status=1)


def test_the_fingerprint_follows_weights_and_alpha(socket, tiny, tmp_path):
    def fingerprint(folder):
        return json.loads(run(MOECTL, "inspect", "--json", "--adapter", folder, tiny))["adapter"]["fingerprint"]

    first, second = (synth(tmp_path / str(seed), "tiny", "--lora", 2, "--seed", seed) for seed in (1, 2))
    with serving(socket, "--model", tiny, "--adapter", first):
        (held,) = json.loads(run(MOECTL, "models", "--json"))["models"][0]["adapters"]
        assert "adapter 1: rank 2" in run(MOECTL, "models")
    assert held["fingerprint"] == fingerprint(first) != fingerprint(second)
    configure(first / "adapter_config.json", lora_alpha=3)
    assert held["fingerprint"] != fingerprint(first)


@pytest.mark.parametrize("rank", [1, 4, 5])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_low_rank_takes_about_its_size_on_disk(socket, tmp_path, rank, dtype):
    model = synth(tmp_path / "model", f"qwen3_moe:512,192,{EXPERTS},2")
    tensors = pair(f"{ROOT}experts.base_layer", 384, 512, EXPERTS * rank) | pair(
        f"{ROOT}experts", 512, 192, EXPERTS * rank
    )
    tensors = {name: tensor.astype(dtype) for name, tensor in tensors.items()}
    with serving(
        socket, "--model", model, "--adapter", write_adapter(tmp_path / "a", tensors, r=rank, target_parameters=FUSED)
    ):
        (held,) = json.loads(run(MOECTL, "models", "--json"))["models"][0]["adapters"]
    assert 0 <= held["weight_bytes"] - sum(tensor.nbytes for tensor in tensors.values()) < 4096
