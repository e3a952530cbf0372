"""The GGUF files of `moectl synth`, as the `gguf` package reads them."""

import json

import numpy as np
import pytest

from models import TYPES, evaluate, experts_of, inputs, qwen, read
from programs import MOECTL, run, synth

FAMILIES = """deepseek_v2 deepseek_v3 deepseek_v4 ernie4_5_moe gemma4 glm4_moe glm_moe_dsa gpt_oss granitemoe
granitemoehybrid lfm2_moe llama4 minimax_m2 mixtral nemotron_h olmoe phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next
qwen3_vl_moe""".split()


def layers_of(path):
    return json.loads(run(MOECTL, "inspect", "--json", path))["layers"]


@pytest.mark.parametrize("name", TYPES)
def test_weights_have_the_type_and_outputs_are_of_order_one(tmp_path, name):
    model = read(synth(tmp_path / "m.gguf", "qwen3_moe:512,256,4,2", "--format", name.lower()))
    assert {tensor.type.name for key, tensor in model.tensors.items() if "_exps." in key} == {name}

    up = model.tensors["blk.0.ffn_up_exps.weight"].values()
    assert abs(up.mean()) < 0.15 * up.std()
    assert 0.3 < np.std(evaluate(model, inputs(8, 512))["output"]) < 3


@pytest.mark.parametrize(
    ("form", "width", "formats"),
    [
        ("Q4_K_M", 256, ["Q4_K+Q6_K", "Q4_K"]),
        ("Q5_K_M", 256, ["Q5_K+Q6_K", "Q5_K"]),
        ("Q3_K_S", 256, ["Q3_K", "Q3_K"]),
        ("Q4_K_M", 96, ["Q4_K+Q8_0", "Q4_K+Q5_0"]),
    ],
)
def test_a_mix_varies_its_types(tmp_path, form, width, formats):
    path = synth(tmp_path / "m.gguf", f"qwen3_moe:256,{width},4,2", "--layers", 2, "--format", form)
    assert [layer["format"] for layer in layers_of(path)] == formats


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_has_the_sizes_that_it_has_in_safetensors(tmp_path, family):
    shape = f"{family}:64,32,8,2"
    (ours,), (theirs,) = (layers_of(synth(tmp_path / name, shape)) for name in ("new/m.gguf", "folder"))
    for key in ("hidden", "width", "experts", "top_k", "shared_width", "format"):
        assert ours[key] == theirs[key]


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("m.gguf", ["--shape", "tiny", "--format", "fp8"], '"fp8" is not a format of a GGUF file; choose one of F32'),
        ("m.gguf", ["--shape", "tiny", "--format", "IQ2_XS"], "is not a format of a GGUF file"),
        ("m.gguf", ["--shape", "tiny", "--format", "Q6_K"], "Q6_K needs rows that are a multiple of 256 weights"),
        ("m.gguf", ["--shape", "tiny", "--lora", 4], "an adapter is a PEFT folder"),
        ("m.gguf", ["--shape", "switch_transformers:64,32,8,1"], "GGUF has no architecture for the family switch"),
        ("folder", ["--shape", "small", "--format", "q4_k_m"], "Q4_K_M is a format of GGUF; name a file that ends in"),
    ],
)
def test_a_bad_request_writes_nothing(tmp_path, name, flags, cause):
    assert cause in run(MOECTL, "synth", *flags, tmp_path / name, status=1)
    assert not any(tmp_path.iterdir())


def test_only_its_own_file_is_replaced(tmp_path):
    own = synth(tmp_path / "own.gguf", "tiny")
    first = own.read_bytes()
    assert synth(own, "tiny", "--seed", 1).read_bytes() != first
    own.write_bytes(first[: len(first) // 2])
    assert synth(own, "tiny").read_bytes() == first

    other = qwen(experts_of("F16"), 64, 32).write(tmp_path / "other.gguf")
    before = other.read_bytes()
    assert "moectl synth did not make it" in run(MOECTL, "synth", "--shape", "tiny", other, status=1)
    assert other.read_bytes() == before
