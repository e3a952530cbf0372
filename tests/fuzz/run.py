"""Seeds a fuzz target's corpus and runs it: run.py TARGET [LIBFUZZER_FLAG...]

The corpus grows in $FUZZ_CORPUS/NAME if that is set, and is thrown away otherwise.
"""

import json
import math
import os
import re
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
CASES = ROOT / "tests/conformance/cases"


def of_cases(pattern: str) -> list[bytes]:
    """In the order of glob(3), and each after the byte that chooses its case."""
    return [bytes([i]) + path.read_bytes() for i, path in enumerate(sorted(CASES.glob(pattern), key=str))]


def safetensors_files() -> list[bytes]:
    tensor = b'"%s":{"dtype":"%s","shape":[2,%d],"data_offsets":[%d,%d]}'
    headers = [
        b"{%s}" % (tensor % (b"a", b"F32", 3, 0, 24)),
        b'{"__metadata__":{"format":"pt"},%s,%s}'
        % (tensor % (b"b", b"F4", 8, 0, 8), tensor % (b"a", b"I64", 1, 8, 24)),
    ]
    return [struct.pack("<Q", len(header)) + header + bytes(24) for header in headers]


def gguf_string(text: str) -> bytes:
    return struct.pack("<Q", len(text)) + text.encode()


def gguf_value(value: object) -> bytes:
    """Returns a type and a value. A list holds integers or strings."""
    if isinstance(value, list):
        items = [gguf_value(item) for item in value]
        return struct.pack("<I4sQ", 9, items[0], len(items)) + b"".join(item[4:] for item in items)
    if isinstance(value, str):
        return struct.pack("<I", 8) + gguf_string(value)
    return struct.pack("<If", 6, value) if isinstance(value, float) else struct.pack("<II", 4, value)


def gguf_file(architecture: str, hidden: int, types: tuple[int, int, int], extra: dict[str, tuple[int, ...]]) -> bytes:
    """Makes one layer of two experts, which is small, so that most mutations fall in the header. Only the down matrix
    has short rows."""
    own = {"block_count": 1, "embedding_length": hidden, "expert_count": 2, "expert_used_count": [1]}
    own |= {"expert_weights_scale": 1.5, "attention.layer_norm_rms_epsilon": 1e-6}
    keys = {"general.architecture": architecture, "general.alignment": 32, "split.count": 1, "tokenizer.tokens": ["a"]}
    keys |= {f"{architecture}.{key}": value for key, value in own.items()}
    tensors = {"ffn_gate_inp.weight": (types[0], (hidden, 2)), "ffn_down_exps.weight": (1, (1, hidden, 2))}
    tensors |= {"ffn_gate_exps.weight": (types[1], (hidden, 1, 2)), "ffn_up_exps.weight": (types[2], (hidden, 1, 2))}
    tensors |= {name: (26 if "tid2eid" in name else 0, shape) for name, shape in extra.items()}

    header, size = b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(keys)), 0
    header += b"".join(gguf_string(key) + gguf_value(value) for key, value in keys.items())
    for name, (kind, shape) in tensors.items():
        header += gguf_string(f"blk.0.{name}") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, size)
        size += -(-math.prod(shape) * (4 if kind in (0, 26) else 2) // 32) * 32
    return header + bytes(-len(header) % 32 + size)


def gguf_files() -> list[bytes]:
    shared: dict[str, tuple[int, ...]] = {f"ffn_{role}_shexp.weight": (32, 1) for role in ("gate", "up")}
    shared["ffn_down_shexp.weight"] = (1, 32)
    return [
        *(gguf_file("qwen3moe", 256, types, {}) for types in [(10, 11, 12), (13, 14, 23)]),
        gguf_file("qwen2moe", 32, (2, 3, 6), shared | {"ffn_gate_inp_shexp.weight": (32,)}),
        gguf_file("deepseek2", 32, (7, 8, 20), shared | {"exp_probs_b.bias": (2,)}),
        gguf_file("deepseek4", 32, (0, 39, 30), {"ffn_gate_tid2eid.weight": (1, 4)}),
    ]


def conversations() -> list[bytes]:
    encode = ["protoc-c", "--encode=moe.Command", f"--proto_path={ROOT / 'proto'}", "moe.proto"]
    lines = (HERE / "commands.txt").read_text().splitlines()
    payloads = [subprocess.check_output(encode, input=f"id: {i + 1} {line}".encode()) for i, line in enumerate(lines)]
    commands = [
        bytes([len(payload), "client_memfd" in line or "upload" in line]) + payload
        for line, payload in zip(lines, payloads, strict=True)
    ]
    stream = b"".join(struct.pack("<II", len(payload), 0) + payload for payload in payloads)
    return [b"\0" + command for command in commands] + [b"\0" + b"".join(commands), b"\1" + stream]


def shared_memory() -> list[bytes]:
    """Each action on a mailbox, while a long call is in flight and before some further ones; and two call logs."""
    begin, calls = bytes([1, 2, 0, 0, 3, 0, 0, 0, 4, 0, 0, 0, 4, 0, 0, 0]), [bytes([2, i, 0, 0]) for i in range(5)]
    mailboxes = [b"\0" + begin + bytes([action, 1, 0, 1]) + b"".join(calls) for action in range(10)]
    plain = struct.pack("<8IQd2i", 0, 0, 1, 1, 2, 4, 0, 1, 1000, 0.0, 3, -1)
    scored = struct.pack("<8IQd2iI2f", 0, 0, 2, 1, 2, 2, 1, 1, 1000, 1.5, 0, 1, 1, 0.25, 0.75)
    logs = [b"\1" + struct.pack("<QQ", start, len(plain + scored)) + plain + scored for start in (0, 2**64 - 60)]
    return mailboxes + logs


def upload(modules: dict[str, tuple[int, int, int]], dtype: str = "F16", **options: object) -> bytes:
    """An adapter for lora_per_expert/model. Each module has the rows of A, and then the inputs and the outputs."""
    header, size = {}, 0
    for module, (rank, inputs, outputs) in modules.items():
        for factor, shape in ("A", [rank, inputs]), ("B", [outputs, rank]):
            end = size + math.prod(shape) * (4 if dtype == "F32" else 2)
            name = f"base_model.model.model.layers.{module}.lora_{factor}.weight"
            header[name], size = {"dtype": dtype, "shape": shape, "data_offsets": [size, end]}, end
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 2, "use_rslora": False} | options
    return b"\0".join([b"", json.dumps(config).encode(), json.dumps(header).encode(), b"1" * size])


