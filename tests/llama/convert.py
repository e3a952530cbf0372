#!/usr/bin/env python3
"""Converts conformance cases to GGUF with llama.cpp's own converter. It needs a Python with torch and transformers.

Each case becomes FOLDER/CASE.gguf. The cases have no tokenizer, so give llama.cpp token ids, not text."""

import argparse
import importlib
import json
import logging
import re
import sys
import tempfile
from pathlib import Path
from typing import Any

from cases import CASES, PARTIAL_CASES, Changes
from source import source

CASES_FOLDER = Path(__file__).resolve().parents[1] / "conformance/cases"


def import_converter(module: str) -> Any:
    if str(source()) not in sys.path:
        sys.path[:0] = [str(source()), str(source() / "gguf-py")]
    return importlib.import_module(module)


def link_checkpoint(original: Path, changes: Changes, folder: Path) -> dict[str, Any]:
    """Makes a checkpoint in `folder` that shares the original's tensors, and returns its config."""
    for path in original.glob("*.safetensors*"):
        (folder / (path.name.replace("model", "consolidated") if changes.params else path.name)).symlink_to(path)

    config: dict[str, Any] = json.loads((original / "config.json").read_text())
    config |= config.pop("thinker_config", {})
    text = config.get("text_config", config)
    text.update(changes.config)
    if changes.saved_as:
        config["architectures"] = [changes.saved_as]
    if changes.flat:
        config = text | {"architectures": config["architectures"]}
    if changes.params:
        config = dict(changes.params)
    (folder / ("params.json" if changes.params else "config.json")).write_text(json.dumps(config))

    # Gemma's converter takes the size of the vocabulary from this file.
    tokenizer = {"model": {"vocab": list(range(text["vocab_size"]))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return config


def change_tensors(tensors: dict[str, Any], changes: Changes) -> None:
    """`tensors` has a function that reads each of the checkpoint's tensors."""
    torch = importlib.import_module("torch")
    generator = torch.Generator().manual_seed(0)

    for name in [*changes.dropped, *(name for name in tensors if not re.search(changes.kept, name))]:
        del tensors[name]
    for old, new in changes.renamed.items():
        for name in [name for name in tensors if re.search(old, name)]:
            tensors[re.sub(old, new, name)] = tensors.pop(name)
    for name in [name for name in tensors if any(re.search(pattern, name) for pattern in changes.transposed)]:
        tensors[name] = tensors[name]().mT.contiguous
    for name, shape in changes.random.items():
        tensors[name] = (0.1 * torch.randn(shape, generator=generator)).clone


def write_tokenizer(model: Any) -> None:
    """This is the simplest kind that takes any text: words that it does not know become token 0."""
    size = model.hparams["vocab_size"]
    model.gguf_writer.add_tokenizer_model("bert")
    model.gguf_writer.add_token_list([f"<{number}>" for number in range(size)])
    model.gguf_writer.add_vocab_size(size)
    for special in ("unk", "bos", "eos", "sep", "pad", "mask"):
        getattr(model.gguf_writer, f"add_{special}_token_id")(0)


def convert(case: str, output: Path, outtype: str = "f32", **options: object) -> Path:
    """`options` are those of the converter's model classes, such as fuse_gate_up_exps and split_max_tensors."""
    changes = (CASES | PARTIAL_CASES).get(case, Changes())
    return convert_folder(CASES_FOLDER / case / "model", changes, output, outtype, model_name=case, **options)


def mistral_class(params: dict[str, Any]) -> Any:
    """These classes ask for the package mistral-common, but only the tokenizer that is replaced here uses it."""
    module = import_converter("conversion.mistral4")
    import_converter("conversion.base")._mistral_common_installed = True
    return module.MistralLarge4Model if "dsa" in params else module.MistralMoeModel


def transformers_class(config: dict[str, Any]) -> Any:
    conversion = import_converter("conversion")
    return conversion.get_model_class(conversion.get_model_architecture(config, conversion.ModelType.TEXT))


def convert_folder(original: Path, changes: Changes, output: Path, outtype: str = "f32", **options: object) -> Path:
    file_type = import_converter("gguf").LlamaFileType["ALL_F32" if outtype == "f32" else f"MOSTLY_{outtype.upper()}"]

    with tempfile.TemporaryDirectory() as folder:
        config = link_checkpoint(original, changes, Path(folder))
        base = mistral_class(config) if changes.params else transformers_class(config)
        converter = type(base.__name__, (base,), {"model_arch": base.model_arch, "no_mtp": base.supports_mtp_export})

        model = converter(Path(folder), file_type, output, hparams=config, eager=True, **options)
        model = getattr(model, "impl", model)  # Mistral 3's class only chooses another.
        model.set_vocab = lambda: write_tokenizer(model)
        model._get_suppress_tokens = list  # MiniMax's class would load the tokenizer.
        if changes.architecture:
            model.gguf_writer.arch = changes.architecture
            model.gguf_writer.add_architecture()
        change_tensors(model.model_tensors, changes)
        for key, value in changes.floats.items():
            model.gguf_writer.add_float32(key, value)
        model.write()
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="case", default=list(CASES), help="by default, all that convert")
    parser.add_argument("--outtype", choices=["f32", "f16", "bf16", "q8_0"], default="f32")
    parser.add_argument("--fuse-gate-up-exps", action="store_true", help="merge each layer's gate and up tensors")
    options = parser.parse_args()

    logging.basicConfig(level=logging.ERROR)
    options.folder.mkdir(parents=True, exist_ok=True)
    for case in options.cases:
        convert(case, options.folder / f"{case}.gguf", options.outtype, fuse_gate_up_exps=options.fuse_gate_up_exps)


if __name__ == "__main__":
    main()
