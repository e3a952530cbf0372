"""What llama.cpp's converter needs to take a tiny model of each MoE type of transformers, and what it then writes."""

from dataclasses import dataclass, field, replace

from cases import Changes

Keys = dict[str, object]

# The converter assumes published sizes for the other tensors, which moed does not read.
KEPT = r"(expert|put_linear|router|\.gate\.w|gate\.wg|share|score|\.moe\.|indexer)"


@dataclass(frozen=True)
class Conversion:
    model_type: str
    architecture: str
    changes: Changes = field(default_factory=Changes)  # to the saved model. None alters what its MoE blocks compute.
    keys: Keys = field(default_factory=dict)  # of the tiny model itself

    def all_changes(self) -> Changes:
        return replace(self.changes, kept=self.changes.kept or KEPT)


_BAILING: Keys = {"num_experts": 8, "num_shared_experts": 2, "score_function": "sigmoid"}
_KDA: Keys = {"full_attn_layers": [4], "kda_layers": [1, 2, 3], "head_dim": 8, "num_heads": 2}
_LINEAR: Keys = {"linear_attn_config": _KDA | {"short_conv_kernel_size": 4}, "first_k_dense_replace": 1}
_BAILING_HYBRID: Keys = _BAILING | _LINEAR | {"no_kda_lora": True, "norm_topk_prob": True, "n_group": 4}
_BAILING_HYBRID |= {"gated_attention_proj_granularity_type": "head_wise", "moe_shared_expert_intermediate_size": 48}
_DOTS3: Keys = {"scoring_func": "sigmoid", "swa_qk_nope_head_dim": 8, "swa_qk_rope_head_dim": 8, "swa_head_dim": 16}
_DOTS3 |= {"swa_num_attention_heads": 2, "sliding_window_size": 8, "swa_kv_lora_rank": 16, "swa_v_head_dim": 16}
_DOTS3 |= {"swa_q_lora_rank": 16}
_HUNYUAN: Keys = {"moe_intermediate_size": [40] * 4, "moe_topk": [2] * 4, "num_shared_expert": [1] * 4}
_MIMO: Keys = {"swa_head_dim": 24, "swa_num_attention_heads": 4, "swa_v_head_dim": 16, "swa_num_key_value_heads": 2}
_MIMO |= {"hybrid_layer_pattern": [0, 1, 1, 1], "swa_rope_theta": 1e4, "rope_theta": 1e4, "rope_parameters": None}
_MIMO |= {"partial_rotary_factor": 0.5, "topk_method": "noaux_tc", "scoring_func": "sigmoid", "n_shared_experts": None}
_MINIMAX: Keys = {
    f"layernorm_{part}_{factor}": 1.0
    for part in ("full_attention", "linear_attention", "mlp")
    for factor in ("alpha", "beta")
}
_SPARSE = {f"sparse_{key}": 2 for key in ("num_index_heads", "index_dim", "block_size", "topk_blocks", "local_block")}
_MINIMAX_M3: Keys = {"sparse_attention_config": _SPARSE | {"sparse_attention_freq": [1] * 4}}
_MINIMAX_M3 |= {"moe_layer_freq": [1] * 4, "n_shared_experts": 1, "scoring_func": "sigmoid"}
_OCR: Keys = {"qk_rope_head_dim": 0, "qk_nope_head_dim": 0, "first_k_dense_replace": 1}
_SIGMOID: Keys = {"scoring_func": "sigmoid"}
_STEP: Keys = {"num_attention_groups": 2, "moe_num_experts": 8, "moe_top_k": 2, "norm_expert_weight": True}
_STEP |= {"rope_theta": 1e4}