def uploads() -> list[bytes]:
    up, down = {"0.mlp.experts.3.up_proj": (1, 64, 32)}, {"1.mlp.experts.7.down_proj": (3, 32, 64)}
    patterns = {"alpha_pattern": {"^.*[37]\\.up_proj": 3, "down_proj": 0}, "rank_pattern": {"down_proj": 3}}
    fused = {"1.mlp.experts.base_layer": (8, 64, 64), "1.mlp.experts": (8, 32, 64)}
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    return [
        upload(up, "F32"),
        b"\x82" + upload(up)[1:],
        upload(up | down, "BF16", **patterns),
        upload({"0.mlp.shared_expert.gate_proj": (1, 64, 64), "0.mlp.gate": (1, 64, 8), "0.attention": (1, 2, 2)}),
        upload(fused, target_parameters=targets, peft_version="0.19.1"),
        upload({"0.mlp.experts": (8, 64, 32)}, target_parameters=targets[1:], peft_version="0.18.0"),
    ]


def dictionary(name: str) -> str:
    """The loader's short string literals, among which are all of the keys and values that it knows."""
    sources = "".join(path.read_text() for path in (ROOT / "checkpoint").rglob("*.c"))
    words = set(re.findall(r'"([\w.-]{2,40})"', sources)) if name not in ("mailbox", "request") else set()
    literals = [f'\\"{word}\\"' for word in sorted(words)] + [
        "null",
        "true",
        "-1",
        "1e39",
        "4294967296",
        "NaN",
        "[]",
        "{}",
    ]
    return "".join(f'"{literal}"\n' for literal in literals)


SEEDS = {
    "adapter": lambda: of_cases("*/adapter/adapter_config.json"),
    "config": lambda: of_cases("*/model/config.json"),
    "gguf": gguf_files,
    "mailbox": shared_memory,
    "request": conversations,
    "safetensors": safetensors_files,
    "upload": uploads,
}


def main(target: str, *flags: str) -> int:
    name = Path(target).name.removesuffix("_fuzz")
    with tempfile.TemporaryDirectory(prefix="moed-fuzz-") as scratch:
        corpus, words = Path(os.environ.get("FUZZ_CORPUS", scratch), name), Path(scratch, "words")
        corpus.mkdir(parents=True, exist_ok=True)
        for i, seed in enumerate(SEEDS[name]()):
            (corpus / f"seed-{i}").write_bytes(seed)
        words.write_text(dictionary(name))
        options = [f"-dict={words}", "-timeout=20", f"-artifact_prefix={target}-", *flags]
        environment = os.environ | {"FUZZ_CASES": str(CASES), "TMPDIR": scratch}
        environment["UBSAN_OPTIONS"] = "halt_on_error=1:print_stacktrace=1"
        return subprocess.run([target, *options, corpus], env=environment).returncode


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
