"""The conformance cases that llama.cpp's converter takes, and what each needs before llama.cpp will run it.

The cases have sizes that no published model has, and llama.cpp assumes those of published models. No change here
touches a tensor or a rule of an MoE block, so a case's expected outputs hold for its GGUF file too."""

from dataclasses import dataclass, field

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Changes:
    config: dict[str, object] = field(default_factory=dict)  # keys to set in the language model's config
    saved_as: str = ""  # the class that config.json names instead, by which the converter chooses its own
    flat: bool = False  # whether the language model's config becomes the outermost
    architecture: str = ""  # to write in place of that of the converter's class
    params: dict[str, object] = field(default_factory=dict)  # with any, the checkpoint is in Mistral's own format
    dropped: list[str] = field(default_factory=list)  # tensors to leave out
    kept: str = ""  # a regular expression; tensors whose names lack it are left out too
    renamed: dict[str, str] = field(default_factory=dict)  # regular expressions, and what replaces each in names
    transposed: list[str] = field(default_factory=list)  # regular expressions for tensors whose last two axes swap
    random: Shapes = field(default_factory=dict)  # tensors to add or replace
    floats: dict[str, float] = field(default_factory=dict)  # GGUF keys that the converter no longer writes


def in_layers(layers: list[int], module: str, shapes: Shapes) -> Shapes:
    return {f"model.layers.{layer}.{module}.{name}": shape for layer in layers for name, shape in shapes.items()}


def attention(layers: list[int], key_size: int, output: str = "o_proj") -> Shapes:
    shapes: Shapes = {"q_proj.weight": (64, 64), f"{output}.weight": (64, 64)}
    return in_layers(layers, "self_attn", shapes | {"k_proj.weight": (key_size, 64), "v_proj.weight": (key_size, 64)})


def compressor(module: str, head_size: int) -> Shapes:
    shapes: Shapes = {"wkv.weight": (2 * head_size, 256), "wgate.weight": (2 * head_size, 256)}
    shapes |= {"ape": (4, 2 * head_size), "norm.weight": (head_size,)}
    return {f"{module}.{name}": shape for name, shape in shapes.items()}


def deepseek_v4() -> Changes:
    """llama.cpp needs a layer of compressed attention, and four residual streams."""
    random = compressor("layers.0.attn.compressor", 16) | compressor("layers.0.attn.indexer.compressor", 128)
    random |= {"layers.0.attn.indexer.weights_proj.weight": (64, 256), "layers.0.attn.indexer.wq_b.weight": (8192, 8)}
    for mixer, rows in {"hc_head": 4, "layers.0.hc_attn": 24, "layers.0.hc_ffn": 24}.items():
        random |= {f"{mixer}_base": (rows,), f"{mixer}_fn": (rows, 1024)}

    renamed = {"embed_tokens": "embed", r"attn\.norm": "attn.kv_norm", r"hc_head\.hc_": "hc_head_"}
    return Changes({"compress_ratios": [4], "hc_mult": 4}, renamed=renamed, random=random)


def nemotron(layers: dict[str, object]) -> Changes:
    """llama.cpp has no dense MLP in an MoE model of this family, so layer 3 becomes attention."""
    shapes = {"q": (16, 64), "k": (8, 64), "v": (8, 64), "o": (64, 16)}
    return Changes(
        layers | {"d_head": 4},
        dropped=[f"backbone.layers.3.mixer.{name}_proj.weight" for name in ("up", "down")],
        random={f"backbone.layers.3.mixer.{name}_proj.weight": shape for name, shape in shapes.items()},
        floats={"nemotron_h_moe.attention.layer_norm_rms_epsilon": 1e-5},
    )


MAMBA: Shapes = {"A_log": (4,), "D": (4,), "dt_proj.bias": (4,), "conv1d.weight": (136, 1, 4), "conv1d.bias": (136,)}
MAMBA |= {"in_proj.weight": (268, 64), "norm.weight": (128,), "out_proj.weight": (64, 128)}
ROPE = {"rope_theta": 1e4, "rope_type": "default", "mrope_section": [2, 1, 1]}

CASES = {
    "deepseek_v2": Changes(),
    "deepseek_v2_greedy": Changes(),
    "deepseek_v3": Changes({"num_nextn_predict_layers": 0}),
    "deepseek_v4_fp4": deepseek_v4(),
    "ernie4_5_moe": Changes(
        {"intermediate_size": 64},
        random=in_layers([0], "mlp", {f"{name}_proj.weight": (64, 64) for name in ("gate", "up", "down")}),
    ),
    "gemma4": Changes({"global_head_dim": 8}),
    "glm4_moe": Changes(),
    "gpt_oss": Changes(),
    "granitemoe": Changes(),
    "granitemoehybrid": Changes({"mamba_expand": 2, "mamba_n_heads": 4}, random=in_layers([0], "mamba", MAMBA)),
    "lfm2_moe": Changes({"num_attention_heads": 8}, random=attention([1, 2], 8, "out_proj")),
    "llama4": Changes(),
    "minimax_m2": Changes({"rotary_dim": 8}),
    "mixtral_sharded": Changes(),
    "mxfp4": Changes(),
    "nemotron_h": nemotron({"hybrid_override_pattern": "ME**E"}),
    "nemotron_h_latent": nemotron({"layers_block_type": ["mamba", "moe", "attention", "attention", "moe"]}),
    "olmoe": Changes(
        {"num_key_value_heads": 2},
        random=attention([0, 1], 64) | in_layers([0, 1], "self_attn", {"k_norm.weight": (64,)}),
    ),
    "phimoe": Changes(
        {"architectures": ["PhiMoEForCausalLM"], "original_max_position_embeddings": 128},
        random={"lm_head.bias": (32,)} | in_layers([0, 1], "self_attn", {"o_proj.bias": (64,)}),
    ),
    "qwen3_5_moe": Changes({"full_attention_interval": 2, "rope_parameters": ROPE | {"partial_rotary_factor": 1}}),
    "qwen3_moe_fused": Changes(),
    "qwen3_moe_nonorm": Changes(),
    "qwen3_moe_norm": Changes(),
    "qwen3_next": Changes({"full_attention_interval": 2}),
    "qwen3_vl_moe": Changes({"rope_scaling": ROPE}),
}

# The converter refuses dense layers in this architecture. The file that it makes without them lacks those layers' MLPs.
DENSE_MLPS = [f"model.layers.{n}.mlp.{name}_proj.weight" for n in (0, 2, 3, 4) for name in ("gate", "up", "down")]
PARTIAL_CASES = {"qwen2_moe": Changes(dropped=DENSE_MLPS)}
