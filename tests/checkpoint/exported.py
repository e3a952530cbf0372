"""Writes small checkpoints as quantizers and fine-tuning tools do, each with the matrices that it stands for."""

from __future__ import annotations

import json
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from verify import E2M1, E4M3

Array = np.ndarray[Any, Any]
Json = dict[str, Any]

HIDDEN, WIDTH, EXPERTS = 128, 64, 8
BLOCK = "model.layers.0.mlp"
ATTENTION = "model.layers.0.self_attn.o_proj"

F8 = np.dtype([("e4m3", "u1")])  # NumPy has no such type
_TYPE_NAMES = {"float32": "F32", "float16": "F16", "int64": "I64", "int32": "I32", "int8": "I8", "uint8": "U8"}

rng = np.random.default_rng(1)


def save(path: Path, tensors: dict[str, Array]) -> None:
    header, offset = {}, 0
    for name, tensor in tensors.items():
        kind = "F8_E4M3" if tensor.dtype == F8 else _TYPE_NAMES[tensor.dtype.name]
        header[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [offset, offset + tensor.nbytes]}
        offset += tensor.nbytes
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *(t.tobytes() for t in tensors.values())]))


# ---- Formats: each draws a matrix, and returns its parts by name and its values ----

Parts = dict[str, Array]
Format = Callable[[int, int], tuple[Parts, Array]]


