"""Model families: a tiny config for each, where its MoE blocks live, and how to run one."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

Json = dict[str, Any]
Tensors = dict[str, Tensor]
VOCAB = 32


@dataclass(frozen=True)
class Dims:
    """The sizes that vary between cases."""

    hidden: int
    inter: int
    experts: int
    top_k: int
    groups: int = 1  # routing groups
    top_groups: int = 1
    quant_group: int = 32  # input columns per scale, in formats that let one choose


@dataclass(frozen=True)
class Family:
    """How one architecture is built and how its published checkpoints are laid out."""

    model_class: str
    config: Callable[[Dims], Json]  # the language model's config
    probe: str  # a tensor that published checkpoints hold under every MoE block
    wrapper: Json | None = None  # multimodal config that nests the above as text_config
    rename: tuple[str, str] = ("", "")  # regex: block path in memory -> prefix on disk
    router: str = "gate"
    score: str = "softmax"  # softmax | sigmoid | sqrtsoftplus | sparsemixer
    transposed: bool = False  # fused experts are [E, in, out] in memory
    gain: float = 1.5  # standard deviation of the gate and up pre-activations
    late_scale: float = 1.0  # the block, and not its router, multiplies the weights by this
    fused_on_disk: bool = False  # transformers would un-fuse on save, but the hub is fused
    respell: Callable[[Json], None] | None = None  # saved config keys -> published keys
    relayout: Callable[[Tensors], Tensors] | None = None  # saved tensors -> published tensors
    in_v4: bool = True  # transformers 4.57 has this family too, with blocks at the paths that they have on disk


def _base(d: Dims, layers: int = 2, **extra: Any) -> Json:
    """Shared keys. Attention and embeddings are as small as the classes allow."""
    return {
        "vocab_size": VOCAB,
        "hidden_size": d.hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 8,
        "max_position_embeddings": 128,
        "num_experts_per_tok": d.top_k,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **extra,
    }


def _local(d: Dims, **extra: Any) -> Json:
    """Mixtral-style keys: intermediate_size is the expert width."""
    return _base(d, intermediate_size=d.inter, num_local_experts=d.experts, **extra)


def _qwen(d: Dims, **extra: Any) -> Json:
    """Qwen-style keys: intermediate_size belongs to the dense layers and is a decoy."""
    return _base(d, intermediate_size=16, moe_intermediate_size=d.inter, num_experts=d.experts, **extra)


def _routed(d: Dims, **extra: Any) -> Json:
    """DeepSeek-style keys, with one leading dense layer."""
    keys = {
        "layers": 3,
        "first_k_dense_replace": 1,
        "intermediate_size": 16,
        "moe_intermediate_size": d.inter,
        "n_routed_experts": d.experts,
        "n_shared_experts": 1,
        "n_group": d.groups,
        "topk_group": d.top_groups,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
    }
    return _base(d, **(keys | extra))


def _without(keys: Json, *names: str) -> Json:
    return {k: v for k, v in keys.items() if k not in names}


_MLA = {
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 8,
    "v_head_dim": 4,
    "num_key_value_heads": 2,
}
_DELTA_NET = {
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
_QWEN_VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "out_hidden_size": 8,
    "num_position_embeddings": 4,
}
_LLAMA_VISION = {
    "hidden_size": 8,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "image_size": 8,
    "patch_size": 2,
    "num_attention_heads": 2,
    "vision_output_dim": 8,
    "projector_input_dim": 8,
    "projector_output_dim": 8,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 8, "patch_size": 2}
_JAMBA_LAYERS = {"layers": 4, "expert_layer_period": 3, "expert_layer_offset": 0, "attn_layer_period": 2}
_JAMBA_LAYERS |= {"attn_layer_offset": 1, "mamba_d_state": 4, "mamba_expand": 1, "use_mamba_kernels": False}
_OLD_LAYER_NAMES = {"linear_attention": "mamba", "full_attention": "attention"}


def _respell_qwen3(config: Json) -> None:
    config["num_experts"] = config.pop("num_local_experts")


def _respell_qwen3_vl(config: Json) -> None:
    _respell_qwen3(config)
    config["rope_scaling"] = config.pop("rope_parameters")


def _respell_granite(config: Json) -> None:
    config["layer_types"] = [_OLD_LAYER_NAMES[kind] for kind in config["layer_types"]]
    del config["time_step_limit"]


def _respell_llama4(config: Json) -> None:
    del config["moe_layers"]  # must then be derived from interleave_moe_layer_step


def _respell_nemotron(config: Json) -> None:
    letters = {"linear_attention": "M", "moe": "E", "full_attention": "*", "mlp": "-"}
    kinds = config.pop("layers_block_type")
    if config["moe_latent_size"]:  # both spellings are published; the latent case takes the list
        config["layers_block_type"] = [_OLD_LAYER_NAMES.get(kind, kind) for kind in kinds]
    else:
        config["hybrid_override_pattern"] = "".join(letters[kind] for kind in kinds)
        config["num_hidden_layers"] = len(kinds)


def _respell_deepseek_v4(config: Json) -> None:
    config["num_hash_layers"] = config.pop("mlp_layer_types").count("hash_moe")


def _transpose_fused(tensors: Tensors) -> Tensors:
    """Qwen3-VL was published with [E, in, out] experts; transformers 5 saves [E, out, in]."""
    return {k: v.mT.contiguous() if ".mlp.experts." in k else v for k, v in tensors.items()}


def _name_mlp_gates(tensors: Tensors) -> Tensors:
    """transformers saves them under the name that attention's gate was published with."""
    return {k.replace("linear_gate", "gate_proj") if ".mlp." in k else k: v for k, v in tensors.items()}


