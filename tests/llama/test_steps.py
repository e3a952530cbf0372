"""llama.cpp gives the same logits with and without moed where its blocks have steps that no conformance case has."""

import numpy as np
import pytest

from cases import Changes, in_layers
from conversions import KIMI_K3
from convert import convert_folder
from hosting import API, VOCABULARY, plain_logits, served_logits
from programs import serving
from tiny_models import HIDDEN, tiny_model


def kimi_k3():
    """A tiny kimi_linear lacks the latent space, the residuals between layers, and the single gate of attention."""
    vector, square = (HIDDEN,), (HIDDEN, HIDDEN)
    latent = {"routed_expert_down_proj.weight": square, "routed_expert_up_proj.weight": square}
    random = in_layers([1, 2, 3], "block_sparse_moe", latent | {"routed_expert_norm.weight": vector})
    random |= in_layers([0, 1, 2], "self_attn", {"g_proj.weight": (16, HIDDEN), "A_log": (2,)})
    residuals = [f"model.layers.{layer}.{part}_res" for layer in range(4) for part in ("self_attention", "mlp")]
    for residual in [*residuals, "model.output_attn_res"]:
        random |= {f"{residual}_norm.weight": vector, f"{residual}_proj.weight": (1, HIDDEN)}

    renamed = {r"0\.block_sparse_moe(?=\.\w+_proj)": "0.mlp"}
    return Changes(KIMI_K3, "KimiK3ForConditionalGeneration", kept="^(?!.*g_[ab]_proj)", renamed=renamed, random=random)


LAST_IS_FULL = {"layer_types": ["linear_attention"] * 3 + ["full_attention"]}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 8}

# Each type's keys, and its changes for the converter. With API 3, all but Kimi K3 scale around the down product.
MODELS = {"mistral3": ({"model_type": "mistral4"}, Changes())}
if API >= 3:
    MODELS |= {
        "flint": ({}, Changes({"no_rope_layer_indices": [], "scoring_func": "sigmoid"})),
        "kimi_linear": (LAST_IS_FULL, kimi_k3()),
        "laguna": ({}, Changes()),
        "mellum": (SLIDING, Changes()),
    }


@pytest.mark.parametrize("model_type", MODELS)
def test_a_tiny_model(model_type, socket, tmp_path):
    keys, changes = MODELS[model_type]
    tiny_model(model_type, keys | {"vocab_size": VOCABULARY}).save_pretrained(tmp_path / "folder")
    path = convert_folder(tmp_path / "folder", changes, tmp_path / "m.gguf")
    with serving(socket, "--model", path):
        assert np.abs(served_logits(path) - plain_logits(path)).max() < 1e-5
