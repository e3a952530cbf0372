"""What exporters write, through a real daemon and through `moectl decode`. $DEVICE is cpu or cuda."""

import io
import json
import os
import re
import subprocess

import numpy as np
import pytest
from exported import (
    ATTENTION,
    BLOCK,
    EXPERTS,
    HIDDEN,
    WIDTH,
    awq,
    beside,
    by_word,
    fp8,
    fp8_block,
    gptq,
    int8,
    make,
    modelopt_int4,
    mxfp4,
    mxfp8,
    nvfp4,
    pack,
    packed,
    plain,
    rng,
    save,
    stack,
)

from check import Failure, serve
from verify import relative, to_bf16

DEVICE = os.environ["DEVICE"]
TOLERANCE = 1e-4 if DEVICE == "cpu" else 1.5e-2
X = to_bf16(np.random.default_rng(0).standard_normal((5, HIDDEN), np.float32))

GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
GPTQMODEL = GPTQ | {"sym": False, "meta": {"quantizer": ["gptqmodel:4.2.5"]}}
AUTO_ROUND = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq", "sym": True}
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
GPTQMODEL_FP8 = {"quant_method": "fp8", "weight_scale_semantics": "inverse", "format": "float8_e4m3fn"}
OLD_AUTO_ROUND = GPTQ | {"quant_method": "intel/auto-round", "sym": False}
AUTO_ROUND_FP8 = {"quant_method": "auto-round", "bits": 8, "act_bits": 8, "packing_format": "auto_round:fp8"}
INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}


def compressed(form="pack-quantized", **by_target):
    """The keyword Linear has the default scheme, and any other is the end of some modules' names."""
    groups = {
        end: {"targets": [end if end == "Linear" else f"re:.*{end}$"], "weights": weights}
        for end, weights in by_target.items()
    }
    return {"quant_method": "compressed-tensors", "format": form, "config_groups": groups}


def modelopt(algorithm, **keys):
    return {"quant_method": "modelopt", "quant_algo": algorithm, **keys}


def mixed(layers):
    return modelopt("MIXED_PRECISION", quantized_layers={name: {"quant_algo": kind} for name, kind in layers.items()})


def as_vision_model(model):
    """This family's stacked experts are [experts, inputs, outputs], as Llama 4's are. It has no shared expert."""
    model.config["model_type"] = "qwen3_vl_moe"
    model.stored = {name: tensor for name, tensor in model.stored.items() if "shared" not in name}
    model.values[f"{BLOCK}.shared_expert.down_proj"] *= 0
    return model


def suffixed(part):
    return "" if part == "weight" else f"_{part}"


def dividing(height, width):
    return fp8(height, width, "weight_scale_inv", divides=True)


def under_key(key, model):
    model.config[key] = model.config.pop("quantization_config")
    return model