def _strip_model_prefix(tensors: Tensors) -> Tensors:
    return {k.removeprefix("model."): v for k, v in tensors.items()}


_GATE_PROJ, _W1, _FUSED = "experts.0.gate_proj.weight", "experts.0.w1.weight", "experts.gate_up_proj"
_SPARSE = (r"\.mlp$", ".block_sparse_moe")

FAMILIES: dict[str, Family] = {
    "mixtral": Family("MixtralForCausalLM", _local, _W1, rename=_SPARSE),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        lambda d: _without(_qwen(d, shared_expert_intermediate_size=d.inter + 32, norm_topk_prob=False), "head_dim"),
        _GATE_PROJ,
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM", lambda d: _qwen(d, norm_topk_prob=True), _GATE_PROJ, respell=_respell_qwen3
    ),
    "qwen3_next": Family(
        "Qwen3NextForCausalLM", lambda d: _qwen(d, shared_expert_intermediate_size=d.inter, **_DELTA_NET), _GATE_PROJ
    ),
    "qwen3_5_moe": Family(
        "Qwen3_5MoeForConditionalGeneration",
        lambda d: _without(_qwen(d, shared_expert_intermediate_size=d.inter, **_DELTA_NET), "intermediate_size"),
        _FUSED,
        wrapper={"vision_config": _QWEN_VISION},
        fused_on_disk=True,
        in_v4=False,
    ),
    "qwen3_vl_moe": Family(
        "Qwen3VLMoeForConditionalGeneration",
        lambda d: _qwen(d, norm_topk_prob=True),
        _FUSED,
        wrapper={"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
        fused_on_disk=True,
        respell=_respell_qwen3_vl,
        relayout=_transpose_fused,
    ),
    "olmoe": Family(
        "OlmoeForCausalLM",
        lambda d: _without(_base(d, intermediate_size=d.inter, num_experts=d.experts), "head_dim"),
        _GATE_PROJ,
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        lambda d: _without(_local(d, residual_multiplier=0.22), "head_dim"),
        "input_linear.weight",
        router="router",
    ),
    "granitemoehybrid": Family(
        "GraniteMoeHybridForCausalLM",
        lambda d: _without(
            _local(
                d,
                shared_intermediate_size=d.inter + 8,
                residual_multiplier=0.22,
                mamba_n_heads=2,
                mamba_expand=1,
                mamba_d_state=4,
                layer_types=["linear_attention", "full_attention"],
            ),
            "head_dim",
        ),
        "input_linear.weight",
        router="router",
        respell=_respell_granite,
    ),
    "deepseek_v2": Family(
        "DeepseekV2ForCausalLM",
        lambda d: _routed(
            d,
            topk_method="group_limited_greedy",
            n_shared_experts=2,
            norm_topk_prob=False,
            routed_scaling_factor=16.0,
            scoring_func="softmax",
            **_MLA,
        ),
        _GATE_PROJ,
    ),
    "deepseek_v3": Family(
        "DeepseekV3ForCausalLM",
        lambda d: _routed(d, scoring_func="sigmoid", topk_method="noaux_tc", num_nextn_predict_layers=0, **_MLA),
        _GATE_PROJ,
        score="sigmoid",
    ),
    "deepseek_v4": Family(
        "DeepseekV4ForCausalLM",
        lambda d: _base(
            d,
            moe_intermediate_size=d.inter,
            n_routed_experts=d.experts,
            num_hash_layers=1,
            head_dim=16,
            q_lora_rank=8,
            o_groups=1,
            o_lora_rank=8,
            hc_mult=2,
            compress_ratios=[0, 0],
            num_nextn_predict_layers=0,
        ),
        _W1,
        rename=(r"^model\.(.*)\.mlp$", r"\1.ffn"),
        score="sqrtsoftplus",
        gain=7.0,
        respell=_respell_deepseek_v4,
        relayout=_strip_model_prefix,
        in_v4=False,
    ),
    "glm4_moe": Family(
        "Glm4MoeForCausalLM", lambda d: _routed(d, num_nextn_predict_layers=0), _GATE_PROJ, score="sigmoid"
    ),
    "gpt_oss": Family(
        "GptOssForCausalLM",
        lambda d: _local(d, swiglu_limit=7.0, max_position_embeddings=131072),
        _FUSED,
        router="router",
        transposed=True,
        gain=5.0,
    ),
    "llama4": Family(
        "Llama4ForConditionalGeneration",
        lambda d: _local(d, layers=4, interleave_moe_layer_step=2, intermediate_size_mlp=16),
        _FUSED,
        wrapper={"vision_config": _LLAMA_VISION},
        router="router",
        transposed=True,
        respell=_respell_llama4,
    ),
    "phimoe": Family(
        # The published jitter is 0.01; a larger one lets the band hold rivals without near ties.
        "PhimoeForCausalLM",
        lambda d: _without(_local(d, router_jitter_noise=0.2), "head_dim"),
        _W1,
        rename=_SPARSE,
        router="router",
        score="sparsemixer",
    ),
    "switch_transformers": Family(
        "SwitchTransformersForConditionalGeneration",
        lambda d: {
            "vocab_size": VOCAB,
            "d_model": d.hidden,
            "d_ff": d.inter,
            "d_kv": 4,
            "num_heads": 2,
            "num_layers": 2,
            "num_decoder_layers": 2,
            "num_sparse_encoder_layers": 1,
            "num_sparse_decoder_layers": 1,
            "num_experts": d.experts,
            "expert_capacity": 64,
        },
        "experts.expert_0.wi.weight",
        router="router",
    ),
    "nemotron_h": Family(
        "NemotronHForCausalLM",
        lambda d: _without(
            _routed(
                d,
                moe_shared_expert_intermediate_size=2 * d.inter,
                mamba_num_heads=2,
                mamba_head_dim=4,
                n_groups=1,
                ssm_state_size=4,
                hybrid_override_pattern="ME*-E",
                layers=5,
            ),
            "first_k_dense_replace",
        ),
        "experts.0.up_proj.weight",
        rename=(r"^model\.", "backbone."),
        score="sigmoid",
        respell=_respell_nemotron,
        in_v4=False,
    ),
    "minimax_m2": Family(
        "MiniMaxM2ForCausalLM",
        lambda d: _local(d, scoring_func="sigmoid"),
        _W1,
        rename=_SPARSE,
        score="sigmoid",
        in_v4=False,
    ),
    "lfm2_moe": Family(
        "Lfm2MoeForCausalLM",
        lambda d: _qwen(d, layers=3, num_dense_layers=1, layer_types=["conv", "full_attention", "full_attention"]),
        _W1,
        score="sigmoid",
        in_v4=False,
    ),
    "ernie4_5_moe": Family(
        "Ernie4_5_MoeForCausalLM",
        lambda d: _without(
            _base(
                d,
                layers=3,
                intermediate_size=16,
                moe_intermediate_size=d.inter,
                moe_num_experts=d.experts,
                moe_k=d.top_k,
                moe_num_shared_experts=2,
                moe_layer_start_index=1,
                moe_layer_end_index=2,
            ),
            "num_experts_per_tok",
        ),
        _GATE_PROJ,
    ),
    "gemma4": Family(
        "Gemma4ForConditionalGeneration",
        lambda d: _without(
            _base(
                d,
                intermediate_size=d.inter + 16,
                moe_intermediate_size=d.inter,
                num_experts=d.experts,
                top_k_experts=d.top_k,
                enable_moe_block=True,
                hidden_size_per_layer_input=0,
                global_head_dim=8,
                vocab_size_per_layer_input=VOCAB,
                layer_types=["sliding_attention", "full_attention"],
            ),
            "num_experts_per_tok",
        ),
        _FUSED,
        wrapper={},
        router="router",
        in_v4=False,
    ),
    "cohere2_moe": Family(
        "Cohere2MoeForCausalLM",
        lambda d: _base(
            d, intermediate_size=d.inter, num_experts=d.experts, num_shared_experts=2, expert_selection_fn="sigmoid"
        ),
        _GATE_PROJ,
        score="sigmoid",
        late_scale=0.5,
        in_v4=False,
    ),
    "dbrx": Family(
        "DbrxForCausalLM",
        lambda d: {
            "vocab_size": VOCAB,
            "d_model": d.hidden,
            "n_layers": 2,
            "n_heads": 2,
            "attn_config": {"kv_n_heads": 1, "rope_theta": 1e4, "clip_qkv": 8.0},
            "ffn_config": {"ffn_hidden_size": d.inter, "moe_num_experts": d.experts, "moe_top_k": d.top_k},
        },
        "experts.mlp.w1",
        router="router",
        in_v4=False,
    ),
    "hy_v4": Family(
        "HYV4ForCausalLM",
        lambda d: _without(
            _routed(d, swiglu_limit=2.0, index_n_heads=2, index_head_dim=16, **_MLA),
            "first_k_dense_replace",
            "head_dim",
        ),
        _FUSED,
        score="sigmoid",
        relayout=_name_mlp_gates,
        in_v4=False,
    ),
    "minimax_m3_vl": Family(
        "MiniMaxM3SparseForConditionalGeneration",
        lambda d: _local(
            d, layers=3, moe_layer_freq=[0, 1, 1], dense_intermediate_size=16, shared_intermediate_size=40
        ),
        _W1,
        wrapper={"vision_config": _TOWER, "projector_hidden_size": 8},
        rename=(r"^model\.language_model\.(.*)\.mlp$", r"language_model.model.\1.block_sparse_moe"),
        score="sigmoid",
        gain=5.0,
        late_scale=2.0,
        in_v4=False,
    ),
    "mistral4": Family("Mistral4ForCausalLM", lambda d: _without(_routed(d, **_MLA), "head_dim"), _FUSED, in_v4=False),
    "step3p7": Family(
        "Step3p7ForConditionalGeneration",
        lambda d: _base(
            d,
            layers=3,
            moe_layers_enum="1,2",
            intermediate_size=16,
            moe_intermediate_size=d.inter,
            n_routed_experts=d.experts,
            share_expert_dim=40,
            moe_router_scaling_factor=3.0,
            swiglu_limits=[0, 0.5, 0],
            swiglu_limits_shared=[0, 2.0, 1.0],
            sliding_window=8,
        ),
        "gate_proj.weight",
        wrapper={"vision_config": _TOWER},
        rename=(r"language_model\.(.*)\.mlp$", r"\1.moe"),
        score="sigmoid",
        late_scale=3.0,
        in_v4=False,
    ),
    "aria": Family(
        "AriaForConditionalGeneration",
        lambda d: _without(
            _base(d, intermediate_size=d.inter, moe_num_experts=d.experts, moe_topk=d.top_k, mlp_bias=True),
            "num_experts_per_tok",
        ),
        "experts.fc1.weight",
        wrapper={"vision_config": _TOWER, "projector_patch_to_query_dict": {16: 4}},
        rename=(r"^model\.language_model\.", "language_model.model."),
        router="router",
        transposed=True,
        in_v4=False,
    ),
    "jamba": Family(
        "JambaForCausalLM",
        lambda d: _without(_base(d, intermediate_size=d.inter, num_experts=d.experts, **_JAMBA_LAYERS), "head_dim"),
        _GATE_PROJ,
        router="router",
    ),
    "openai_privacy_filter": Family(
        "OpenAIPrivacyFilterForTokenClassification",
        lambda d: _local(d, max_position_embeddings=131072),
        _FUSED,
        router="router",
        transposed=True,
        gain=5.0,
        in_v4=False,
    ),
    "longcat_flash": Family(
        "LongcatFlashForCausalLM",
        lambda d: _without(
            _base(
                d,
                num_layers=2,
                ffn_hidden_size=16,
                expert_ffn_hidden_size=d.inter,
                n_routed_experts=d.experts,
                zero_expert_num=d.experts + 3,
                moe_topk=d.top_k,
                **_MLA,
            ),
            "num_hidden_layers",
            "num_experts_per_tok",
        ),
        _GATE_PROJ,
        router="router",
    ),
}