def pack(fields: Array, bits: int) -> Array:
    """Makes words of the last axis, lowest bits first."""
    words = fields.reshape(*fields.shape[:-1], -1, 32 // bits) << np.arange(0, 32, bits)
    packed: Array = words.sum(-1).astype(np.uint32)
    return packed.view(np.int32)


def plain(rows: int, cols: int) -> tuple[Parts, Array]:
    values = rng.standard_normal((rows, cols), np.float32) / np.float32(8)
    return {"weight": values}, values


def _integers(rows: int, cols: int, bits: int, group: int, zeros: Array) -> tuple[Array, Array, Array]:
    codes = rng.integers(2**bits, size=(rows, cols))
    scales = (rng.uniform(0.2, 0.4, zeros.shape) / 2**bits).astype(np.float16)
    return codes, scales, (codes - zeros.repeat(group, 1)[:, :cols]) * scales.astype(float).repeat(group, 1)[:, :cols]


def _zeros(rows: int, cols: int, bits: int, group: int, lowest: int | None) -> Array:
    shape = (rows, -(-cols // group))
    return np.full(shape, 2 ** (bits - 1)) if lowest is None else rng.integers(lowest, 2**bits, shape)


def by_field(zeros: Array, bits: int) -> Array:
    return pack((zeros - 1) % 2**bits, bits)


def by_word(zeros: Array, bits: int) -> Array:
    words: Array = pack(zeros, bits) - pack(np.ones_like(zeros), bits)
    return words


def gptq(
    bits: int = 4, group: int = 32, store: Callable[[Array, int], Array] = by_field, lowest: int | None = None
) -> Format:
    """It is symmetric unless it has a `lowest` zero point."""

    def draw(rows: int, cols: int) -> tuple[Parts, Array]:
        zeros = _zeros(rows, cols, bits, group, lowest)
        codes, scales, values = _integers(rows, cols, bits, group, zeros)
        return {"qweight": pack(codes, bits).T, "qzeros": store(zeros.T, bits), "scales": scales.T}, values

    return draw


def awq(rows: int, cols: int) -> tuple[Parts, Array]:
    zeros = _zeros(rows, cols, 4, 32, 0)
    codes, scales, values = _integers(rows, cols, 4, 32, zeros)
    order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    return {"qweight": pack(codes[order].T, 4), "qzeros": pack(zeros[order].T, 4), "scales": scales.T}, values


def packed(bits: int = 4, group: int = 32, lowest: int | None = None) -> Format:
    def draw(rows: int, cols: int) -> tuple[Parts, Array]:
        zeros = _zeros(rows, cols, bits, group, lowest)
        codes, scales, values = _integers(rows, cols, bits, group, zeros)
        parts = {"weight_packed": pack(codes, bits), "weight_scale": scales, "weight_shape": np.array([rows, cols])}
        return parts | ({} if lowest is None else {"weight_zero_point": pack(zeros.T, bits).T}), values

    return draw


def modelopt_int4(rows: int, cols: int) -> tuple[Parts, Array]:
    codes, scales, values = _integers(rows, cols, 4, 32, _zeros(rows, cols, 4, 32, None))
    smoothing = rng.uniform(0.5, 1.5, cols).astype(np.float32)
    pairs = ((codes[0::2] ^ 8) | (codes[1::2] ^ 8) << 4).astype(np.uint8)
    return {
        "weight": pairs,
        "weight_scale": scales.astype(np.float32),
        "pre_quant_scale": smoothing,
    }, values * smoothing


def _e4m3(rows: int, cols: int) -> tuple[Array, Array]:
    codes = rng.integers(40, 64, (rows, cols)) + 128 * rng.integers(2, size=(rows, cols))
    return codes.astype(np.uint8).view(F8), E4M3[codes]


def fp8_block(rows: int, cols: int) -> tuple[Parts, Array]:
    """The matrices here are no larger than one block."""
    codes, values = _e4m3(rows, cols)
    return {"weight": codes, "weight_scale_inv": np.full((1, 1), 0.125, np.float32)}, values / 8


def fp8(height: int = 0, width: int = 0, name: str = "weight_scale", divides: bool = False) -> Format:
    """A scale covers so many rows and columns, where 0 stands for all. Its tensor has no axis of one element."""

    def draw(rows: int, cols: int) -> tuple[Parts, Array]:
        (codes, values), block = _e4m3(rows, cols), (height or rows, width or cols)
        scales = rng.uniform(0.1, 0.2, (-(-rows // block[0]), -(-cols // block[1]))).astype(np.float32)
        spread = scales.repeat(block[0], 0).repeat(block[1], 1)[:rows, :cols]
        return {"weight": codes, name: (1 / scales if divides else scales).squeeze()}, values * spread

    return draw


def beside(form: Format, **parts: Array) -> Format:
    """Adds parts that do not change the weights."""

    def draw(rows: int, cols: int) -> tuple[Parts, Array]:
        own, values = form(rows, cols)
        return own | parts, values

    return draw


def int8(rows: int, cols: int) -> tuple[Parts, Array]:
    codes, scales, values = _integers(rows, cols, 8, cols, _zeros(rows, cols, 8, cols, None))
    return {"weight": (codes - 128).astype(np.int8), "weight_scale": scales}, values


def _e8m0(rows: int, cols: int) -> tuple[Array, Array]:
    exponents = rng.integers(122, 125, (rows, cols // 32))
    return exponents.astype(np.uint8), 2.0 ** (exponents - 127).repeat(32, 1)


def mxfp8(scale_name: str = "weight_scale") -> Format:
    def draw(rows: int, cols: int) -> tuple[Parts, Array]:
        (codes, values), (exponents, scales) = _e4m3(rows, cols), _e8m0(rows, cols)
        return {"weight": codes, scale_name: exponents}, values * scales

    return draw


def _e2m1(rows: int, cols: int) -> tuple[Array, Array]:
    codes = rng.integers(16, size=(rows, cols))
    return (codes[:, 0::2] | codes[:, 1::2] << 4).astype(np.uint8), E2M1[codes]


def mxfp4(rows: int, cols: int) -> tuple[Parts, Array]:
    (codes, values), (exponents, scales) = _e2m1(rows, cols), _e8m0(rows, cols)
    return {"weight": codes, "weight_scale": exponents}, values * scales


def nvfp4(rows: int, cols: int, group: int = 16) -> tuple[Parts, Array]:
    (codes, values), scales = _e2m1(rows, cols), rng.integers(48, 64, (rows, cols // group))
    parts = {"weight": codes, "weight_scale": scales.astype(np.uint8).view(F8)}
    return parts | {"weight_scale_2": np.array(1 / 32, np.float32)}, values * E4M3[scales].repeat(group, 1) / 32


# ---- Models ----


@dataclass
class Model:
    """One layer of Qwen2-MoE, and a matrix of its attention."""

    config: Json
    stored: dict[str, Array] = field(default_factory=dict)
    values: dict[str, Array] = field(default_factory=dict)  # by module

    def add(self, module: str, rows: int, cols: int, form: Format) -> None:
        parts, self.values[module] = form(rows, cols)
        self.stored |= {f"{module}.{part}": tensor for part, tensor in parts.items()}

    def save(self, folder: Path) -> Path:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save(folder / "model.safetensors", self.stored)
        return folder

    def mlp(self, module: str, x: Array) -> Array:
        gate, up, down = (self.values[f"{BLOCK}.{module}.{role}_proj"] for role in ("gate", "up", "down"))
        y: Array = (x @ gate.T / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T
        return y

    def evaluate(self, x: Array) -> Array:
        """Every expert is chosen, so that rounding cannot change the choice."""
        scores = np.exp(x @ self.values[f"{BLOCK}.gate"].T)
        y: Array = self.mlp("shared_expert", x) / (1 + np.exp(-x @ self.values[f"{BLOCK}.shared_expert_gate"].T))
        for expert in range(EXPERTS):
            y += scores[:, [expert]] / scores.sum(1, keepdims=True) * self.mlp(f"experts.{expert}", x)
        return y


def make(quantization: Json | None = None, default: Format = plain, **by_ending: Format) -> Model:
    """A keyword gives the format of the modules whose names end so. The router and the shared gate are plain."""
    config: Json = {"model_type": "qwen2_moe", "hidden_size": HIDDEN, "num_hidden_layers": 1, "num_experts": EXPERTS}
    config |= {"num_experts_per_tok": EXPERTS, "moe_intermediate_size": WIDTH, "shared_expert_intermediate_size": WIDTH}
    model = Model(config | {"quantization_config": quantization})

    modules = {ATTENTION: (HIDDEN, HIDDEN, default), f"{BLOCK}.gate": (EXPERTS, HIDDEN, plain)}
    modules[f"{BLOCK}.shared_expert_gate"] = (1, HIDDEN, plain)
    for mlp in ["shared_expert", *(f"experts.{expert}" for expert in range(EXPERTS))]:
        modules |= {f"{BLOCK}.{mlp}.{role}_proj": (WIDTH, HIDDEN, default) for role in ("gate", "up")}
        modules[f"{BLOCK}.{mlp}.down_proj"] = (HIDDEN, WIDTH, default)
    for module, (rows, cols, form) in modules.items():
        model.add(module, rows, cols, next((f for end, f in by_ending.items() if module.endswith(end)), form))
    return model


def stack(model: Model, form: Format, spell: Callable[[str], str], transposed: bool = False) -> Model:
    """Puts every routed expert in one tensor. `spell` gives the end of a part's name."""
    model.stored = {name: tensor for name, tensor in model.stored.items() if ".experts." not in name}
    for roles, rows, cols in ((["gate", "up"], 2 * WIDTH, HIDDEN), (["down"], HIDDEN, WIDTH)):
        drawn = [form(rows, cols) for _ in range(EXPERTS)]
        for expert, (_, values) in enumerate(drawn):
            names = (f"{BLOCK}.experts.{expert}.{role}_proj" for role in roles)
            model.values.update(zip(names, np.split(values, len(roles)), strict=True))
        for part in drawn[0][0]:
            tensor = np.stack([parts[part].T if transposed else parts[part] for parts, _ in drawn])
            model.stored[f"{BLOCK}.experts.{'_'.join(roles)}_proj{spell(part)}"] = tensor
    return model
