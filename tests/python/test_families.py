"""Every MoE model type of the installed transformers is served rightly, or is listed here with the reason why not."""

import json

import pytest
import torch
import transformers

import moed
from blocks import assert_near, assert_same_layers, logits, watch_blocks
from support import Daemon
from tiny_models import moe_types, tiny_model

REFUSED = {
    "axk1": "a norm follows the sum of the routed and the shared experts",
    "doge": "its experts are rows of an embedding, found by product keys",
    "ergo": "each expert has a norm of its output",
    "ernie4_5_vl_moe": "text and image tokens have different experts",
    "inkling_text": "its router weighs the shared experts too",
    "inkling2": "it caps both inputs of its activation in a way of its own",
    "inkling2_loop": "it has the block of inkling2",
    "jetmoe": "its attention has experts too",
    "kolibri1": "its selection bias is added to the logits",
    "kolibri1_1": "its selection bias is added to the logits",
    "muse_spark": "it scales its logits, and has a norm at the start of its latent space",
    "nllb-moe": "it drops tokens beyond an expert's capacity",
    "vitpose_backbone": "the data set chooses the expert, and no router",
    "zaya": "its router is a network with a state",
}

# These have no experts of their own, and take any language model.
WRAPPERS = [
    ("kimi_k25", {"model_type": "deepseek_v3"}),
    ("llava", {"model_type": "qwen3_moe"}),
    ("mistral3", {"model_type": "mistral4"}),
]

# Values of a config that change the arithmetic, or the tensors that are saved.
VARIANTS = [
    ("cohere2_moe", {"expert_selection_fn": "sigmoid", "shared_expert_combination_strategy": "sum"}),
    ("cohere2_moe", {"expert_selection_fn": "sigmoid", "norm_topk_prob": False, "num_shared_experts": 0}),
    ("deepseek_v2", {"mlp_bias": True}),
    ("deepseek_v3", {"n_shared_experts": 0, "moe_layer_freq": 2}),
    ("dots3_note", {"moe_layer_freq": 2}),
    ("ernie4_5_moe", {"use_bias": True}),
    ("granitemoeshared", {"shared_intermediate_size": 0}),
    ("longcat_flash", {"zero_expert_num": 0}),
    ("longcat_flash", {"n_routed_experts": 1, "zero_expert_num": 3}),
]

SERVED = [(name, {}) for name in moe_types() if name not in REFUSED] + WRAPPERS + VARIANTS


@pytest.mark.parametrize(("model_type", "keys"), SERVED, ids=[" ".join([name, *keys]) for name, keys in SERVED])
@torch.no_grad()
def test_a_saved_model_is_served_as_transformers_runs_it(model_type, keys, tmp_path):
    model = tiny_model(model_type, keys)
    seen = watch_blocks(model)
    want = logits(model)
    model.save_pretrained(tmp_path / "published")
    model.save_pretrained(tmp_path / "fused", save_original_format=False)

    with Daemon("--model", tmp_path / "published", "--model", tmp_path / "fused") as daemon:
        client = moed.connect(daemon.socket)
        for name in ("published", "fused"):
            assert_same_layers(client.model(name), seen)

        served, report = moed.transformers.from_pretrained(
            tmp_path / "published", client=client, name="published", output_loading_info=True
        )
        assert not report["missing_keys"]
        assert_near(logits(served), want)


@pytest.mark.parametrize("model_type", REFUSED)
def test_any_other_type_is_refused_by_name(model_type, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(transformers.CONFIG_MAPPING[model_type]().to_dict(), default=str))
    with pytest.raises(moed.UnsupportedError, match=f'model_type "{model_type}\\w*" is not served'):
        moed.transformers.from_pretrained(tmp_path)