def moe_blocks(model: nn.Module) -> dict[int, str]:
    """Layer number -> path of the module that owns the experts.

    In an encoder-decoder model the decoder's numbers continue after the encoder's.
    """
    found = {}
    for path, module in model.named_modules():
        if "experts" in module._modules:
            offset = model.config.num_layers if path.startswith("decoder.") else 0
            found[offset + int(re.search(r"\.(\d+)(\.|$)", path)[1])] = path
    return found


def run_block(name: str, model: nn.Module, path: str, x: Tensor, token_ids: Tensor) -> Tensors:
    """Run the library's own MoE block on x [T, H] and record what its router decided."""
    block = model.get_submodule(path)
    router = block.get_submodule(FAMILIES[name].router)
    seen: Json = {}
    hooks = [router.register_forward_hook(lambda _m, _in, out: seen.update(router=out))]
    for linear in ("classifier", "proj"):  # these routers do not return their logits
        if hasattr(router, linear):
            hooks.append(getattr(router, linear).register_forward_hook(lambda _m, _in, out: seen.update(logits=out)))

    batch = x[None].clone()
    if name == "gemma4":
        # There is no MoE module. Silence attention so that the residual stream is x, then
        # take the sum of the dense and routed branches as it enters the closing norm.
        block.self_attn.forward = lambda hidden_states, **_: (torch.zeros_like(hidden_states), None)
        hooks.append(
            block.post_feedforward_layernorm.register_forward_pre_hook(lambda _m, args: seen.update(output=args[0]))
        )
        block(batch)
        output = seen["output"]
    else:
        output = block(batch, input_ids=token_ids[None]) if name == "deepseek_v4" else block(batch)
        output = output[0] if isinstance(output, tuple) else output
    if name == "granitemoehybrid":  # the decoder layer adds a sibling module's result
        output = output + model.get_submodule(path.replace("block_sparse_moe", "shared_mlp"))(batch)
    for hook in hooks:
        hook.remove()

    if name == "dbrx":
        logits = seen["router"]
        weights, ids = block.route_tokens_to_experts(logits)
    elif name.startswith("granitemoe"):
        ids, weights, logits = seen["router"]
    elif name == "llama4":
        scores, logits = seen["router"]
        weights, ids = scores.topk(router.top_k)
    elif name == "switch_transformers":
        weights, one_hot, _ = seen["router"]
        ids = one_hot.argmax(-1)
        logits = seen["logits"]
    else:
        logits, weights, ids = seen["router"]
        logits = seen.get("logits", logits)
    if name == "openai_privacy_filter":  # its router divides the weights by K, and its block multiplies the sum by K
        weights = weights * router.top_k
    ids, order = ids.sort(-1)  # upstream promises no order; the cases use ascending ids
    return {
        "input": x,
        "output": output.reshape(x.shape),
        "router_logits": logits,
        "expert_ids": ids.int(),
        "expert_weights": weights.gather(-1, order) * FAMILIES[name].late_scale,
    }
