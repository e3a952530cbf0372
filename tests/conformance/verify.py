#!/usr/bin/env python3
"""Check conformance cases with plain numpy, from the checkpoint files alone.

Shares no code with the generator and does not read case.json. Per case it prints the worst
relative L2 error of a float64 evaluation and of a simulated bf16 pipeline. With --mistakes it
also makes typical mistakes on purpose and shows how clearly the cases expose each one.
"""

from __future__ import annotations

import argparse
import json
import re
import struct
import sys
from pathlib import Path
from typing import Any

import numpy as np

Array = np.ndarray
LIMIT = 1e-5  # the expected values were computed in float32
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SIGMOID_FAMILIES = {"cohere2_moe", "deepseek_v3", "glm4_moe", "hy_v4", "lfm2_moe", "llama4", "minimax_m2"}
SIGMOID_FAMILIES |= {"minimax_m3_vl", "nemotron_h", "step3p7", "bailing_moe", "kimi_k3"}
GPT_OSS_FAMILIES = {"gpt_oss", "openai_privacy_filter"}
NEVER_RENORMALISED = {"deepseek_v2", "jamba", "llama4", "longcat_flash", "switch_transformers"}
SINGLE_WEIGHT_KEPT = {"bailing_moe", "deepseek_v41", "kimi_k3"}
TOP_K_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_top_k", "moe_topk", "top_k_experts")
MISTAKES = [
    "swap_gate_up",
    "flip_renorm",
    "renorm_single",
    "flip_interleave",
    "one_limit",
    "no_groups",
    "group_max",
    "no_select_bias",
    "bias_in_weights",
    "bias_bf16",
    "image_bias",
    "no_route_scale",
    "no_shared",
    "no_shared_gate",
    "no_shared_bias",
    "no_clamp",
    "silu_for_situ",
    "no_latent_norm",
    "no_expert_bias",
    "no_identity",
    "score_on_output",
    "block_from_shape",
    "nibble_swap",
    "gptq_no_plus_one",
    "no_g_idx",
    "awq_plain_order",
    "lora_b_layout",
    "no_rslora",
    "no_adapter",
]


def _e4m3_table() -> Array:
    code = np.arange(256)
    exponent, mantissa = (code >> 3) & 15, (code & 7) / 8
    value = np.where(exponent == 0, mantissa * 2.0**-6, (1 + mantissa) * 2.0 ** (exponent - 7))
    return np.where(code & 127 == 127, np.nan, np.where(code > 127, -value, value))


E4M3 = _e4m3_table()


def read_safetensors(path: Path) -> dict[str, Array]:
    """Floats of any width become float64; integers keep their type."""
    raw = path.read_bytes()
    (length,) = struct.unpack_from("<Q", raw)
    header = json.loads(raw[8 : 8 + length])
    header.pop("__metadata__", None)
    storage = {
        "F32": "<f4",
        "F16": "<f2",
        "BF16": "<u2",
        "F8_E4M3": "u1",
        "F8_E8M0": "u1",
        "U8": "u1",
        "I8": "i1",
        "I32": "<i4",
        "I64": "<i8",
    }
    tensors = {}
    for name, info in header.items():
        start, end = (8 + length + offset for offset in info["data_offsets"])
        a = np.frombuffer(raw[start:end], storage[info["dtype"]])
        if info["dtype"] == "BF16":
            a = (a.astype(np.uint32) << 16).view(np.float32)
        elif info["dtype"] == "F8_E4M3":
            a = E4M3[a]
        elif info["dtype"] == "F8_E8M0":
            a = 2.0 ** (a.astype(int) - 127)
        tensors[name] = (a.astype(np.float64) if a.dtype.kind == "f" else a).reshape(info["shape"])
    return tensors


def to_bf16(a: Array) -> Array:
    """Round to nearest even; the result is held in float32."""
    bits = np.ascontiguousarray(a, np.float32).view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