# These keys make Kimi K3 or K3.1 of a tiny kimi_linear, once it has the tensors of a latent space.
KIMI_K3: Keys = _LINEAR | {"moe_router_activation_func": "sigmoid", "mla_use_nope": True, "attn_res_block_size": 2}
KIMI_K3 |= {"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.0}
KIMI_K3 |= {"routed_expert_hidden_size": 32, "latent_moe_use_norm": True, "num_expert_group": 1, "topk_group": 1}
KIMI_K3 |= {"dsa_config": {"dsa_layers": [4], "index_num_heads": 2, "index_head_dim": 16, "index_topk": 4}}

# Mistral's params.json for the tiny models.
_MOE: Keys = {"num_experts": 8, "num_experts_per_tok": 2, "expert_hidden_dim": 24, "routed_scale": 1.7}
_MOE |= {"num_shared_experts": 2, "num_expert_groups": 4, "num_expert_groups_per_tok": 2, "first_k_dense_replace": 1}
_YARN: Keys = {"factor": 2, "beta": 32, "alpha": 1, "apply_scale": False, "original_max_position_embeddings": 64}
_PARAMS: Keys = {"dim": 32, "n_layers": 4, "n_heads": 2, "hidden_dim": 40, "norm_eps": 1e-6, "vocab_size": 64}
_PARAMS |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 16, "moe": _MOE, "yarn": _YARN}
_DSA: Keys = {"n_heads": 2, "head_dim": 16, "topk": 4, "match_nope": True, "ssmax_scaling": True}
_LARGE4_PARAMS: Keys = _PARAMS | {"dsa": _DSA, "softmax_tanh_gating": 30.0}

_GEMMA_BLOCK = r"experts|router|\.mlp\.|feedforward_layernorm"

