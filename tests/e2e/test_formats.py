"""Quantized checkpoints: what is refused, what is mixed, and `--activations quantized`."""

import json

import numpy as np
import pytest

from programs import MOECTL, MOED, configure, layer_output, load, relative, run, save, serving, synth

SHAPE = "qwen3_moe:256,128,4,2"
UP = "model.layers.0.mlp.experts.1.up_proj."
X = np.random.default_rng(0).standard_normal((16, 256)).astype("float32")


def make(folder, form, tensors=None, config=None):
    """A value of None in `tensors` removes that one."""
    synth(folder, SHAPE, "--format", form)
    changed = load(folder / "model.safetensors") | {UP + part: a for part, a in (tensors or {}).items()}
    save(folder / "model.safetensors", {name: a for name, a in changed.items() if a is not None})
    quantization = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    if config:
        configure(folder / "config.json", quantization_config=quantization | config)
    return folder


def weights(**scheme):
    return {"config_groups": {"g": {"weights": {"num_bits": 4, "strategy": "group", "group_size": 32} | scheme}}}


@pytest.mark.parametrize(
    ("form", "tensors", "config", "cause"),
    [
        ("fp8", {"weight_scale_inv": None}, {}, f"{UP}weight is quantized, but its scales"),
        ("fp8", {"weight_scale_inv": np.ones((2, 2), "float32")}, {}, f"{UP}weight_scale_inv has shape [2, 2]"),
        ("fp8", {"weight_scale_inv": np.ones((1, 2), "int32")}, {}, "weight_scale_inv is I32, but must be F32"),
        ("fp8", {"weight_offset": np.ones(1, "float32")}, {}, f"{UP}weight_offset is not expected"),
        ("fp8", {}, {"fmt": "e5m2"}, 'config.json: quantization_config.fmt is "e5m2"'),
        ("fp8", {}, {"weight_block_size": [128, 100]}, "quantization_config.weight_block_size is"),
        ("fp8", {}, {"quant_method": "bitsandbytes"}, 'quant_method is "bitsandbytes"'),
        ("fp8", {}, {"quant_method": "mxfp4"}, "is F8_E4M3, but config.json declares no quantization that has it so"),
        ("gptq", {"qzeros": None}, {}, f"{UP}qzeros is missing"),
        ("gptq", {"qweight": np.zeros((128, 32), "int32")}, {}, f"{UP}qweight has shape [128, 32]"),
        ("gptq", {"bias": np.ones(128, "float16")}, {}, f"{UP}bias is not all zeros"),
        ("gptq", {}, {"bits": 3}, "quantization_config.bits is 3"),
        ("gptq", {}, {"checkpoint_format": "marlin"}, 'checkpoint_format is "marlin"'),
        ("gptq", {}, {"desc_act": True}, "g_idx is missing"),
        ("gptq-act-order", {"g_idx": np.zeros(256, "int32")}, {}, f"{UP}g_idx does not divide the 256 inputs"),
        ("gptq-act-order", {"g_idx": np.full(256, -1, "int32")}, {}, f"{UP}g_idx does not divide"),
        ("awq", {}, {"version": "gemv"}, 'version is "gemv"'),
        ("int4", {}, weights(num_bits=2), "config_groups.g.weights.num_bits is 2"),
        ("int4", {}, weights(group_size=24), "group_size is 24"),
        ("int4", {}, weights(symmetric=False), "weight_zero_point is missing"),
        ("int4", {}, {"format": "marlin-24"}, 'format is "marlin-24"'),
        ("int4", {}, {"transform_config": {"config_groups": {}}}, "rotations are not served"),
        ("nvfp4", {"weight_scale_2": None}, {}, f"{UP}weight_scale_2 is missing"),
        ("nvfp4", {}, {"quant_algo": "INT8_SQ"}, 'quant_algo is "INT8_SQ"'),
        ("nvfp4-ct", {"weight_global_scale": np.zeros(1, "float32")}, {}, "weight_global_scale gives a scale of inf"),
    ],
)
def test_a_fault_is_refused_by_file_and_name(socket, tmp_path, form, tensors, config, cause):
    message = run(MOED, "--device", "cpu", "--model", make(tmp_path, form, tensors, config), status=1)
    assert cause in message
    assert f"{tmp_path}/config.json: " in message or f"{tmp_path}/model.safetensors: " in message


def test_the_format_is_decided_per_tensor(socket, tmp_path):
    whole = make(tmp_path / "whole", "int8")
    stored = load(whole / "model.safetensors")
    scales = (stored[UP + "weight_scale"].astype("uint32") << 16).view("float32")
    mixed = make(tmp_path / "mixed", "int8", {"weight": stored[UP + "weight"] * scales, "weight_scale": None})
    assert json.loads(run(MOECTL, "inspect", "--json", mixed))["layers"][0]["format"] == "mixed"
    with serving(socket, "--model", whole, "--model", mixed):
        assert relative(*(layer_output(tmp_path, X, "--model", name) for name in ("mixed", "whole"))) < 1e-5


def test_gptq_v2_adds_nothing_to_its_zeros(socket, tmp_path):
    old, new = make(tmp_path / "old", "gptq"), make(tmp_path / "new", "gptq", config={"checkpoint_format": "gptq_v2"})
    tensors = load(new / "model.safetensors")
    eights = {name: np.full_like(a, -0x77777778) for name, a in tensors.items() if name.endswith("qzeros")}
    save(new / "model.safetensors", tensors | eights)
    with serving(socket, "--model", old, "--model", new):
        assert np.array_equal(*(layer_output(tmp_path, X, "--model", name) for name in ("old", "new")))


@pytest.mark.parametrize(
    ("form", "error"),
    [
        *((form, 0.045) for form in ("fp8", "fp8-tensor", "fp8-channel", "w4a8")),
        *((form, 0.165) for form in ("nvfp4", "nvfp4-ct")),
        *((form, 0.012) for form in ("int8", "int4", "gptq", "mxfp4")),
    ],
)
def test_activations_are_rounded_only_on_request(socket, tmp_path, form, error):
    outputs = []
    for flags in (["--activations", "quantized"], []):
        with serving(socket, "--model", make(tmp_path / "model", form), *flags):
            outputs.append(layer_output(tmp_path, X))
    assert relative(*outputs) == pytest.approx(error, rel=0.25)


@pytest.mark.parametrize(
    ("form", "tensors", "config", "cause"),
    [
        ("fp8-tensor", {"input_scale": None}, {}, f"{UP}input_scale is missing"),
        ("fp8-tensor", {"input_scale": np.zeros(1, "float32")}, {}, "input_scale holds 0, which cannot be a scale"),
        (
            "int4",
            {},
            {"config_groups": {"g": weights()["config_groups"]["g"] | {"input_activations": {"num_bits": 4}}}},
            "use --activations exact",
        ),
    ],
)
def test_activation_scales_matter_only_when_used(socket, tmp_path, form, tensors, config, cause):
    flags = "--device", "cpu", "--model", make(tmp_path / "model", form, tensors, config)
    assert cause in run(MOED, *flags, "--activations", "quantized", status=1)
    with serving(socket, *flags):
        assert np.isfinite(layer_output(tmp_path, X)).all()