SERVED = {
    "GPTQModel's FP8 per tensor": lambda: make(GPTQMODEL_FP8 | {"weight_scale_method": "tensor"}, dividing(0, 0)),
    "GPTQModel's FP8 per block": lambda: make(
        GPTQMODEL_FP8 | {"weight_scale_method": "block", "weight_block_size": [16, 32]}, dividing(16, 32)
    ),
    "GPTQModel's FP8 per row, and dynamic": lambda: make(
        GPTQMODEL_FP8 | {"weight_scale_method": "row", "dynamic": {".*up_proj": {"weight_block_size": [32, 64]}}},
        dividing(1, 0),
        up_proj=dividing(32, 64),
    ),
    "old AutoRound's own packing": lambda: make(
        OLD_AUTO_ROUND | {"backend": "auto_round:exllamav2"}, gptq(store=pack, lowest=0)
    ),
    "old AutoRound as GPTQ": lambda: make(OLD_AUTO_ROUND | {"backend": "auto_round:gptq:exllamav2"}, gptq(lowest=1)),
    "old AutoRound as AWQ": lambda: make(OLD_AUTO_ROUND | {"backend": "auto_round:awq"}, awq),
    "AutoRound's FP8": lambda: make(
        AUTO_ROUND_FP8
        | {"group_size": [32, 32], "extra_config": {".*up_proj": {"group_size": 0}, ".*o_proj": {"group_size": -1}}},
        fp8(32, 32),
        up_proj=fp8(),
        o_proj=fp8(1),
    ),
    "GPTQ that names no method": lambda: make({"bits": 4, "group_size": 32, "desc_act": False}, gptq()),
    "compressed-tensors' first key": lambda: under_key("compression_config", make(compressed(Linear=INT4), packed())),
    "a block's size as text": lambda: make(
        compressed(
            "float-quantized", Linear={"num_bits": 8, "type": "float", "strategy": "block", "block_structure": "16x32"}
        ),
        fp8(16, 32),
    ),
    "zero points of activations": lambda: make(
        compressed("int-quantized", Linear={"num_bits": 8, "strategy": "channel"}),
        beside(int8, input_scale=np.ones(1, np.float32), input_zero_point=np.ones(1, np.int8)),
    ),
    "MXFP4 in an FP8 model": lambda: make(FP8 | {"store_dtype": "mxfp4"}, mxfp4, o_proj=fp8_block),
    "an algorithm in lower case": lambda: make(modelopt("fp8_pb_wo"), fp8()),
    "NVFP4 for FP8 inputs": lambda: make(modelopt("W4A8_NVFP4_FP8"), lambda rows, cols: nvfp4(rows, cols, 32)),
    "GPTQModel's zeros of 0": lambda: make(GPTQMODEL, gptq(store=by_word, lowest=0)),
    "GPTQModel's zeros of 0, in 8 bits": lambda: make(GPTQMODEL | {"bits": 8}, gptq(8, store=by_word, lowest=0)),
    "zeros above 0, from any writer": lambda: make(GPTQ, gptq(lowest=1)),
    "gptq_v2": lambda: make(GPTQ | {"format": "gptq_v2"}, gptq(store=pack, lowest=0)),
    "symmetric gptq_v2 labelled gptq": lambda: make(GPTQ | {"sym": True}, gptq(store=pack)),
    "symmetric gptq labelled gptq_v2": lambda: make(GPTQ | {"sym": True, "checkpoint_format": "gptq_v2"}, gptq()),
    "dynamic": lambda: make(
        GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}, r".*\.up_": {"group_size": 64}, "-:.*o_proj": {}}},
        gptq(),
        down_proj=gptq(8),
        up_proj=gptq(group=64),
        o_proj=plain,
    ),
    "groups that only a pattern tells apart": lambda: make(
        GPTQ | {"group_size": 64, "dynamic": {".*(up|o)_proj": {"group_size": 96}}},
        gptq(group=64),
        up_proj=gptq(group=96),
        o_proj=gptq(group=96),
    ),
    "AutoRound, with its router": lambda: make(
        AUTO_ROUND | {"extra_config": {f"{BLOCK}.gate": {"bits": 8}, ".*self_attn.*": {"bits": 16}}},
        gptq(),
        expert_gate=plain,
        gate=gptq(8),
        o_proj=plain,
    ),
    "AutoRound's own packing": lambda: make(
        AUTO_ROUND | {"packing_format": "auto_round", "sym": False}, gptq(store=pack, lowest=0)
    ),
    "AutoRound as AWQ": lambda: make(AUTO_ROUND | {"packing_format": "auto_round:auto_awq", "sym": False}, awq),
    "a quantized router and shared gate": lambda: make(compressed(Linear=INT4), packed(), gate=packed()),
    "groups that differ in symmetry": lambda: make(
        compressed(Linear=INT4, in_memory_name=INT4 | {"symmetric": False}), packed(), down_proj=packed(lowest=0)
    ),
    "groups that differ in bits": lambda: make(
        compressed(Linear=INT4, o_proj=INT4 | {"num_bits": 8}), packed(), o_proj=packed(8)
    ),
    "another spelling of E4M3": lambda: make(FP8 | {"fmt": "float8_e4m3fn"}, fp8_block),
    "NVFP4 in an FP8 model": lambda: make(mixed({f"{BLOCK}.experts": "NVFP4"}) | FP8, fp8_block, up_proj=nvfp4),
    "MXFP8": lambda: make({"quant_method": "mxfp8"}, mxfp8("weight_scale_inv")),
    "ModelOpt's MXFP8": lambda: make(modelopt("MXFP8"), mxfp8()),
    "compressed-tensors' MXFP8": lambda: make(
        compressed("mxfp8-quantized", Linear=INT4 | {"type": "float", "num_bits": 8}), mxfp8()
    ),
    "ModelOpt's MXFP4": lambda: make(modelopt("W4A16_MXFP4"), mxfp4),
    "ModelOpt's INT4": lambda: make(modelopt("W4A16_AWQ", group_size=32), modelopt_int4),
    "stacked INT4": lambda: stack(make(compressed(Linear=INT4)), packed(), lambda part: part.removeprefix("weight")),
    "stacked INT4 with zeros": lambda: stack(
        make(compressed(Linear=INT4 | {"symmetric": False})), packed(lowest=0), lambda part: f".{part}"
    ),
    "stacked NVFP4": lambda: stack(make(modelopt("NVFP4")), nvfp4, suffixed),
    "stacked NVFP4, transposed": lambda: as_vision_model(stack(make(modelopt("NVFP4")), nvfp4, suffixed, True)),
}

