"""Seeds a fuzz target's corpus and runs it: run.py TARGET [LIBFUZZER_FLAG...]

The corpus grows in $FUZZ_CORPUS/NAME if that is set, and is thrown away otherwise.
"""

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


def conversations() -> list[bytes]:
    encode = ["protoc-c", "--encode=moe.Command", f"--proto_path={ROOT / 'proto'}", "moe.proto"]
    lines = (HERE / "commands.txt").read_text().splitlines()
    payloads = [subprocess.check_output(encode, input=f"id: {i + 1} {line}".encode()) for i, line in enumerate(lines)]
    commands = [
        bytes([len(payload), "client_memfd" in line]) + payload for line, payload in zip(lines, payloads, strict=True)
    ]
    stream = b"".join(struct.pack("<II", len(payload), 0) + payload for payload in payloads)
    return [b"\0" + command for command in commands] + [b"\0" + b"".join(commands), b"\1" + stream]


def dictionary(name: str) -> str:
    """The loader's short string literals, among which are all of the keys and values that it knows."""
    sources = "".join(path.read_text() for path in (ROOT / "checkpoint").rglob("*.c"))
    words = set(re.findall(r'"([\w.-]{2,40})"', sources)) if name != "request" else set()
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
    "request": conversations,
    "safetensors": safetensors_files,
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
