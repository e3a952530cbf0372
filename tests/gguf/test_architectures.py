"""All three operations of each architecture, on conformance cases that llama.cpp's converter has made into GGUF."""

import json
import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import moed
from cases import CASES
from check import serve
from conversions import CONVERSIONS
from models import Model, Tensor, Type, floats, read
from programs import MOECTL, ROOT, run
from verify import Checkpoint, read_safetensors, relative

FOLDER = ROOT / "tests/conformance/cases"
ADAPTED = sorted(adapter.parent.name for adapter in FOLDER.glob("*/adapter"))
TOLERANCE = 1e-4


def converted(folder, case):
    return folder / f"{case}.gguf"


def with_keys(keys):
    return lambda folder, case: read(converted(folder, case)).but(keys).write(folder / "changed.gguf")


def renamed(architecture):
    def make(folder, case):
        return replace(read(converted(folder, case)), architecture=architecture).write(folder / "changed.gguf")

    return make


def deepseek_v4_shared(case, layer):
    matrices = Checkpoint(FOLDER / case / "model").mlp(f"layers.{layer}.ffn.shared_experts")
    roles = zip(("gate", "up", "down"), matrices, strict=True)
    return {f"blk.{layer}.ffn_{role}_shexp.weight": floats(matrix) for role, matrix in roles}


def with_exact_shared_expert(folder, case):
    return read(converted(folder, case)).but(tensors=deepseek_v4_shared(case, 0)).write(folder / "changed.gguf")


def deepseek_v4_in_floats(folder, case):
    """The converter takes this family only with FP4 experts, so this writes the keys and tensors that it would."""
    source = Checkpoint(FOLDER / case / "model")
    keys = {".block_count": 2, ".embedding_length": 64, ".expert_count": 8, ".expert_used_count": 3}
    keys |= {".expert_gating_func": 4, ".expert_weights_norm": True, ".expert_weights_scale": 1.5}
    keys |= {".swiglu_clamp_exp": [10.0, 10.0], ".swiglu_clamp_shexp": [10.0, 10.0], ".hash_layer_count": 1}
    tensors = {
        "blk.0.ffn_gate_tid2eid.weight": Tensor(Type.I32, source.t["layers.0.ffn.gate.tid2eid"].astype("int32")),
        "blk.1.exp_probs_b.bias": floats(source.t["layers.1.ffn.gate.bias"]),
    }
    for layer in range(2):
        tensors[f"blk.{layer}.ffn_gate_inp.weight"] = floats(source.t[f"layers.{layer}.ffn.gate.weight"])
        tensors |= deepseek_v4_shared(case, layer)
        experts = [source.expert(f"layers.{layer}.ffn", expert) for expert in range(8)]
        for role, matrices in zip(("gate", "up", "down"), zip(*experts, strict=True), strict=True):
            tensors[f"blk.{layer}.ffn_{role}_exps.weight"] = floats(np.stack(matrices))
    return Model("deepseek4", keys, tensors).write(folder / "changed.gguf")


# Each has a case, and a function that gives its GGUF file.
FILES = {case: (case, converted) for case in [*CASES, *ADAPTED]} | {
    "fused": ("qwen3_next", lambda folder, case: folder / "fused.gguf"),
    "split": ("gemma4", lambda folder, case: next(folder.glob("split-00001-of-*.gguf"))),
    # The converter leaves out two values that no published model has, and it rounds an FP8 matrix again.
    "phimoe": ("phimoe", with_keys({".router_jitter_noise": 0.2})),
    "qwen3_moe_nonorm": ("qwen3_moe_nonorm", with_keys({".expert_weights_norm": False})),
    "deepseek_v4_fp4": ("deepseek_v4_fp4", with_exact_shared_expert),
    # It converts the MoE blocks of these two as it does those of deepseek_v3. They have no cases of their own.
    "deepseek32": ("deepseek_v3", renamed("deepseek32")),
    "glm-dsa": ("deepseek_v3", renamed("glm-dsa")),
    "deepseek_v4": ("deepseek_v4", deepseek_v4_in_floats),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = tmp_path_factory.mktemp("converted")
    subprocess.run([os.environ["TORCH_PYTHON"], "-B", Path(__file__).with_name("convert_cases.py"), made], check=True)
    return made


@pytest.fixture(scope="module")
def daemon(folder):
    with serve(None, converted(folder, "olmoe"), "--device", "cpu", "--activations", "exact") as running:
        yield running


def expected_layers(case):
    layers = {}
    for name, values in read_safetensors(FOLDER / case / "expected.safetensors").items():
        _, layer, field = name.split(".")
        layers.setdefault(int(layer), {})[field] = values
    return layers


def check_route_and_layer(model, layer, want):
    x, token_ids = want["input"].astype("float32"), want.get("token_ids")
    ids, weights = model.route(layer, x, token_ids)
    order = np.argsort(ids)
    assert np.array_equal(np.take_along_axis(ids, order, 1), want["expert_ids"])
    assert relative(np.take_along_axis(weights, order, 1), want["expert_weights"]) < TOLERANCE
    assert relative(model.layer(layer, x, token_ids), want["output"]) < TOLERANCE
    if "output_adapter" in want:
        assert relative(model.layer(layer, x, adapter=model.adapter("adapter")), want["output_adapter"]) < TOLERANCE


def check_experts(model, original, layer, want):
    """A case has no expected value for this operation, so the daemon serves the case's own checkpoint beside it."""
    x = want["input"][:, : original.layers[layer].expert_hidden].astype("float32")
    slots = want["expert_ids"], want["expert_weights"].astype("float32")
    assert relative(model.experts(layer, x, *slots), original.experts(layer, x, *slots)) < TOLERANCE


@pytest.mark.parametrize("name", FILES)
def test_every_operation_matches(daemon, folder, name):
    case, make = FILES[name]
    daemon.ctl("load", f"gguf={make(folder, case)}")
    daemon.ctl("load", f"original={FOLDER / case / 'model'}")
    if case in ADAPTED:
        daemon.ctl("load", "--model", "gguf", "--adapter", FOLDER / case / "adapter")

    with moed.connect(daemon.scratch / "sock") as client:
        model, original, layers = client.model("gguf"), client.model("original"), expected_layers(case)
        assert set(model.layers) == set(layers)
        for layer, want in layers.items():
            check_route_and_layer(model, layer, want)
            check_experts(model, original, layer, want)
    daemon.ctl("unload", "gguf")


def test_every_architecture_is_tested(folder):
    served = set(re.findall(r'\t\{ "([\w-]+)", "', (ROOT / "checkpoint/config/architecture.c").read_text()))
    elsewhere = "".join(
        (ROOT / "tests" / file).read_text() for file in ("gguf/test_families.py", "checkpoint/test_makers.py")
    )
    tested = {
        json.loads(run(MOECTL, "inspect", "--json", make(folder, case)))["family"] for case, make in FILES.values()
    }
    assert tested <= {f"gguf:{name}" for name in served}
    tested |= {f"gguf:{case.architecture}" for case in CONVERSIONS}
    assert not {name for name in served if f"gguf:{name}" not in tested and f'"{name}",' not in elsewhere}
