#!/usr/bin/env python3
"""Quantizes a tiny model with a real exporter, and compares moed's logits on its files with the exporter's own.

It needs a Python with torch, transformers, moed and that exporter. Choose a recipe of AutoRound's that rounds only
weights; the other exporters' rounding of activations is turned off."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import json
import multiprocessing
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

VOCABULARY = 128
LIMIT = 2e-2  # Exporters keep their own copy of the weights in 16 bits. A misread format is off by 0.1 or more.


def save_original(folder: Path) -> None:
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 128, "moe_intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, initializer_range=0.1, norm_topk_prob=True)
    transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(folder)

    tokenizers = importlib.import_module("tokenizers")
    words = tokenizers.models.WordLevel({f"w{number}": number for number in range(VOCABULARY)}, "w0")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(words), pad_token="w0")
    tokenizer.save_pretrained(folder)


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)


def samples() -> Any:
    return torch.randint(1, VOCABULARY, (16, 64), generator=torch.Generator().manual_seed(0))


def logits(model: Any) -> Any:
    with torch.no_grad():
        return model(input_ids=samples()[:2]).logits.float()


# Each of these writes a folder, and returns the logits of the exporter's own quantized model.


def llm_compressor(source: Path, recipe: str, folder: Path) -> Any:
    modifier = importlib.import_module("llmcompressor.modifiers.quantization").QuantizationModifier
    data = torch.utils.data.DataLoader([{"input_ids": ids} for ids in samples()], batch_size=16)
    model, tokenizer = load(source), transformers.AutoTokenizer.from_pretrained(source)
    steps = modifier(targets="Linear", scheme=recipe, ignore=["lm_head"])
    importlib.import_module("llmcompressor").oneshot(model=model, processor=tokenizer, recipe=steps, dataset=data)
    with contextlib.ExitStack() as restore:
        for module in model.modules():
            if scheme := getattr(module, "quantization_scheme", None):
                restore.callback(setattr, module, "quantization_scheme", scheme)
                module.quantization_scheme = scheme.model_copy(update={"input_activations": None})
        want = logits(model)
    model.save_pretrained(folder, save_compressed=True)
    return want


def auto_round(source: Path, recipe: str, folder: Path) -> Any:
    """The recipe is SCHEME,FORMAT, and then ,asym for zero points."""
    scheme, form, *asymmetric = recipe.split(",")
    options = {"sym": False} if asymmetric else {}
    tool = importlib.import_module("auto_round").AutoRound(
        str(source), scheme=scheme, iters=0, disable_opt_rtn=True, disable_model_free=True, **options
    )
    want = logits(tool.quantize()[0])
    tool.save_quantized(str(folder), format=form)
    return want


def modelopt(source: Path, recipe: str, folder: Path) -> Any:
    quantization = importlib.import_module("modelopt.torch.quantization")
    model = load(source)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(input_ids=samples()))
    inputs = [module for name, module in model.named_modules() if "input_quantizer" in name]
    inputs = [module for module in inputs if getattr(module, "is_enabled", False)]
    for quantizer in inputs:
        quantizer.disable()
    want = logits(model)
    for quantizer in inputs:
        quantizer.enable()
    importlib.import_module("modelopt.torch.export").export_hf_checkpoint(model, export_dir=folder)
    return want


EXPORTERS: dict[str, Callable[[Path, str, Path], Any]] = {
    "auto-round": auto_round,
    "llm-compressor": llm_compressor,
    "modelopt": modelopt,
}


def served_logits(folder: Path, socket: Path) -> Any:
    moed, path_of = importlib.import_module("moed"), importlib.import_module("moed._native").path_of
    subprocess.run([path_of("moectl"), "inspect", folder], check=True)
    with subprocess.Popen([path_of("moed"), "--socket", socket, "--device", "cpu", "--model", folder]) as daemon:
        try:
            subprocess.run([path_of("moectl"), "--socket", socket, "wait"], check=True)
            return logits(moed.transformers.from_pretrained(folder, socket=socket, dtype=torch.float32)).numpy()
        finally:
            daemon.terminate()


def compare(exporter: str, recipe: str, scratch: Path) -> float:
    """Returns the median over tokens of the relative error, since rounding may change the experts of a few."""
    want = EXPORTERS[exporter](scratch / "original", recipe, scratch / recipe)
    folder = next((scratch / recipe).rglob("config.json")).parent
    print(json.loads((folder / "config.json").read_text())["quantization_config"], file=sys.stderr)
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # An exporter may have patched transformers here.
        got = torch.tensor(pool.apply(served_logits, (folder, scratch / "socket")))
    return float(((got - want).norm(dim=-1) / want.norm(dim=-1)).median())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exporter", choices=EXPORTERS)
    parser.add_argument("recipes", nargs="+", metavar="recipe", help="as the exporter names it")
    options = parser.parse_args()

    torch.manual_seed(0)
    errors = []
    with tempfile.TemporaryDirectory() as scratch:
        save_original(Path(scratch, "original"))
        for recipe in options.recipes:
            errors.append(compare(options.exporter, recipe, Path(scratch)))
            print(f"{options.exporter} {recipe}: relative error {errors[-1]:.1e}", flush=True)
    return 0 if all(error < LIMIT for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