# Files of DiffusionGemma come from a proposed class of the converter, which leaves the MoE blocks to Gemma 4's.
_DIFFUSION_GEMMA = Changes(
    {"num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0},
    saved_as="Gemma4ForConditionalGeneration",
    architecture="diffusion-gemma",
    kept=rf"decoder\.layers.*({_GEMMA_BLOCK})",
    renamed={r"decoder\.": ""},
)

# transformers lacks the first Ling. Its block is Hunyuan's if it renormalises, and DeepSeek-V2's if not.
_LING = Changes(
    {"first_k_dense_replace": 0, "num_experts": 8, "moe_intermediate_size": 24, "num_shared_experts": 1},
    saved_as="BailingMoeForCausalLM",
    renamed={"shared_mlp": "shared_experts", r"\.wg": ""},
)
_LING_RENORMALISED = replace(_LING, config=_LING.config | {"norm_topk_prob": True, "num_experts_per_tok": 2})

_KIMI_K25 = Changes(saved_as="KimiK25ForConditionalGeneration", renamed={"blocks": "layers"})
_OCR2 = Changes(_OCR | {"architectures": ["DeepseekV2ForCausalLM"]}, saved_as="DeepseekOCR2ForCausalLM")
_ONE_GROUP: Keys = {"n_group": 1, "topk_group": 1}

# The changes add keys that a published config has and transformers does not write. The keys of a tiny model set each
# rule that the converter leaves out or refuses, since no published model has another value.
CONVERSIONS = [
    Conversion("afmoe", "afmoe", Changes({"route_norm": True, "score_func": "sigmoid"})),
    Conversion("bailing_hybrid", "bailingmoe3", Changes(_BAILING_HYBRID, saved_as="BailingMoeV3ForCausalLM")),
    Conversion("beam", "beam"),
    Conversion("cohere2_moe", "cohere2moe"),
    Conversion("cohere2_moe", "cohere2moe", keys={"norm_topk_prob": False}),
    Conversion("cohere2_moe", "cohere2moe", keys={"norm_topk_prob": False, "expert_selection_fn": "sigmoid"}),
    Conversion("dbrx", "dbrx"),
    Conversion("deepseek_ocr2", "deepseek2-ocr", _OCR2),
    Conversion("deepseek_v2", "bailingmoe", _LING, {"routed_scaling_factor": 1.0}),
    Conversion("deepseek_v2", "deepseek2", keys={"topk_method": "group_limited_greedy", "num_experts_per_tok": 3}),
    Conversion("deepseek_v3", "deepseek2"),
    Conversion("deepseek_v32", "deepseek32"),
    Conversion("diffusion_gemma", "diffusion-gemma", _DIFFUSION_GEMMA),
    Conversion("dots1", "dots1", Changes(_SIGMOID)),
    Conversion("dots3_note", "dots3note", Changes(_DOTS3, flat=True), _ONE_GROUP),
    Conversion("ernie4_5_moe", "ernie4_5-moe"),
    Conversion("exaone_moe", "exaone-moe", Changes(_SIGMOID)),
    Conversion("flint", "flint", Changes({"no_rope_layer_indices": []})),
    Conversion("gemma4", "gemma4", Changes(kept=_GEMMA_BLOCK)),
    Conversion("glm4_moe", "glm4moe"),
    Conversion("glm4_moe_lite", "deepseek2"),
    Conversion("glm4v_moe", "glm4moe"),
    Conversion("glm5_next", "glm5-next", Changes(_LINEAR | {"mla_use_nope": True})),
    Conversion("glm_moe_dsa", "glm-dsa"),
    Conversion("gpt_oss", "gpt-oss", keys={"swiglu_limit": 7.0}),
    Conversion("granitemoe", "granitemoe"),
    Conversion("granitemoe_swa", "granite_swa"),
    Conversion("granitemoehybrid", "granitehybrid"),
    Conversion("granitemoeshared", "granitemoe"),
    Conversion("hunyuan_v1_moe", "bailingmoe", _LING_RENORMALISED),
    Conversion("hunyuan_v1_moe", "hunyuan-moe", Changes(_HUNYUAN)),
    Conversion("hy_v3", "hy_v3"),
    Conversion("hy_v4", "hy_v4", Changes(renamed={"experts.linear_gate": "experts.gate_proj"})),
    Conversion("jamba", "jamba"),
    Conversion("kimi_k25", "deepseek2", _KIMI_K25, {"model_type": "deepseek_v3"}),
    Conversion("kimi_linear", "kimi-linear", Changes(_LINEAR | {"moe_router_activation_func": "sigmoid"}), _ONE_GROUP),
    Conversion("laguna", "laguna"),
    Conversion("lfm2_moe", "lfm2moe", keys={"routed_scaling_factor": 1.0}),
    Conversion("llama4", "llama4"),
    Conversion("mellum", "mellum"),
    Conversion("mimo_v2_flash", "mimo2", Changes(_MIMO), {"routed_scaling_factor": 1.0}),
    Conversion("minimax", "minimax-01", Changes(_MINIMAX | {"rotary_dim": 8}, saved_as="MiniMaxText01ForCausalLM")),
    Conversion("minimax_m2", "minimax-m2", Changes({"rotary_dim": 8})),
    Conversion("minimax_m3_vl", "minimax-m3", Changes(_MINIMAX_M3), {"swiglu_limit": 7.0}),
    Conversion("mistral3", "mistral3", keys={"model_type": "mixtral"}),
    Conversion("mistral3", "mistral4", keys={"model_type": "mistral4"}),
    Conversion("mistral_large4", "mistral-large4", Changes(params=_LARGE4_PARAMS)),
    Conversion("mistral_large4", "deepseek2", Changes(params=_PARAMS, kept=r"experts|\.gate\.")),
    Conversion("mixtral", "llama"),
    Conversion("nemotron_h", "nemotron_h_moe"),
    Conversion("olmoe", "olmoe"),
    Conversion("param2moe", "glm4moe"),
    Conversion("phimoe", "phimoe", Changes({"original_max_position_embeddings": 128}, saved_as="PhiMoEForCausalLM")),
    Conversion("qwen2_moe", "qwen2moe"),
    Conversion("qwen3_5_moe", "qwen35moe"),
    Conversion("qwen3_moe", "qwen3moe", keys={"norm_topk_prob": True}),
    Conversion("qwen3_next", "qwen3next"),
    Conversion("qwen3_omni_moe", "qwen3vlmoe"),
    Conversion("qwen3_vl_moe", "qwen3vlmoe", Changes(transposed=["experts"])),
    Conversion("qwen4_exp", "qwen4exp"),
    Conversion("sarvam_mla", "deepseek2"),
    Conversion("sarvam_moe", "bailingmoe2", Changes(_BAILING, saved_as="SarvamMoEForCausalLM")),
    Conversion("sarvam_moe", "glm4moe"),
    Conversion("solar_open", "glm4moe"),
    Conversion("step3p7", "step35", Changes(_STEP)),
    Conversion("unlimited_ocr", "deepseek2-ocr", Changes(_OCR, saved_as="UnlimitedOCRForCausalLM")),
]
