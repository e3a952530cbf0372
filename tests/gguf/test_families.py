"""The GGUF that llama.cpp's converter makes of a tiny model is served as transformers runs that model."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.auto import modeling_auto

import moed
from blocks import assert_near, assert_same_layers, logits, watch_blocks
from cases import Changes
from conversions import CONVERSIONS, KEPT, KIMI_K3
from convert import convert_folder, import_converter
from support import Daemon
from tiny_models import HIDDEN, LAYERS, moe_types, tiny_model

# The converter has a class for these too. It takes deepseek_v4 only in FP4, so test_architectures.py has that one.
NOT_SERVED = {"inkling2", "inkling2_loop", "kolibri1", "muse_spark", "zaya"}
TESTED_ELSEWHERE = {"deepseek_v4"}


def name_of(case):
    return " ".join([case.model_type, "as", case.architecture, *case.keys])


@pytest.mark.parametrize("case", CONVERSIONS, ids=name_of)
@torch.no_grad()
def test_a_converted_model_is_served_as_transformers_runs_it(case, tmp_path):
    model = tiny_model(case.model_type, case.keys)
    seen = watch_blocks(model)
    logits(model)
    model.save_pretrained(tmp_path / "folder")
    file = convert_folder(tmp_path / "folder", case.all_changes(), tmp_path / "file.gguf")

    with Daemon("--model", file) as daemon:
        served = moed.connect(daemon.socket).model("file")
        assert served.family == f"gguf:{case.architecture}"
        assert_same_layers(served, seen)


def test_every_type_that_the_converter_takes_is_converted():
    classes = import_converter("conversion").TEXT_MODEL_MAP
    mappings = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    taken = {name for name in moe_types() if any(mapping.get(name) in classes for mapping in mappings)}
    assert taken - {case.model_type for case in CONVERSIONS} == NOT_SERVED | TESTED_ELSEWHERE


def save_kimi_k3(folder):
    tiny_model("kimi_linear").save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | KIMI_K3))

    tensors = load_file(folder / "model.safetensors")
    for layer in range(1, LAYERS):
        for part, shape in {"down_proj": (HIDDEN, HIDDEN), "up_proj": (HIDDEN, HIDDEN), "norm": (HIDDEN,)}.items():
            tensors[f"model.layers.{layer}.block_sparse_moe.routed_expert_{part}.weight"] = torch.randn(shape) / 4
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(("architecture", "maker"), [("kimi-k3", "KimiK3"), ("kimi-k31", "KimiK31")])
def test_a_converted_kimi_k3_is_served_as_its_folder_is(architecture, maker, tmp_path):
    """transformers lacks this model. tests/checkpoint/test_makers.py compares such a folder with its reference."""
    folder = save_kimi_k3(tmp_path / "folder")
    changes = Changes(saved_as=f"{maker}ForConditionalGeneration", kept=KEPT)
    file = convert_folder(folder, changes, tmp_path / "file.gguf")

    with Daemon("--model", folder, "--model", file) as daemon:
        client, x = moed.connect(daemon.socket), torch.randn(16, HIDDEN)
        original, converted = client.model("folder"), client.model("file")
        assert converted.family == f"gguf:{architecture}" and list(converted.layers) == list(range(1, LAYERS))
        for number in converted.layers:
            assert_near(converted.layer(number, x), original.layer(number, x))
