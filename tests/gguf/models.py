"""Makes, reads and evaluates small GGUF models with the `gguf` package, which shares no code with moed."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from verify import sigmoid, softmax

Array = NDArray[Any]

# For each quantized type, the places of the F16 numbers in a block. MXFP4 starts with an exponent instead.
HALVES = {"Q8_0": [0], "Q4_0": [0], "Q4_1": [0, 2], "Q5_0": [0], "Q5_1": [0, 2], "IQ4_NL": [0], "IQ4_XS": [0]}
HALVES |= {"Q2_K": [80, 82], "Q3_K": [108], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208], "MXFP4": []}
TYPES = ["F32", "F16", "BF16", *HALVES]


class Tensor(NamedTuple):
    type: Type
    data: Array  # F32, F16 and integers are themselves, and other types are rows of bytes.

    def values(self) -> Array:
        return np.asarray(gguf.dequantize(self.data, self.type), "float64")


def floats(values: Array) -> Tensor:
    return Tensor(Type.F32, values.astype("float32"))


def random_tensor(name: str, shape: tuple[int, ...], rng: np.random.Generator) -> Tensor:
    """Every bit of the codes and multipliers is random, and scales have either sign. Inputs keep about their size."""
    kind, deviation = Type[name], shape[-1] ** -0.5
    if name not in HALVES:
        return Tensor(kind, gguf.quantize(rng.normal(0, deviation, shape).astype("float32"), kind))

    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (int(np.prod(shape)) // weights, size), "uint8")
    scales = rng.uniform(0.5, 1.5, (len(blocks), 2)) * rng.choice([-1, 1], (len(blocks), 2)) * [1, 4]

    def scaled(factor: float) -> Tensor:
        for at, column in zip(HALVES[name], scales.T, strict=False):
            blocks[:, at : at + 2] = (column * factor).astype("float16")[:, None].view("uint8")
        if name == "MXFP4":
            blocks[:, 0] = np.round(127 + np.log2(np.abs(scales[:, 0]) * factor))
        return Tensor(kind, blocks.reshape(*shape[:-1], -1))

    return scaled(deviation / float(scaled(1).values().std()))


@dataclass(frozen=True)
class Model:
    architecture: str
    keys: dict[str, Any]  # A key that starts with a dot belongs to the architecture.
    tensors: dict[str, Tensor] = field(default_factory=dict)

    def but(self, keys: dict[str, Any] | None = None, tensors: dict[str, Tensor | None] | None = None) -> "Model":
        """A value of None removes that key or tensor."""
        return replace(
            self,
            keys={key: value for key, value in (self.keys | (keys or {})).items() if value is not None},
            tensors={name: tensor for name, tensor in (self.tensors | (tensors or {})).items() if tensor is not None},
        )

    def write(self, path: Path, alignment: int = 0, **options: Any) -> Path:
        """Returns the path of the first part. `options` are those of GGUFWriter."""
        path.parent.mkdir(parents=True, exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        if alignment:
            writer.add_custom_alignment(alignment)
        for key, value in self.keys.items():
            name = self.architecture + key if key.startswith(".") else key
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            writer.add_tensor(name, tensor.data, raw_dtype=tensor.type)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return writer.format_shard_names(path)[0]


def read(path: Path) -> Model:
    """Keeps only the architecture's own keys."""
    reader = gguf.GGUFReader(path)
    name = reader.fields["general.architecture"].contents()
    keys = {key.removeprefix(name): it.contents() for key, it in reader.fields.items() if key.startswith(f"{name}.")}
    return Model(name, keys, {it.name: Tensor(it.tensor_type, np.array(it.data)) for it in reader.tensors})


def qwen(types: dict[str, str], hidden: int = 512, width: int = 256, layers: int = 1, seed: int = 0) -> Model:
    """`types` has the type of each tensor, by its name between "ffn_" and ".weight". A router is F32 by default."""
    experts, rng = 4, np.random.default_rng(seed)
    shapes: dict[str, tuple[int, ...]] = {"gate_inp": (experts, hidden), "gate_inp_shexp": (hidden,)}
    shapes["gate_up_exps"] = (experts, 2 * width, hidden)
    for role, shape in {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}.items():
        shapes |= {f"{role}_exps": (experts, *shape), f"{role}_shexp": shape}

    keys = {".block_count": layers, ".embedding_length": hidden, ".expert_count": experts, ".expert_used_count": 2}
    tensors = {
        f"blk.{layer}.ffn_{part}.weight": random_tensor(name, shapes[part], rng)
        for layer in range(layers)
        for part, name in ({"gate_inp": "F32"} | types).items()
    }
    return Model("qwen2moe" if "up_shexp" in types else "qwen3moe", keys, tensors)


def experts_of(gate: str, up: str = "", down: str = "", kind: str = "exps") -> dict[str, str]:
    return {f"gate_{kind}": gate, f"up_{kind}": up or gate, f"down_{kind}": down or gate}


def evaluate(model: Model, x: Array, layer: int = 0) -> dict[str, Array]:
    """Computes a layer of a Qwen model in float64, and returns the fields of a conformance case."""
    prefix = f"blk.{layer}.ffn_"
    w = {name[len(prefix) : -len(".weight")]: it.values() for name, it in model.tensors.items() if prefix in name}
    if "gate_up_exps" in w:
        w["gate_exps"], w["up_exps"] = np.split(w["gate_up_exps"], 2, axis=1)

    def mlp(gate: Array, up: Array, down: Array) -> Array:
        return np.asarray((x @ gate.T * sigmoid(x @ gate.T) * (x @ up.T)) @ down.T)

    scores = softmax(x @ w["gate_inp"].T)
    ids = np.sort(np.argsort(-scores)[:, : model.keys[".expert_used_count"]])
    weights = np.take_along_axis(scores, ids, 1)
    if model.architecture == "qwen3moe":
        weights /= weights.sum(1, keepdims=True)

    each = np.stack([mlp(*matrices) for matrices in zip(w["gate_exps"], w["up_exps"], w["down_exps"], strict=True)], 1)
    output = (np.take_along_axis(each, ids[..., None], 1) * weights[..., None]).sum(1)
    if "up_shexp" in w:
        output += sigmoid(x @ w["gate_inp_shexp"])[:, None] * mlp(w["gate_shexp"], w["up_shexp"], w["down_shexp"])
    return {"input": x, "output": output, "expert_ids": ids, "expert_weights": weights}


def inputs(rows: int, hidden: int) -> Array:
    return np.random.default_rng(1).standard_normal((rows, hidden), "float32").astype("float64")
