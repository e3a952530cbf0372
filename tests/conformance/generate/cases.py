"""The list of cases, with their sizes in the small and the odd set."""

from __future__ import annotations

from dataclasses import dataclass, field

from families import Dims as D
from families import Json


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    small: D
    odd: D
    exercises: str
    format: str = "bf16"  # "bf16" or a key of quant.FORMATS
    config: Json = field(default_factory=dict)  # overrides of the family's config
    shards: int = 1
    native_v5: bool = False  # keep transformers 5's in-memory tensor names and config keys
    mtp_layer: bool = False  # append a multi-token-prediction layer, which is not served
    bias_offset: float = 0.0  # added to every entry of the selection bias
    lora: str | None = None  # per_expert | fused | fused_v020
    rslora: bool = False


ONE = {"num_hidden_layers": 1}
ONE_AFTER_DENSE = {"num_hidden_layers": 2}

CASES = [
    Case(
        "mixtral_sharded",
        "mixtral",
        D(64, 32, 8, 2),
        D(40, 27, 11, 3),
        "w1/w3/w2 names; softmax, always renormalised; shards with an index",
        shards=3,
    ),
    Case(
        "qwen2_moe",
        "qwen2_moe",
        D(64, 32, 8, 4),
        D(36, 20, 35, 5),
        "sigmoid-gated shared expert; decoder_sparse_step and mlp_only_layers; no renormalisation",
        config={"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    Case("qwen3_moe_norm", "qwen3_moe", D(64, 16, 16, 4), D(28, 12, 130, 9), "norm_topk_prob true"),
    Case(
        "qwen3_moe_nonorm",
        "qwen3_moe",
        D(64, 32, 8, 2),
        D(52, 35, 7, 3),
        "norm_topk_prob false",
        config={"norm_topk_prob": False},
    ),
    Case(
        "qwen3_moe_fused",
        "qwen3_moe",
        D(64, 24, 8, 2),
        D(44, 26, 13, 5),
        "transformers 5's own layout: fused [E,2I,H] experts and the key num_local_experts",
        native_v5=True,
    ),
    Case(
        "qwen3_next", "qwen3_next", D(64, 16, 16, 4), D(28, 12, 72, 10), "gated shared expert with renormalised top-k"
    ),
    Case(
        "qwen3_5_moe",
        "qwen3_5_moe",
        D(64, 24, 8, 2),
        D(40, 22, 34, 7),
        "text_config; model.language_model prefix; fused [E,2I,H]; renormalised with no key saying so",
    ),
    # H must differ from both I and 2I here: transformers 5 guesses the orientation from the shape.
    Case(
        "qwen3_vl_moe",
        "qwen3_vl_moe",
        D(64, 24, 8, 2),
        D(44, 18, 12, 5),
        "same names as qwen3_5_moe but stored [E,H,2I] and [E,I,H]",
    ),
    Case("olmoe", "olmoe", D(64, 16, 16, 4), D(36, 17, 45, 7), "expert width is intermediate_size; no renormalisation"),
    Case(
        "granitemoe",
        "granitemoe",
        D(64, 32, 8, 2),
        D(36, 20, 40, 6),
        "input_linear/output_linear; residual_multiplier is outside the block",
    ),
    Case(
        "granitemoehybrid",
        "granitemoehybrid",
        D(64, 32, 8, 3),
        D(44, 20, 18, 5),
        "fused shared_mlp stored beside the block",
    ),
    Case(
        "deepseek_v2",
        "deepseek_v2",
        D(64, 16, 16, 4, 4, 2),
        D(36, 20, 40, 6, 5, 3),
        "group_limited_greedy; routed_scaling_factor; two shared experts in one MLP",
    ),
    Case(
        "deepseek_v2_greedy",
        "deepseek_v2",
        D(64, 32, 8, 3),
        D(44, 22, 14, 5),
        "topk_method greedy, as in V2-Lite",
        config={"topk_method": "greedy", "routed_scaling_factor": 1.0},
    ),
    Case(
        "deepseek_v3",
        "deepseek_v3",
        D(64, 16, 16, 4, 4, 2),
        D(36, 12, 54, 7, 6, 3),
        "sigmoid, selection bias, top-2-sum groups, first_k_dense_replace; an MTP layer to leave out",
        mtp_layer=True,
    ),
    Case(
        "deepseek_v4",
        "deepseek_v4",
        D(64, 32, 8, 3),
        D(40, 20, 36, 5),
        "sqrt-softplus scores; clamped SwiGLU; layer 0 is hash-routed and needs layers.0.token_ids",
    ),
    Case(
        "glm4_moe",
        "glm4_moe",
        D(64, 16, 16, 4),
        D(36, 20, 37, 6),
        "one group; a selection bias near 16 that must not be rounded to bf16",
        bias_offset=16.0,
    ),
    Case(
        "gpt_oss",
        "gpt_oss",
        D(48, 48, 8, 4),
        D(44, 26, 33, 3),
        "[E,in,out] tensors; interleaved gate/up; router and expert biases; clamps",
    ),
    Case(
        "llama4",
        "llama4",
        D(64, 24, 8, 1),
        D(44, 26, 12, 2),
        "text_config; sigmoid score scales the expert's input; interleaved dense layers",
    ),
    Case("phimoe", "phimoe", D(64, 32, 8, 2), D(44, 26, 13, 2), "sparsemixer routing"),
    Case(
        "switch_transformers",
        "switch_transformers",
        D(64, 32, 8, 1),
        D(44, 30, 19, 1),
        "non-gated ReLU, top-1, nothing dropped; decoder block j is layer num_layers + j",
    ),
    Case(
        "nemotron_h",
        "nemotron_h",
        D(64, 32, 8, 3),
        D(36, 21, 42, 6, 3, 2),
        "non-gated squared ReLU; hybrid_override_pattern; backbone prefix",
    ),
    Case(
        "nemotron_h_latent",
        "nemotron_h",
        D(64, 32, 16, 6),
        D(44, 21, 66, 22),
        "routed experts work in a narrower latent space; layers_block_type",
        config={"moe_latent_size": 24},
    ),
    Case("minimax_m2", "minimax_m2", D(64, 32, 8, 3), D(36, 20, 35, 7), "Mixtral's names with sigmoid and a bias"),
    Case("lfm2_moe", "lfm2_moe", D(64, 32, 8, 4), D(44, 26, 12, 3), "sigmoid with expert_bias; num_dense_layers"),
    Case("ernie4_5_moe", "ernie4_5_moe", D(64, 32, 8, 3), D(36, 20, 24, 5), "softmax with a [1,E] selection bias"),
    Case(
        "gemma4",
        "gemma4",
        D(64, 32, 8, 3),
        D(44, 26, 18, 5),
        "input is the un-normalised residual; normed router; per_expert_scale; GELU; dense branch; four norms",
    ),
    Case("cohere2_moe", "cohere2_moe", D(64, 24, 8, 3), D(44, 26, 13, 5), "the mean of the routed and shared outputs"),
    Case("dbrx", "dbrx", D(64, 24, 8, 2), D(44, 26, 13, 5), "ffn_config; [E*I,H] tensors, with down transposed"),
    Case(
        "hy_v4", "hy_v4", D(64, 24, 8, 3), D(44, 26, 13, 5), "the routed experts are clamped, and the shared one is not"
    ),
    Case(
        "minimax_m3_vl",
        "minimax_m3_vl",
        D(64, 24, 8, 3),
        D(44, 26, 13, 5),
        "gpt-oss's activation with a sigmoid router and a shared expert",
    ),
    Case("mistral4", "mistral4", D(64, 16, 16, 4, 4, 2), D(36, 12, 54, 7, 6, 3), "softmax with top-2-sum groups"),
    Case(
        "step3p7",
        "step3p7",
        D(64, 24, 8, 3),
        D(44, 26, 13, 5),
        "stacked, with gate and up apart; a clamp after SiLU, with limits for each layer and for the shared expert",
    ),
    Case(
        "aria",
        "aria",
        D(64, 24, 8, 3),
        D(44, 26, 13, 5),
        "fc1 and fc2 are [E,in,out]; only the shared expert has biases",
    ),
    Case("jamba", "jamba", D(64, 24, 8, 2), D(44, 26, 13, 5), "expert_layer_period and its offset; no renormalisation"),
    Case(
        "openai_privacy_filter",
        "openai_privacy_filter",
        D(48, 48, 8, 3),
        D(44, 26, 13, 5),
        "gpt-oss's names and arithmetic, but gate and up are not interleaved",
    ),
    Case(
        "longcat_flash",
        "longcat_flash",
        D(64, 24, 8, 3),
        D(44, 26, 13, 5),
        "ids from n_routed_experts upwards are experts that return their input; softmax with a selection bias",
    ),
    Case("fp8_block", "qwen3_moe", D(256, 256, 4, 2), D(384, 128, 5, 3), "whole 128x128 blocks", "fp8_block", ONE),
    Case(
        "fp8_block_ragged",
        "deepseek_v3",
        D(160, 144, 8, 2, 2, 1),
        D(264, 136, 6, 3, 2, 1),
        "partial edge blocks; weights and their scales in different shards",
        "fp8_block",
        ONE_AFTER_DENSE,
        shards=3,
    ),
    Case(
        "fp8_tensor",
        "mixtral",
        D(64, 32, 8, 2),
        D(52, 36, 35, 3),
        "one scale per matrix; input_scale is not part of the weight",
        "fp8_tensor",
        ONE,
    ),
    Case(
        "fp8_channel_ct",
        "glm4_moe",
        D(64, 32, 8, 2),
        D(52, 36, 34, 5),
        "one scale per output row",
        "ct_fp8_channel",
        ONE_AFTER_DENSE,
    ),
    Case(
        "mxfp4",
        "gpt_oss",
        D(96, 96, 8, 4),
        D(96, 160, 18, 3),
        "blocks and scales are [E,out,in], the transpose of the BF16 layout",
        "mxfp4",
        ONE,
    ),
    Case(
        "deepseek_v4_fp4",
        "deepseek_v4",
        D(256, 128, 6, 2),
        D(160, 96, 13, 5),
        "FP4 experts in I8 and FP8 shared expert, both with E8M0 scales, under a config that says fp8",
        "deepseek_fp4",
        ONE | {"num_hash_layers": 0},
    ),
    Case(
        "nvfp4_modelopt",
        "qwen3_moe",
        D(128, 64, 8, 2),
        D(80, 48, 36, 5),
        "described only by hf_quant_config.json; weight_scale_2 multiplies",
        "modelopt_nvfp4",
        ONE,
    ),
    Case("nvfp4_ct", "qwen3_moe", D(128, 64, 8, 2), D(112, 48, 19, 3), "weight_global_scale divides", "ct_nvfp4", ONE),
    Case(
        "int4_ct",
        "deepseek_v3",
        D(128, 64, 8, 3),
        D(96, 160, 12, 5),
        "symmetric groups; the shared expert stays BF16",
        "ct_int4",
        ONE_AFTER_DENSE,
    ),
    Case(
        "int4_ct_asym",
        "qwen3_moe",
        D(128, 64, 8, 2),
        D(96, 160, 7, 3),
        "zero points packed along the output axis; weight_g_idx",
        "ct_int4_asym",
        ONE,
    ),
    Case("int8_ct", "qwen2_moe", D(64, 32, 8, 2), D(52, 36, 33, 3), "plain I8 with one scale per row", "ct_int8", ONE),
    Case(
        "int8_ct_packed",
        "mixtral",
        D(64, 32, 8, 2),
        D(52, 38, 11, 4),
        "four offset bytes per I32; weight_shape trims padding",
        "ct_int8_packed",
        ONE,
    ),
    Case(
        "gptq_int4",
        "qwen2_moe",
        D(256, 128, 4, 2, quant_group=128),
        D(160, 96, 11, 3, quant_group=64),
        "symmetric; zero points stored minus one; all-zero bias tensors",
        "gptq",
        ONE | {"shared_expert_intermediate_size": 256, "num_key_value_heads": 2},
    ),
    Case(
        "gptq_int4_desc_act",
        "mixtral",
        D(128, 96, 8, 2),
        D(96, 160, 10, 3),
        "asymmetric; a different shuffled g_idx for every matrix",
        "gptq_desc_act",
        ONE | {"head_dim": 32},
    ),
    Case(
        "awq_int4",
        "qwen3_moe",
        D(256, 128, 6, 2, quant_group=128),
        D(160, 96, 14, 5),
        "GEMM nibble order, packed along the output axis",
        "awq",
        ONE | {"head_dim": 64},
    ),
    Case(
        "lora_per_expert",
        "qwen2_moe",
        D(64, 32, 8, 2),
        D(44, 26, 11, 3),
        "one A/B pair per expert matrix; shared expert and attention are adapted too",
        lora="per_expert",
    ),
    Case(
        "lora_fused_gpt_oss",
        "gpt_oss",
        D(48, 48, 8, 2),
        D(44, 26, 11, 3),
        "target_parameters on [E,in,out] weights",
        lora="fused",
    ),
    Case(
        "lora_fused_qwen3",
        "qwen3_moe",
        D(64, 24, 8, 2),
        D(44, 26, 13, 3),
        "PEFT 0.18 on [E,out,in] weights, where A spans the output; per-expert base; rsLoRA",
        lora="fused",
        rslora=True,
    ),
    Case(
        "lora_fused_qwen3_v020",
        "qwen3_moe",
        D(64, 24, 8, 2),
        D(44, 26, 9, 4),
        "PEFT 0.20 on [E,out,in] weights, where A spans the input; per-expert base",
        lora="fused_v020",
    ),
]

# make_makers_cases.py makes these, since transformers lacks them. A key that is left out has the makers' default.
MAKERS_CASES = [
    Case(
        "bailing_moe",
        "bailing_moe",
        D(64, 16, 16, 4, 4, 2),
        D(36, 12, 54, 7, 6, 3),
        "gate.expert_bias; top-2-sum groups; renormalised although norm_topk_prob is false",
        config={"routed_scaling_factor": 2.5, "num_shared_experts": 2, "norm_topk_prob": False},
    ),
    Case(
        "bailing_moe_top1",
        "bailing_moe",
        D(64, 16, 4, 1),
        D(44, 26, 7, 1),
        "a single weight is not renormalised; the defaults of the scale and of the shared expert",
    ),
    Case(
        "deepseek_v41",
        "deepseek_v41",
        D(64, 24, 8, 3),
        D(44, 26, 13, 5),
        "no hash-routed layer; gate.bias_vl is not for text; the shared expert is clamped too",
    ),
    Case("deepseek_v41_top1", "deepseek_v41", D(64, 16, 4, 1), D(44, 26, 7, 1), "a single weight is not renormalised"),
    Case(
        "kimi_k3",
        "kimi_k3",
        D(64, 24, 8, 3),
        D(44, 26, 13, 5),
        "SiTU; a latent space that ends in a norm; the text model's type is kimi_linear",
        config={
            "first_k_dense_replace": 1,
            "num_shared_experts": 2,
            "routed_scaling_factor": 1.5,
            "activation_situ_beta": 1.5,
            "activation_situ_linear_beta": 2.0,
            "latent_moe_use_norm": True,
            "rms_norm_eps": 0.25,
        },
    ),
    Case(
        "kimi_k3_top1",
        "kimi_k3",
        D(64, 16, 4, 1),
        D(44, 26, 7, 1),
        "a single weight is not renormalised; the defaults of the scale, SiTU, the norm and the dense layers",
        config={"num_shared_experts": 1},
    ),
]