REFUSED = {
    'weight_scale_semantics is "direct"': lambda: make(GPTQMODEL_FP8 | {"weight_scale_semantics": "direct"}, fp8(1)),
    "has a zero point of 0": lambda: make(GPTQ, gptq(lowest=0)),
    "makes every zero point 1, but": lambda: make(
        GPTQ | {"sym": True}, gptq(store=lambda zeros, bits: pack(0 * zeros, bits))
    ),
    "dynamic..*down_proj.bits is 3": lambda: make(GPTQ | {"dynamic": {".*down_proj": {"bits": 3}}}, gptq()),
    'is "NVFP4_SVD", but': lambda: make(mixed({"o_proj": "NVFP4", f"{BLOCK}.experts": "NVFP4_SVD"}), nvfp4),
    "fits two of the schemes": lambda: make(
        compressed(this=INT4 | {"group_size": 64}, that=INT4 | {"group_size": 96}), packed(group=64)
    ),
    "rotations are not served": lambda: make(AUTO_ROUND | {"rotation_config": {"block_size": 32}}, gptq()),
}


def run(folder, *flags, adapter=()):
    with serve(None, folder, "--device", DEVICE, *flags) as daemon:
        return daemon.run(0, {"input": X}, *adapter)["output"]


def decode(folder):
    """Returns what a client gets: the values of each decoded matrix, and None for a tensor that it takes as stored."""
    stream = io.BytesIO(
        subprocess.run([os.environ["MOECTL"], "decode", folder], capture_output=True, check=True).stdout
    )
    tensors = {}
    for entry in map(json.loads, iter(stream.readline, b"")):
        shape = entry.get("shape")
        tensors[entry["name"]] = shape and np.frombuffer(stream.read(4 * np.prod(shape)), np.float32).reshape(shape)
    return tensors


@pytest.mark.parametrize("case", SERVED)
def test_the_daemon_and_a_client_get_the_weights_that_the_writer_meant(case, tmp_path):
    model = SERVED[case]()
    assert relative(run(model.save(tmp_path)), model.evaluate(X.astype(float))) < TOLERANCE

    kept = decode(tmp_path)
    assert f"{ATTENTION}.weight" in kept and not [name for name in kept if ".experts." in name]
    for name, values in kept.items():
        want = model.values[name.removesuffix(".weight")]
        assert relative(model.stored[name] if values is None else values, want) < 1e-6


@pytest.mark.parametrize("message", REFUSED)
def test_what_could_be_misread_is_refused(message, tmp_path):
    with pytest.raises(Failure, match=re.escape(message)):
        run(REFUSED[message]().save(tmp_path))


