"""The families that transformers lacks, against their makers' rules restated in NumPy. $DEVICE is cpu or cuda."""

import os

import numpy as np
import pytest
from exported import EXPERTS, HIDDEN, WIDTH, Model, plain, rng

from check import serve
from models import Model as Gguf
from models import floats
from verify import relative, sigmoid, to_bf16

DEVICE = os.environ["DEVICE"]
TOLERANCE = 1e-4 if DEVICE == "cpu" else 1.5e-2
X = to_bf16(np.random.default_rng(0).standard_normal((6, HIDDEN), np.float32))
LATENT, SCALE = 48, 1.5
NUMBERED, NAMED = ("w1", "w3", "w2"), ("gate_proj", "up_proj", "down_proj")
SIZES = {"hidden_size": HIDDEN, "moe_intermediate_size": WIDTH, "num_hidden_layers": 1, "routed_scaling_factor": SCALE}


class Block:
    """A block with a selection bias and a shared expert, which collects its tensors under GGUF's names too."""

    def __init__(self, config, prefix, bias_name, routed_names, shared_names, inner=HIDDEN):
        self.model, self.prefix, self.gguf = Model(config), prefix, {}
        self.router = self.matrix("gate", "ffn_gate_inp", EXPERTS, HIDDEN)
        self.bias = self.vector(bias_name, "exp_probs_b.bias", rng.permutation(EXPERTS) / 8)
        self.shared = self.mlp("shared_experts", shared_names, HIDDEN)
        self.experts = [self.mlp(f"experts.{expert}", routed_names, inner) for expert in range(EXPERTS)]
        for role, shared, *routed in zip(("gate", "up", "down"), self.shared, *self.experts, strict=True):
            self.gguf |= {f"ffn_{role}_shexp.weight": shared, f"ffn_{role}_exps.weight": np.stack(routed)}

    def matrix(self, module, gguf_name, rows, cols):
        self.model.add(f"{self.prefix}.{module}", rows, cols, plain)
        values = self.model.stored[f"{self.prefix}.{module}.weight"] = to_bf16(
            self.model.values[f"{self.prefix}.{module}"]
        )
        self.gguf |= {f"{gguf_name}.weight": values} if gguf_name else {}
        return values

    def vector(self, name, gguf_name, values):
        self.model.stored[f"{self.prefix}.{name}"] = self.gguf[gguf_name] = values.astype(np.float32)
        return values

    def mlp(self, module, names, size):
        shapes = [(WIDTH, size), (WIDTH, size), (size, WIDTH)]
        return [self.matrix(f"{module}.{name}", None, *shape) for name, shape in zip(names, shapes, strict=True)]

    def routed(self, x, scores, top_k, activate, renormalize=True):
        ids = np.argsort(-(scores + self.bias))[:, :top_k]
        weights = np.take_along_axis(scores, ids, 1)
        weights = SCALE * weights / (weights.sum(1, keepdims=True) if renormalize else 1)
        outputs = np.stack([expert_output(x, expert, activate) for expert in self.experts], 1)
        return (np.take_along_axis(outputs, ids[..., None], 1) * weights[..., None]).sum(1)

    def write_gguf(self, path, architecture, top_k, keys):
        keys |= {".block_count": 1, ".embedding_length": HIDDEN, ".expert_count": EXPERTS, ".expert_used_count": top_k}
        keys |= {".expert_weights_norm": True, ".expert_weights_scale": SCALE}
        return Gguf(architecture, keys, {f"blk.0.{name}": floats(a) for name, a in self.gguf.items()}).write(path)


def expert_output(x, matrices, activate):
    gate, up, down = matrices
    return activate(x @ gate.T, x @ up.T) @ down.T


def assert_served(paths, want):
    for path in paths:
        with serve(None, path, "--device", DEVICE) as daemon:
            assert relative(daemon.run(0, {"input": X})["output"], want) < TOLERANCE


def test_kimi_k3_has_situ_and_a_norm_in_its_latent_space(tmp_path):
    text = SIZES | {"model_type": "kimi_linear", "num_experts": EXPERTS, "num_experts_per_token": 3}
    text |= {"num_shared_experts": 1, "first_k_dense_replace": 0, "moe_renormalize": True, "rms_norm_eps": 0.25}
    text |= {"hidden_act": "situ", "activation_situ_beta": 1.5, "activation_situ_linear_beta": 2.0}
    text |= {"routed_expert_hidden_size": LATENT, "latent_moe_use_norm": True}
    config, prefix = {"model_type": "kimi_k3", "text_config": text}, "language_model.model.layers.0.block_sparse_moe"
    block = Block(config, prefix, "gate.e_score_correction_bias", NUMBERED, NAMED, LATENT)
    down = block.matrix("routed_expert_down_proj", "ffn_routed_down", LATENT, HIDDEN)
    up = block.matrix("routed_expert_up_proj", "ffn_routed_up", HIDDEN, LATENT)
    norm = block.vector("routed_expert_norm.weight", "ffn_routed_norm.weight", rng.uniform(0.5, 1.5, LATENT))

    def situ(g, u):
        return 1.5 * np.tanh(g / 1.5) * sigmoid(g) * 2 * np.tanh(u / 2)

    y = block.routed(X @ down.T, sigmoid(X @ block.router.T), 3, situ)
    want = (y / np.sqrt((y * y).mean(1, keepdims=True) + 0.25) * norm) @ up.T + expert_output(X, block.shared, situ)
    keys = {".activation.situ_beta": 1.5, ".activation.situ_linear_beta": 2.0}
    keys |= {".attention.layer_norm_rms_epsilon": 0.25}
    assert_served([block.model.save(tmp_path), block.write_gguf(tmp_path / "m.gguf", "kimi-k3", 3, keys)], want)


@pytest.mark.parametrize("top_k", [1, 3])
def test_deepseek_v41_has_no_hashed_layers_and_routes_as_text(top_k, tmp_path):
    text = SIZES | {"model_type": "deepseek_v41_text", "n_routed_experts": EXPERTS, "num_experts_per_tok": top_k}
    config = {"model_type": "deepseek_v41", "text_config": text | {"swiglu_limit": 1.0}}
    block = Block(config, "layers.0.ffn", "gate.bias", NUMBERED, NUMBERED)
    block.vector("gate.bias_vl", "exp_probs_b_vl.bias", -block.bias)

    def clamped(g, u):
        return np.minimum(g, 1) * sigmoid(np.minimum(g, 1)) * u.clip(-1, 1)

    want = block.routed(X, np.sqrt(np.logaddexp(0, X @ block.router.T)), top_k, clamped, top_k > 1)
    want += expert_output(X, block.shared, clamped)
    file = block.write_gguf(tmp_path / "m.gguf", "deepseek41", top_k, {".swiglu_clamp_exp": [1.0]})
    assert_served([block.model.save(tmp_path), file], want)


@pytest.mark.parametrize("top_k", [1, 3])
def test_ling_2_renormalises_unless_it_chooses_one_expert(top_k, tmp_path):
    config = SIZES | {"model_type": "bailing_moe", "num_experts": EXPERTS, "num_experts_per_tok": top_k}
    config |= {"first_k_dense_replace": 0, "n_group": 1, "topk_group": 1, "score_function": "sigmoid"}
    block = Block(config, "model.layers.0.mlp", "gate.expert_bias", NAMED, NAMED)

    def swiglu(g, u):
        return g * sigmoid(g) * u

    want = block.routed(X, sigmoid(X @ block.router.T), top_k, swiglu, top_k > 1)
    assert_served([block.model.save(tmp_path)], want + expert_output(X, block.shared, swiglu))
