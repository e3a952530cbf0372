"""Finds the MoE model types of the installed transformers, and builds a tiny model of any of them."""

from __future__ import annotations

import dataclasses
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

Keys = dict[str, Any]

LAYERS = 4
HIDDEN = 32
LIMIT = 0.7  # low enough that a clamp bites

# Each value goes to those of its keys that a config has. No two rules of the router are left at a neutral value.
_VALUES: list[tuple[Any, str]] = [
    (64, "vocab_size vocab_size_per_layer_input max_seq_len"),
    (HIDDEN, "hidden_size d_model out_hidden_size output_dim projection_hidden_size"),
    (LAYERS, "num_hidden_layers n_layers num_layers num_decoder_layers"),
    (40, "intermediate_size intermediate_size_mlp dense_intermediate_size d_ff ffn_hidden_size"),
    (24, "moe_intermediate_size expert_ffn_hidden_size"),
    (16, "shared_expert_intermediate_size shared_intermediate_size share_expert_dim"),
    (16, "shared_experts_intermediate_size moe_shared_expert_intermediate_size"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts"),
    (2, "n_shared_experts num_shared_experts moe_num_shared_experts"),
    (4, "n_group zero_expert_num"),
    (2, "topk_group"),
    (1.7, "routed_scaling_factor route_scale router_scaling_factor moe_routed_scaling_factor"),
    (1.7, "moe_router_scaling_factor"),
    (LIMIT, "swiglu_limit"),
    (1, "first_k_dense_replace num_dense_layers"),
    (True, "enable_moe_block"),
    (2, "num_attention_heads num_key_value_heads n_heads num_heads kv_n_heads index_n_heads"),
    (2, "linear_num_heads linear_num_key_heads linear_num_value_heads"),
    (16, "head_dim global_head_dim v_head_dim d_kv index_head_dim kv_lora_rank q_lora_rank o_lora_rank"),
    (8, "qk_rope_head_dim qk_nope_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim"),
    (0, "pad_token_id num_nextn_predict_layers hidden_size_per_layer_input"),
    (1, "bos_token_id eos_token_id"),
]

# For a tower of a multimodal model, which is built but never run.
_TOWER: Keys = {"hidden_size": HIDDEN, "intermediate_size": 16, "num_hidden_layers": 1, "depth": 1, "num_heads": 2}
_TOWER |= {"num_attention_heads": 2, "num_key_value_heads": 2, "out_hidden_size": HIDDEN, "embed_dim": HIDDEN}
_TOWER |= {"encoder_layers": 1, "d_model": HIDDEN, "encoder_attention_heads": 2, "downsample_hidden_size": 8}

_MAMBA: Keys = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 8}
_INDEXER: Keys = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
_INDEXER |= {"indexer_compress_ratio": 2}
_ROPE: Keys = {"rope_type": "default", "rope_theta": 1e4}
_LIMITS = [0, LIMIT, 0, 2 * LIMIT]

# What the language model of a type needs besides.
_OWN_KEYS: dict[str, Keys] = {
    "bailing_hybrid": {"expert_swiglu_limit_list": _LIMITS, "share_expert_swiglu_limit_list": _LIMITS[::-1]},
    "deepseek_ocr2": {"mlp_layer_types": ["dense"] + ["sparse"] * 3},
    "dots3_note": {"use_sliding_window": False},
    "glm4v_moe": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "glm5_next": {"qk_rope_head_dim": 0},
    "hy_v4_vl": {"rope_parameters": _ROPE | {"mrope_section": [2, 1, 1]}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mimo_v2_flash": {"head_dim": 24, "num_attention_heads": 4},
    "qwen4_exp": _INDEXER,
    "granitemoehybrid": _MAMBA | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "step3p7": {
        "swiglu_limits": _LIMITS,
        "swiglu_limits_shared": _LIMITS[::-1],
        "moe_layers_enum": "1,2,3",
        "sliding_window": 8,
    },
}

# What the outermost config of a type needs besides.
_WRAPPER_KEYS: dict[str, Keys] = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots3_note": {
        "audio_config": {"adapter_input_size": HIDDEN, "adapter_output_size": HIDDEN},
        "vision_config": {
            "pyramid_num_routed": [4],
            "moe_intermediate_size": 8,
            "adapter_in_dim": HIDDEN,
            "adapter_out_dim": HIDDEN,
        },
    },
    "qwen3_omni_moe": {"enable_audio_output": False},
}

_MAPPINGS = ("IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MULTIMODAL_LM", "TOKEN_CLASSIFICATION")
_HAS_EXPERTS = re.compile(r"^    \w*(num|n)_\w*experts\w*:", re.MULTILINE)


def moe_types() -> list[str]:
    """Those whose config counts experts. Reading the sources is much quicker than importing them."""
    sources = Path(transformers.__file__).parent.glob("models/*/configuration_*.py")
    modules = {source.parent.name for source in sources if _HAS_EXPERTS.search(source.read_text())}
    known = transformers.CONFIG_MAPPING.keys()
    types = {model_type_to_module_name(name): name for name in sorted(known, key=len, reverse=True)}
    return sorted(module if module in known else types[module] for module in modules)


def _fields(config_class: Any) -> set[str]:
    return {field.name for field in dataclasses.fields(config_class)}


def _tiny_keys(config_class: Any, own: Keys, is_tower: bool = False) -> Keys:
    fields = _fields(config_class)
    values = _TOWER if is_tower else {key: value for value, keys in _VALUES for key in keys.split()}
    keys = {key: value for key, value in values.items() if key in fields}
    language = [name for name in config_class.sub_configs if name in ("text_config", "thinker_config")]
    for name, sub_class in config_class.sub_configs.items():
        if name in language and "model_type" in own:
            sub_class = transformers.CONFIG_MAPPING[own["model_type"]]
        if name in language:
            keys[name] = _tiny_keys(sub_class, own, is_tower)
        elif dataclasses.is_dataclass(sub_class):
            keys[name] = _tiny_keys(sub_class, {}, is_tower or name not in ("attn_config", "ffn_config"))
        elif name == "vision_config":  # of any type
            keys[name] = _TOWER | {"head_dim": 16}
    return keys if language else keys | own


def tiny_config(model_type: str, text_keys: Keys | None = None) -> Any:
    config_class = transformers.CONFIG_MAPPING[model_type]
    keys = _tiny_keys(config_class, _OWN_KEYS.get(model_type, {}) | (text_keys or {}))
    for name, value in _WRAPPER_KEYS.get(model_type, {}).items():
        keys[name] = keys.get(name, {}) | value if isinstance(value, dict) else value
    return config_class(**keys)


def model_class(model_type: str) -> Any:
    mappings = (getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES") for kind in _MAPPINGS)
    return getattr(transformers, next(mapping[model_type] for mapping in mappings if model_type in mapping))


def tiny_model(model_type: str, text_keys: Keys | None = None) -> Any:
    """Every tensor of its MoE blocks is large enough to matter, where transformers would leave some at zero."""
    torch.manual_seed(0)
    config = tiny_config(model_type, text_keys)
    with torch.device("meta"):
        sizes = {name: tensor.numel() for name, tensor in model_class(model_type)(config).named_parameters()}
    assert sum(sizes.values()) < 20e6, f"{max(sizes, key=sizes.__getitem__)} needs a smaller size here"

    model = model_class(model_type)._from_config(config, dtype=torch.float32, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and re.search(r"experts|router|\.gate\.|shared_|expert_bias|e_score", name):
            tensor.normal_(1 if "scale" in name else 0, 0.25)
    return model
