"""The families that transformers lacks: a tiny config for each, and how to build its makers' own MoE block.

The makers' code is imported from packages named after the families, which the caller puts on the path.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from unittest.mock import MagicMock

import torch
from torch import nn

from families import Dims, Json

Blocks = dict[int, nn.Module]  # by layer number


@dataclass(frozen=True)
class Maker:
    config: Callable[[Dims, Json], Json]  # config.json, given a case's keys for the language model
    blocks: Callable[[Json], Blocks]  # in float32, from config.json
    prefix: str  # of a block's tensors in the published checkpoint, with {} for the layer
    select_bias: str
    score: str = "sigmoid"


def _import(name: str, *unused: str) -> ModuleType:
    """`unused` are modules that it imports for attention, vision or GPU kernels, and which need not be installed."""
    sys.modules.update({module: MagicMock() for module in unused})
    return import_module(name)


def _ling_config(d: Dims, keys: Json) -> Json:
    return keys | {
        "architectures": ["BailingMoeV2ForCausalLM"],
        "model_type": "bailing_moe",
        "num_hidden_layers": 2,
        "hidden_size": d.hidden,
        "moe_intermediate_size": d.inter,
        "num_experts": d.experts,
        "num_experts_per_tok": d.top_k,
        "n_group": d.groups,
        "topk_group": d.top_groups,
        "score_function": "sigmoid",
    }


def _ling_blocks(keys: Json) -> Blocks:
    code = _import("bailing_moe.modeling_bailing_moe_v2")
    config = code.BailingMoeV2Config(**keys)
    layers = range(config.first_k_dense_replace, config.num_hidden_layers)
    return {layer: code.BailingMoeV2SparseMoeBlock(config) for layer in layers}


def _deepseek_config(d: Dims, keys: Json) -> Json:
    text = {
        "model_type": "deepseek_v41_text",
        "num_hidden_layers": 1,
        "hidden_size": d.hidden,
        "hidden_act": "silu",
        "moe_intermediate_size": d.inter,
        "n_routed_experts": d.experts,
        "n_shared_experts": 1,
        "num_experts_per_tok": d.top_k,
        "norm_topk_prob": True,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": 2.0,
        "topk_method": "noaux_tc",
    }
    return {"architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "text_config": text | keys}


def _deepseek_blocks(keys: Json) -> Blocks:
    """The makers' code has its own names for the config's keys."""
    code, text = _import("deepseek_v41.model", "engram", "image_processor", "kernel", "vision"), keys["text_config"]
    code.default_dtype = torch.float32
    args = code.ModelArgs(
        expert_dtype=None,
        vision_n_layers=1,
        n_layers=text["num_hidden_layers"],
        dim=text["hidden_size"],
        moe_inter_dim=text["moe_intermediate_size"],
        n_routed_experts=text["n_routed_experts"],
        n_shared_experts=text["n_shared_experts"],
        n_activated_experts=text["num_experts_per_tok"],
        norm_topk_prob=text["norm_topk_prob"],
        route_scale=text["routed_scaling_factor"],
        score_func=text["scoring_func"],
        swiglu_limit=text["swiglu_limit"],
    )
    return {layer: code.MoE(layer, args) for layer in range(args.n_layers)}


def _kimi_config(d: Dims, keys: Json) -> Json:
    text = {
        "model_type": "kimi_linear",
        "num_hidden_layers": 2,
        "hidden_size": d.hidden,
        "hidden_act": "situ",
        "routed_expert_hidden_size": d.hidden - 16,
        "moe_intermediate_size": d.inter,
        "num_experts": d.experts,
        "num_experts_per_token": d.top_k,
        "moe_renormalize": True,
        "moe_router_activation_func": "sigmoid",
    }
    return {"architectures": ["KimiK3ForConditionalGeneration"], "model_type": "kimi_k3", "text_config": text | keys}


def _kimi_blocks(keys: Json) -> Blocks:
    code = _import("kimi_k3.modeling_kimi_linear", "fla.modules", "fla.ops.kda", "fla.ops.utils.index", "fla.utils")
    config = code.KimiLinearConfig(**keys["text_config"])
    layers = range(config.first_k_dense_replace, config.num_hidden_layers)
    return {layer: code.KimiSparseMoeBlock(config) for layer in layers}


MAKERS = {
    "bailing_moe": Maker(_ling_config, _ling_blocks, "model.layers.{}.mlp", "gate.expert_bias"),
    "deepseek_v41": Maker(_deepseek_config, _deepseek_blocks, "layers.{}.ffn", "gate.bias", "sqrtsoftplus"),
    "kimi_k3": Maker(
        _kimi_config, _kimi_blocks, "language_model.model.layers.{}.block_sparse_moe", "gate.e_score_correction_bias"
    ),
}
