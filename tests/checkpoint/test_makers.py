"""The conformance cases that their makers' code made, written again as GGUF files. $DEVICE is cpu or cuda."""

import os
from pathlib import Path

import numpy as np
import pytest

from check import serve
from models import Model, floats
from verify import Checkpoint, read_safetensors, relative

DEVICE = os.environ["DEVICE"]
TOLERANCE = 1e-4 if DEVICE == "cpu" else 1.5e-2
CASES = Path(__file__).resolve().parents[1] / "conformance/cases"

ARCHITECTURES = {"deepseek_v41": "deepseek41", "kimi_k3": "kimi-k3"}
KEY_NAMES = {
    "hidden_size": ".embedding_length",
    "n_routed_experts": ".expert_count",
    "num_experts": ".expert_count",
    "num_experts_per_tok": ".expert_used_count",
    "num_experts_per_token": ".expert_used_count",
    "norm_topk_prob": ".expert_weights_norm",
    "moe_renormalize": ".expert_weights_norm",
    "routed_scaling_factor": ".expert_weights_scale",
    "activation_situ_beta": ".activation.situ_beta",
    "activation_situ_linear_beta": ".activation.situ_linear_beta",
    "rms_norm_eps": ".attention.layer_norm_rms_epsilon",
}
TENSOR_NAMES = {
    "gate.weight": "ffn_gate_inp.weight",
    "gate.bias": "exp_probs_b.bias",
    "gate.e_score_correction_bias": "exp_probs_b.bias",
    "gate.bias_vl": "exp_probs_b_vl.bias",
    "routed_expert_down_proj.weight": "ffn_routed_down.weight",
    "routed_expert_up_proj.weight": "ffn_routed_up.weight",
    "routed_expert_norm.weight": "ffn_routed_norm.weight",
}


def write_gguf(path, checkpoint, prefix):
    """The block at `prefix` becomes the file's only layer."""
    keys = {KEY_NAMES[key]: value for key, value in checkpoint.config.items() if key in KEY_NAMES} | {".block_count": 1}
    if limit := checkpoint.key("swiglu_limit"):
        keys[".swiglu_clamp_exp"] = [limit]

    stored = {name.removeprefix(f"{prefix}."): values for name, values in checkpoint.t.items()}
    tensors = {TENSOR_NAMES[name]: values for name, values in stored.items() if name in TENSOR_NAMES}
    experts = [checkpoint.expert(prefix, expert) for expert in range(keys[".expert_count"])]
    shared_expert = checkpoint.mlp(f"{prefix}.shared_experts")
    for role, shared, *routed in zip(("gate", "up", "down"), shared_expert, *experts, strict=True):
        tensors |= {f"ffn_{role}_shexp.weight": shared, f"ffn_{role}_exps.weight": np.stack(routed)}

    tensors = {f"blk.0.{name}": floats(values) for name, values in tensors.items()}
    return Model(ARCHITECTURES[checkpoint.kind], keys, tensors).write(path)


@pytest.mark.parametrize("case", ["deepseek_v41", "deepseek_v41_top1", "kimi_k3"])
def test_a_gguf_gives_the_output_of_the_makers_code(case, tmp_path):
    checkpoint = Checkpoint(CASES / case / "model")
    expected = read_safetensors(CASES / case / "expected.safetensors")
    [(layer, prefix)] = checkpoint.layers().items()
    with serve(None, write_gguf(tmp_path / "m.gguf", checkpoint, prefix), "--device", DEVICE) as daemon:
        got = daemon.run(0, {"input": expected[f"layers.{layer}.input"].astype(np.float32)})
    assert relative(got["output"], expected[f"layers.{layer}.output"]) < TOLERANCE
