"""Tiny models that transformers saves give the same outputs once llama.cpp's converter has made them into GGUF."""

import json

import pytest
import safetensors
import torch

import moed
from cases import Changes
from convert import convert_folder
from support import Daemon
from tiny_models import tiny_model

_PUBLISHED = {"num_experts": 8, "num_shared_experts": 2, "score_function": "sigmoid"}
_LINEAR = {"linear_attn_config": {"full_attn_layers": [4], "kda_layers": [1, 2, 3], "head_dim": 8, "num_heads": 2}}
_LINEAR["linear_attn_config"] |= {"short_conv_kernel_size": 4}
_MIMO = {"swa_head_dim": 24, "swa_num_attention_heads": 4, "swa_v_head_dim": 16, "swa_num_key_value_heads": 2}
_MIMO |= {"hybrid_layer_pattern": [0, 1, 1, 1], "swa_rope_theta": 1e4, "rope_theta": 1e4, "rope_parameters": None}
_MIMO |= {"partial_rotary_factor": 0.5}
_SPARSE = {f"sparse_{key}": 2 for key in ("num_index_heads", "index_dim", "block_size", "topk_blocks", "local_block")}
_SPARSE_LAYERS = {"moe_layer_freq": [1] * 4, "sparse_attention_config": _SPARSE | {"sparse_attention_freq": [1] * 4}}
_STEP = {"num_attention_groups": 2, "moe_num_experts": 8, "moe_top_k": 2, "norm_expert_weight": True, "rope_theta": 1e4}

# Each type's architecture, and the keys that its published config has and transformers does not write.
TYPES = {
    "afmoe": ("afmoe", {"route_norm": True, "score_func": "sigmoid"}),
    "bailing_hybrid": (
        "bailingmoe3",
        _LINEAR
        | _PUBLISHED
        | {
            "no_kda_lora": True,
            "norm_topk_prob": True,
            "n_group": 4,
            "gated_attention_proj_granularity_type": "head_wise",
            "moe_shared_expert_intermediate_size": 48,
        },
    ),
    "beam": ("beam", {}),
    "cohere2_moe": ("cohere2moe", {}),
    "dbrx": ("dbrx", {}),
    "dots1": ("dots1", {"scoring_func": "sigmoid"}),
    "exaone_moe": ("exaone-moe", {"scoring_func": "sigmoid"}),
    "flint": ("flint", {"no_rope_layer_indices": []}),
    "glm4_moe_lite": ("deepseek2", {}),
    "glm5_next": ("glm5-next", _LINEAR | {"mla_use_nope": True, "first_k_dense_replace": 1}),
    "granitemoe_swa": ("granite_swa", {}),
    "granitemoeshared": ("granitemoe", {}),
    "hunyuan_v1_moe": (
        "hunyuan-moe",
        {"moe_intermediate_size": [40] * 4, "moe_topk": [2] * 4, "num_shared_expert": [1] * 4},
    ),
    "hy_v3": ("hy_v3", {}),
    "hy_v4": ("hy_v4", {}),
    "jamba": ("jamba", {}),
    "kimi_linear": ("kimi-linear", _LINEAR | {"moe_router_activation_func": "sigmoid", "first_k_dense_replace": 1}),
    "laguna": ("laguna", {}),
    "mellum": ("mellum", {}),
    "mimo_v2_flash": (
        "mimo2",
        _MIMO | {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "n_shared_experts": None},
    ),
    "minimax_m3_vl": ("minimax-m3", {"n_shared_experts": 1, "scoring_func": "sigmoid"} | _SPARSE_LAYERS),
    "qwen4_exp": ("qwen4exp", {}),
    "sarvam_moe": ("bailingmoe2", _PUBLISHED),
    "solar_open": ("glm4moe", {}),
    "step3p7": ("step35", _STEP),
    "unlimited_ocr": ("deepseek2-ocr", {"qk_rope_head_dim": 0, "qk_nope_head_dim": 0, "first_k_dense_replace": 1}),
}

# The converter writes no key for these rules, since no published model has other values.
PUBLISHED_VALUES = {
    "kimi_linear": {"n_group": 1, "topk_group": 1},
    "mimo_v2_flash": {"routed_scaling_factor": 1.0},
    "minimax_m3_vl": {"swiglu_limit": 7.0},
}

PUBLISHED_CLASSES = {
    "bailing_hybrid": "BailingMoeV3ForCausalLM",
    "sarvam_moe": "SarvamMoEForCausalLM",
    "unlimited_ocr": "UnlimitedOCRForCausalLM",
}

# The converter assumes published sizes for the rest, which moed does not read.
_KEPT = r"(expert|put_linear|router|\.gate\.w|gate\.wg|share|score|\.moe\.|indexer)"


@pytest.mark.parametrize("model_type", TYPES)
def test_the_gguf_of_a_model_computes_what_its_folder_does(model_type, tmp_path):
    architecture, keys = TYPES[model_type]
    folder, file = tmp_path / "folder", tmp_path / "file.gguf"
    tiny_model(model_type, PUBLISHED_VALUES.get(model_type)).save_pretrained(folder)
    if published_class := PUBLISHED_CLASSES.get(model_type):
        config = json.loads((folder / "config.json").read_text()) | {"architectures": [published_class]}
        (folder / "config.json").write_text(json.dumps(config))
    with safetensors.safe_open(folder / "model.safetensors", "pt") as tensors:  # as transformers saves Hunyuan 4
        renamed = {name: name.replace("linear_gate", "gate_proj") for name in tensors.keys() if "s.linear_gate" in name}
    convert_folder(folder, Changes(keys, kept=_KEPT, renamed=renamed), file)

    with Daemon("--model", folder, "--model", file) as daemon:
        client = moed.connect(daemon.socket)
        original, converted = client.model("folder"), client.model("file")
        assert converted.family == f"gguf:{architecture}" and converted.layers.keys() == original.layers.keys()
        for number, layer in original.layers.items():
            x = torch.randn(16, layer.hidden)
            torch.testing.assert_close(converted.layer(number, x), original.layer(number, x), rtol=1e-4, atol=1e-4)