def fields(words: Array, bits: int) -> Array:
    """Split each integer into bit fields along the last axis, least significant first."""
    shifts = np.arange(0, 8 * words.itemsize, bits)
    return ((words.astype(np.int64)[..., None] >> shifts) & (2**bits - 1)).reshape(*words.shape[:-1], -1)


def sigmoid(z: Array) -> Array:
    return 0.5 + 0.5 * np.tanh(z / 2)


def softmax(z: Array) -> Array:
    e = np.exp(z - z.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


class Checkpoint:
    """A model directory: its config, and its matrices decoded to [out, in]."""

    def __init__(self, directory: Path, mistake: str = "", adapter: Path | None = None) -> None:
        top = json.loads((directory / "config.json").read_text())
        self.kind: str = top["model_type"]
        self.config: dict[str, Any] = top.get("text_config", top) | top.get("ffn_config", {})
        self.quant: dict[str, Any] = top.get("quantization_config") or self.config.get("quantization_config") or {}
        self.mistake = mistake
        index = directory / "model.safetensors.index.json"
        files = set(json.loads(index.read_text())["weight_map"].values()) if index.exists() else {"model.safetensors"}
        self.t = {k: a for file in files for k, a in read_safetensors(directory / file).items()}
        self.lora: dict[str, Array] = {}
        if adapter and mistake != "no_adapter":
            self.lora_config = json.loads((adapter / "adapter_config.json").read_text())
            tensors = read_safetensors(adapter / "adapter_model.safetensors")
            self.lora = {k.removeprefix("base_model.model."): a for k, a in tensors.items()}

    def key(self, *names: str, default: Any = None) -> Any:
        return next((self.config[n] for n in names if self.config.get(n) is not None), default)

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.t)

    def layers(self) -> dict[int, str]:
        """Layer number -> tensor prefix. Layers past the configured count are MTP layers."""
        count = self.key("num_layers", "num_hidden_layers", "n_layers") or len(
            self.key("layers_block_type", default=[])
        )
        found = {}
        for name in self.t:
            if m := re.match(r"(encoder|decoder)\.block\.(\d+)\.layer\.\d\.mlp(?=\.experts\.)", name):
                found[int(m[2]) + (self.config["num_layers"] if m[1] == "decoder" else 0)] = m[0]
            elif m := re.match(r".*layers\.(\d+)\.moe(?=\.)", name):
                found[int(m[1])] = m[0]
            elif m := re.match(
                r"(?!mtp).*(?:layers|blocks)\.(\d+)(\.(?!shared_mlp)\w+)??(?=\.(experts|input_linear)\.)", name
            ):
                if int(m[1]) < count:
                    found[int(m[1])] = m[0]
        return found

    def fp4(self, packed: Array) -> Array:
        codes = fields(packed, 4)
        return E2M1[codes[..., np.arange(codes.shape[-1]) ^ 1] if self.mistake == "nibble_swap" else codes]

    def decode(self, module: str) -> Array:
        def find(suffix: str) -> Array | None:
            return self.t.get(f"{module}.{suffix}")

        def get(suffix: str) -> Array:
            return self.t[f"{module}.{suffix}"]

        if find("qweight") is not None:
            zeros, scales = fields(get("qzeros"), 4), get("scales")
            if self.quant["quant_method"] == "awq":
                slot = np.arange(8) if self.mistake == "awq_plain_order" else np.array([0, 4, 1, 5, 2, 6, 3, 7])
                column = (np.arange(0, zeros.shape[1], 8)[:, None] + slot).ravel()
                codes, zeros = fields(get("qweight"), 4)[:, column], zeros[:, column]
            else:
                codes, zeros = fields(get("qweight").T, 4).T, zeros + (self.mistake != "gptq_no_plus_one")
            group = find("g_idx")
            if group is None or self.mistake == "no_g_idx":
                group = np.arange(len(codes)) // self.quant["group_size"]
            return ((codes - zeros[group]) * scales[group]).T
        if find("weight_global_scale") is not None:
            return self.fp4(get("weight_packed")) * get("weight_scale").repeat(16, 1) / get("weight_global_scale")
        if find("weight_scale_2") is not None:
            return self.fp4(get("weight")) * get("weight_scale").repeat(16, 1) * get("weight_scale_2")
        if find("weight_packed") is not None:
            args = self.quant["config_groups"]["group_0"]["weights"]
            bits, (n, k), group = args["num_bits"], get("weight_shape"), find("weight_g_idx")
            if group is None or self.mistake == "no_g_idx":
                group = np.arange(k) // (args["group_size"] or k)
            zero = 2 ** (bits - 1) if args["symmetric"] else fields(get("weight_zero_point").T, bits).T[:n, group]
            return (fields(get("weight_packed"), bits)[:, :k] - zero) * get("weight_scale")[:, group]
        w = get("weight")
        blocks = get("scale") if find("scale") is not None else find("weight_scale_inv")
        if blocks is not None and w.dtype == np.int8:
            return self.fp4(w) * blocks.repeat(32, 1)
        if blocks is not None:
            rows, cols = self.quant["weight_block_size"]
            if self.mistake == "block_from_shape":
                rows, cols = (-(-a // b) for a, b in zip(w.shape, blocks.shape, strict=True))
            return w * blocks.repeat(rows, 0).repeat(cols, 1)[: w.shape[0], : w.shape[1]]
        return w if find("weight_scale") is None else w * get("weight_scale")

    def lora_scale(self) -> float:
        c = self.lora_config
        return c["lora_alpha"] / (c["r"] ** 0.5 if c["use_rslora"] and self.mistake != "no_rslora" else c["r"])

    def matrix(self, module: str) -> Array:
        w = self.decode(module)
        if module + ".lora_A.weight" in self.lora:
            w = w + self.lora_scale() * self.lora[module + ".lora_B.weight"] @ self.lora[module + ".lora_A.weight"]
        return w

    def fused_delta(self, module: str, e: int) -> Array | float:
        """Expert e's share of a target_parameters adapter, as [out, in]."""
        if module + ".lora_A.weight" not in self.lora:
            return 0.0
        a, b, r = self.lora[module + ".lora_A.weight"], self.lora[module + ".lora_B.weight"], self.lora_config["r"]
        columns = b[:, e * r : (e + 1) * r] if self.mistake == "lora_b_layout" else b[:, e :: len(a) // r]
        delta = self.lora_scale() * columns @ a[e * r : (e + 1) * r]
        # Which side A spans depends on the PEFT version; the gate/up pair's shapes tell.
        pair = module.removesuffix(".base_layer") + ".base_layer"
        a_side, b_side = self.lora[pair + ".lora_A.weight"].shape[1], self.lora[pair + ".lora_B.weight"].shape[0]
        if a_side == b_side:
            raise NotImplementedError("H equals 2I, so the shapes do not give the adapter's orientation")
        return delta if a_side == self.config["hidden_size"] else delta.T

    def mlp(self, module: str) -> tuple[Array | None, Array, Array]:
        """(gate or None, up, down) of an MLP stored as separate modules."""
        if module + ".input_linear.weight" in self.t:
            first, second = np.split(self.matrix(module + ".input_linear"), 2)
            return first, second, self.matrix(module + ".output_linear")
        for gate, up, down in (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"), ("-", "wi", "wo")):
            if self.has(f"{module}.{up}."):
                return (
                    self.matrix(f"{module}.{gate}") if self.has(f"{module}.{gate}.") else None,
                    self.matrix(f"{module}.{up}"),
                    self.matrix(f"{module}.{down}"),
                )
        raise KeyError(module)

    def expert(self, p: str, e: int) -> tuple[Array | None, Array, Array]:
        if p + ".input_linear.weight" in self.t:
            both, down = self.t[p + ".input_linear.weight"][e], self.t[p + ".output_linear.weight"][e]
        elif p + ".down_proj.weight" in self.t:
            both = np.concatenate([self.t[f"{p}.{role}_proj.weight"][e] for role in ("gate", "up")])
            down = self.t[p + ".down_proj.weight"][e]
        elif self.kind == "dbrx":
            w1, v1, w2 = (
                np.split(self.t[f"{p}.experts.mlp.{n}"], self.key("moe_num_experts"))[e] for n in ("w1", "v1", "w2")
            )
            both, down = np.concatenate((w1, v1)), w2.T
        elif p + ".experts.down_proj_blocks" in self.t:
            both, down = (
                (self.fp4(self.t[n + "_blocks"][e]) * 2.0 ** (self.t[n + "_scales"][e, ..., None] - 127.0))
                for n in (p + ".experts.gate_up_proj", p + ".experts.down_proj")
            )
            both, down = both.reshape(len(both), -1), down.reshape(len(down), -1)
        elif p + ".experts.down_proj" in self.t:
            both, down = self.t[p + ".experts.gate_up_proj"][e], self.t[p + ".experts.down_proj"][e]
            if self.kind in (*GPT_OSS_FAMILIES, "llama4", "qwen3_vl_moe"):
                both, down = both.T, down.T
        elif self.kind == "aria":
            both, down = self.t[p + ".experts.fc1.weight"][e].T, self.t[p + ".experts.fc2.weight"][e].T
        else:
            gate, up, down = self.mlp(f"{p}.experts.{'expert_' if self.kind == 'switch_transformers' else ''}{e}")
            if gate is None:
                return None, up, down
            both = np.concatenate((gate, up))
        both = both + self.fused_delta(p + ".experts.base_layer", e)
        down = down + self.fused_delta(p + ".experts", e)
        return *self.halves(both), down

    def halves(self, both: Array) -> tuple[Array, Array]:
        """The gate's part and the up part of a fused matrix or bias."""
        flipped = self.mistake == "flip_interleave" and self.kind in GPT_OSS_FAMILIES
        if (self.kind == "gpt_oss") != flipped:
            return both[0::2], both[1::2]
        return both[: len(both) // 2], both[len(both) // 2 :]


class Block:
    """One MoE layer. With bf16=True, weights and every stored intermediate are rounded to bf16,
    while dot products, the router and the sum over experts run in float32."""

    def __init__(self, ckpt: Checkpoint, prefix: str, bf16: bool = False) -> None:
        self.c, self.p, self.kind, self.mistake = ckpt, prefix, ckpt.kind, ckpt.mistake
        self.wide: type[np.floating] = np.float32 if bf16 else np.float64
        self.share = 0.5 if ckpt.key("shared_expert_combination_strategy") == "average" else 1.0
        self.round = to_bf16 if bf16 else lambda a: a

    def first(self, *suffixes: str) -> Array | None:
        return next((self.c.t[n] for s in suffixes if (n := f"{self.p}.{s}") in self.c.t), None)

    def need(self, *suffixes: str) -> Array:
        if (found := self.first(*suffixes)) is None:
            raise KeyError(f"{self.p}.{suffixes[0]}")
        return found

    def linear(self, x: Array, w: Array, bias: Array | float = 0.0) -> Array:
        return self.round(x.astype(self.wide) @ self.round(w).T + bias)

    def norm(self, x: Array, name: str = "") -> Array:
        unit = x / np.sqrt((x * x).mean(-1, keepdims=True) + self.c.key("rms_norm_eps"))
        return self.round(unit * self.need(name + ".weight")) if name else unit

    def route(self, x: Array, token_ids: Array | None) -> tuple[Array, Array, Array]:
        c, kind = self.c, self.kind
        if kind == "gemma4":
            x = self.norm(x) * self.need("router.scale") / np.sqrt(x.shape[1])
        w = self.need(
            "gate.weight", "router.weight", "router.layer.weight", "router.classifier.weight", "router.proj.weight"
        )
        logits = x.astype(self.wide) @ w.astype(self.wide).T
        if kind in GPT_OSS_FAMILIES:
            logits = logits + self.need("router.bias")
        if kind == "phimoe":
            return logits, *self.sparsemixer(logits)

        if kind in ("deepseek_v4", "deepseek_v41"):
            scores = np.sqrt(np.logaddexp(0, logits))
        elif kind in SIGMOID_FAMILIES:
            scores = sigmoid(logits)
        else:
            scores = softmax(logits)
        bias = self.first(
            "gate.e_score_correction_bias",
            "e_score_correction_bias",
            "gate.bias_vl" if kind == "deepseek_v41" and self.mistake == "image_bias" else "gate.bias",
            "gate.expert_bias",
            "router.e_score_correction_bias",
            "expert_bias",
            "router_bias",
            "moe_statics.e_score_correction_bias",
        )
        rank = scores
        if bias is not None and self.mistake != "no_select_bias":
            rank = scores + (to_bf16(bias) if self.mistake == "bias_bf16" else bias)
            scores = rank if self.mistake == "bias_in_weights" else scores
        groups = c.key("n_group", default=1)
        if groups > 1 and c.key("topk_method") != "greedy" and self.mistake != "no_groups":
            leaders = 1 if kind == "deepseek_v2" or self.mistake == "group_max" else 2
            merit = np.sort(rank.reshape(len(x), groups, -1))[..., -leaders:].sum(-1)
            kept = merit >= np.sort(merit)[:, -c.key("topk_group"), None]
            rank = np.where(kept.repeat(len(w) // groups, 1), rank, -np.inf)
        if (table := self.first("gate.tid2eid")) is not None:
            ids = table[token_ids]
        else:
            ids = np.argsort(-rank)[:, : c.key(*TOP_K_KEYS, default=1)]
        weights = np.take_along_axis(scores, ids, 1)
        if self.renormalises(ids.shape[1]) != (self.mistake == "flip_renorm"):
            weights = weights / (weights.sum(1, keepdims=True) + (1e-6 if kind == "lfm2_moe" else 0))
        if self.mistake != "no_route_scale":
            weights = weights * c.key("routed_scaling_factor", "moe_router_scaling_factor", default=self.share)
            weights = weights * self.need("router.per_expert_scale")[ids] if kind == "gemma4" else weights
        return logits, ids, weights

    def renormalises(self, top_k: int) -> bool:
        if self.kind in NEVER_RENORMALISED:
            return False
        if self.kind in SINGLE_WEIGHT_KEPT and top_k == 1 and self.mistake != "renorm_single":
            return False
        return self.kind == "bailing_moe" or self.c.key("norm_topk_prob", "moe_renormalize", default=True)

    def sparsemixer(self, logits: Array) -> tuple[Array, Array]:
        left, ids, weights = logits.copy(), [], []
        for _ in range(2):
            top = left.max(1, keepdims=True)
            near = top - left <= 2 * self.c.key("router_jitter_noise") * np.maximum(np.abs(logits), top)
            ids.append(left.argmax(1))
            weights.append(softmax(np.where(near, left, -np.inf)).max(1))
            left[np.arange(len(left)), ids[-1]] = -np.inf
        return np.stack(ids, 1), np.stack(weights, 1)

    def limit(self, shared: bool) -> float:
        """0 is none."""
        shared = shared and self.mistake != "one_limit"
        if self.mistake == "no_clamp" or (shared and self.kind == "hy_v4"):
            return 0
        if limits := self.c.key("swiglu_limits_shared" if shared else "swiglu_limits"):
            return float(limits[int(self.p.split(".")[-2])])
        return float(self.c.key("swiglu_limit", default=0))

    def ffn(
        self,
        x: Array,
        gate: Array | None,
        up: Array,
        down: Array,
        biases: tuple = (0.0, 0.0, 0.0),
        shared: bool = False,
    ) -> Array:
        if gate is None:
            h = np.maximum(self.linear(x, up), 0) ** (2 if self.kind == "nemotron_h" else 1)
            return self.linear(self.round(h), down)
        g, u = self.linear(x, gate, biases[0]), self.linear(x, up, biases[1])
        if self.mistake == "swap_gate_up":
            g, u = u, g
        if (limit := self.limit(shared)) and self.kind != "step3p7":
            g, u = np.minimum(g, limit), np.clip(u, -limit, limit)
        if limit and self.kind == "step3p7":
            h = np.minimum(g * sigmoid(g), limit) * np.clip(u, -limit, limit)
        elif self.c.key("hidden_act") == "situ" and self.mistake != "silu_for_situ":
            beta, linear_beta = self.c.key("activation_situ_beta", default=1), self.c.key("activation_situ_linear_beta")
            h = beta * np.tanh(g / beta) * sigmoid(g) * (linear_beta * np.tanh(u / linear_beta) if linear_beta else u)
        elif self.kind in (*GPT_OSS_FAMILIES, "minimax_m3_vl"):
            h = g * sigmoid(1.702 * g) * (u + 1)
        elif self.kind == "gemma4":
            h = 0.5 * g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) * u
        else:
            h = g * sigmoid(g) * u
        return self.linear(self.round(h), down, biases[2])

    def shared_biases(self, module: str) -> tuple:
        if not self.c.key("mlp_bias") or self.mistake == "no_shared_bias":
            return (0.0, 0.0, 0.0)
        return tuple(self.c.t[f"{module}.{role}_proj.bias"] for role in ("gate", "up", "down"))

    def __call__(self, x: Array, token_ids: Array | None) -> dict[str, Array]:
        c, p = self.c, self.p
        logits, ids, weights = self.route(x, token_ids)
        inner = self.norm(x, "pre_feedforward_layernorm_2") if self.kind == "gemma4" else x
        if latent := c.key("moe_latent_size", "routed_expert_hidden_size"):
            kimi = self.kind == "kimi_k3"
            inner = self.linear(x, c.matrix(p + (".routed_expert_down_proj" if kimi else ".fc1_latent_proj")))
        y = np.zeros(inner.shape, self.wide)
        for e in np.unique(ids):
            rows, slots = np.nonzero(ids == e)
            w = weights[rows, slots, None]
            biases: tuple = (0.0, 0.0, 0.0)
            if self.kind in GPT_OSS_FAMILIES and self.mistake != "no_expert_bias":
                biases = (*c.halves(self.need("experts.gate_up_proj_bias")[e]), self.need("experts.down_proj_bias")[e])
            if self.kind == "longcat_flash" and e >= c.key("n_routed_experts"):
                np.add.at(y, rows, w * inner[rows] * (self.mistake != "no_identity"))
            elif self.kind == "llama4" and self.mistake != "score_on_output":
                np.add.at(y, rows, self.ffn(self.round(inner[rows] * w), *c.expert(p, e)))
            else:
                np.add.at(y, rows, w * self.ffn(inner[rows], *c.expert(p, e), biases))
        if c.key("latent_moe_use_norm") and self.mistake != "no_latent_norm":
            y = self.norm(y, "routed_expert_norm")
        if latent:
            y = self.linear(self.round(y), c.matrix(p + (".routed_expert_up_proj" if kimi else ".fc2_latent_proj")))
        if self.kind == "gemma4":
            dense = self.ffn(self.norm(x, "pre_feedforward_layernorm"), *c.mlp(p + ".mlp"))
            y = self.norm(y, "post_feedforward_layernorm_2") + self.norm(dense, "post_feedforward_layernorm_1")
        layer = p.rpartition(".")[0]
        for shared in (p + ".shared_expert", p + ".shared_experts", layer + ".shared_mlp", layer + ".share_expert"):
            if c.has(shared + ".") and self.mistake != "no_shared":
                gate = self.first("shared_expert_gate.weight")
                share = (
                    self.share if gate is None or self.mistake == "no_shared_gate" else sigmoid(self.linear(x, gate))
                )
                y = y + share * self.ffn(x, *c.mlp(shared), self.shared_biases(shared), shared=True)
        order = np.argsort(ids)
        return {
            "output": self.round(y),
            "router_logits": logits,
            "expert_ids": np.take_along_axis(ids, order, 1),
            "expert_weights": np.take_along_axis(weights, order, 1),
        }


def relative(got: Array, want: Array, axis: int | None = None) -> float:
    return float(np.max(np.linalg.norm(got - want, axis=axis) / np.linalg.norm(want, axis=axis)))


def evaluate(case: Path, bf16: bool = False, mistake: str = "") -> dict[str, float]:
    """Worst errors over the case's layers, without and with its adapter."""
    expected = read_safetensors(case / "expected.safetensors")
    runs = {"output": None} | ({"output_adapter": case / "adapter"} if (case / "adapter").exists() else {})
    errors: list[tuple[float, ...]] = []
    for field, adapter in runs.items():
        ckpt = Checkpoint(case / "model", mistake, adapter)
        layers = ckpt.layers()
        if set(layers) != {int(name.split(".")[1]) for name in expected}:
            raise ValueError(f"{case}: the MoE layers on disk, {sorted(layers)}, are not the expected ones")
        for layer, prefix in layers.items():
            want = {k.split(".")[2]: a for k, a in expected.items() if k.startswith(f"layers.{layer}.")}
            if not np.array_equal(want["input"], to_bf16(want["input"])):
                raise ValueError(f"{case}: the input is not bf16-representable")
            got = Block(ckpt, prefix, bf16)(want["input"], want.get("token_ids"))
            errors.append(
                (
                    relative(got["output"], want[field]),
                    relative(got["output"], want[field], 1),
                    relative(got["expert_weights"], want["expert_weights"]),
                    relative(got["router_logits"], want["router_logits"]),
                    np.sum(got["expert_ids"] != want["expert_ids"]),
                )
            )
    return dict(zip(("output", "token", "weights", "logits", "wrong_ids"), np.max(errors, axis=0), strict=True))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a set of cases, or one case")
    parser.add_argument("--mistakes", action="store_true")
    args = parser.parse_args()
    cases = sorted(file.parent for file in args.directory.glob("**/expected.safetensors"))
    if not cases:
        parser.error("no cases there")

    print(f"{'case':24} {'output':>8} {'weights':>8} {'logits':>8} | {'bf16':>8} {'bf16/tok':>8}")
    failures = 0
    for case in cases:
        exact, rough = evaluate(case), evaluate(case, bf16=True)
        ok = (
            all(exact[k] < LIMIT for k in ("output", "weights", "logits"))
            and exact["wrong_ids"] == rough["wrong_ids"] == 0
        )
        failures += not ok
        print(
            f"{case.name:24} {exact['output']:8.1e} {exact['weights']:8.1e} {exact['logits']:8.1e} | "
            f"{rough['output']:8.1e} {rough['token']:8.1e} {'ok' if ok else 'FAIL'}"
        )
    print(f"{len(cases) - failures} of {len(cases)} cases agree")

    for mistake in MISTAKES if args.mistakes else []:
        hits = sorted((e, case.name) for case in cases if (e := evaluate(case, mistake=mistake)["output"]) > LIMIT)
        failures += not hits
        print(
            f"{mistake:18} "
            + (f"shows in {len(hits):2} cases, least in {hits[0][1]}: {hits[0][0]:.3f}" if hits else "UNSEEN")
        )
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