def test_a_zero_of_0_in_a_top_field_is_the_same_from_any_writer(tmp_path):
    model = make(GPTQ, gptq(lowest=1))
    module = f"{BLOCK}.experts.0.up_proj"
    old = (model.stored[f"{module}.qzeros"][0, 0] >> 28 & 15) + 1
    model.stored[f"{module}.qzeros"][0, 0] |= np.int32(-1 << 28)
    model.values[module][7, :32] += old * float(model.stored[f"{module}.scales"][0, 7])
    assert relative(run(model.save(tmp_path)), model.evaluate(X.astype(float))) < TOLERANCE


def test_an_unknown_scheme_for_attention_stops_only_a_client(tmp_path):
    model = make(mixed({ATTENTION: "NVFP3", BLOCK: "NVFP4"}), nvfp4)
    assert relative(run(model.save(tmp_path)), model.evaluate(X.astype(float))) < TOLERANCE
    with pytest.raises(subprocess.CalledProcessError) as failure:
        decode(tmp_path)
    assert b'o_proj.quant_algo is "NVFP3"' in failure.value.stderr


def test_ue8m0_rounds_the_scales_of_activations_to_powers_of_two(tmp_path):
    """Inputs that E4M3 holds exactly stay exact only under such a scale."""
    model = make(FP8, up_proj=fp8_block)
    x = np.round(4 * X).clip(-15, 15) / np.float32(4)
    errors = []
    for scale_format in ("ue8m0", None):
        model.config["quantization_config"] = FP8 | {"scale_fmt": scale_format}
        with serve(None, model.save(tmp_path), "--device", DEVICE, "--activations", "quantized") as daemon:
            errors.append(relative(daemon.run(0, {"input": x})["output"], model.evaluate(x.astype(float))))
    assert errors[0] < TOLERANCE < errors[1]


# ---- Fused adapters ----

GROUPED, DEALT = {"lora_B_layout": "grouped_by_expert"}, {"lora_B_layout": "rank_major"}
UNSLOTH = {"auto_mapping": {"unsloth_fixed": True}}
EACH = {"unsloth_fused_expert_lora": {"parameters": {"gate_up_proj": DEALT, "down_proj": GROUPED}}}


@pytest.mark.parametrize(
    ("keys", "grouped"),
    [
        ({"init_lora_weights": "nora"}, ()),
        (UNSLOTH, ("gate", "down")),
        (UNSLOTH | DEALT, ()),
        ({"auto_mapping": {"unsloth_fixed": True} | DEALT}, ()),
        (GROUPED, ("gate", "down")),
        (UNSLOTH | EACH, ("down",)),
    ],
)
def test_the_columns_of_a_fused_adapter_are_read_in_the_order_written(keys, grouped, tmp_path):
    model, rank, factors = make(), 2, {}
    model.save(tmp_path)
    for wrapper, roles, rows, cols in (".base_layer", ["gate", "up"], 2 * WIDTH, HIDDEN), ("", ["down"], HIDDEN, WIDTH):
        a, b = (rng.standard_normal((EXPERTS, *shape), np.float32) / 4 for shape in ((rank, cols), (rows, rank)))
        name = f"base_model.model.{BLOCK}.experts{wrapper}"
        factors[f"{name}.lora_A.weight"] = a.reshape(-1, cols)
        factors[f"{name}.lora_B.weight"] = b.transpose((1, 0, 2) if roles[0] in grouped else (1, 2, 0)).reshape(
            rows, -1
        )
        for expert in range(EXPERTS):
            for role, update in zip(roles, np.split(b[expert] @ a[expert], len(roles)), strict=True):
                model.values[f"{BLOCK}.experts.{expert}.{role}_proj"] += update

    adapter = tmp_path / "tuned"
    adapter.mkdir()
    config = {"peft_type": "LORA", "peft_version": "0.19.1", "r": rank, "lora_alpha": rank}
    config["target_parameters"] = ["experts.gate_up_proj", "experts.down_proj"]
    (adapter / "adapter_config.json").write_text(json.dumps(config | keys))
    save(adapter / "adapter_model.safetensors", factors)
    got = run(tmp_path, "--adapter", str(adapter), adapter=("--adapter", "tuned"))
    assert relative(got, model.evaluate(X.astype(float))) < TOLERANCE
