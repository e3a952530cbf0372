#!/usr/bin/env python3
"""Makes a tiny model, and has a real exporter quantize it: exporters.py EXPORTER RECIPE FOLDER.

It needs a Python with torch, transformers and that exporter, but not moed. FOLDER gets the exporter's files, and the
logits that the exporter's own quantized model gives while it rounds no activations."""

from __future__ import annotations

import contextlib
import importlib
import json
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

VOCABULARY = 128
LOGITS = "logits.pt"


def save_original(folder: Path) -> None:
    """Each matrix has several groups and blocks of scales along both axes."""
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "moe_intermediate_size": 384, "num_hidden_layers": 1}
    sizes |= {"num_experts": 32, "num_experts_per_tok": 4, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3MoeConfig(**sizes, initializer_range=0.07, norm_topk_prob=True)
    transformers.AutoModelForCausalLM.from_config(config).half().save_pretrained(folder)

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
    oneshot = importlib.import_module("llmcompressor").oneshot
    oneshot(model=model, processor=tokenizer, recipe=steps, dataset=data, pipeline="basic")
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
    options = {"dataset": list(samples().split(1)), "nsamples": 16, "seqlen": 64} | (
        {"sym": False} if asymmetric else {}
    )
    tool = importlib.import_module("auto_round").AutoRound(
        str(source), scheme=scheme, iters=0, disable_opt_rtn=True, disable_model_free=True, **options
    )
    model = tool.quantize()[0]
    with contextlib.ExitStack() as restore:
        for module in model.modules():
            if layer := getattr(module, "orig_layer", None):  # The wrapper rounds the layer's input.
                restore.callback(delattr, module, "forward")
                module.forward = layer.forward
        want = logits(model)
    tool.save_quantized(str(folder), format=form)
    return want


def auto_awq(source: Path, recipe: str, folder: Path) -> Any:
    """The recipe is the size of a group."""
    model = importlib.import_module("awq").AutoAWQForCausalLM.from_pretrained(str(source))
    scheme = {"w_bit": 4, "q_group_size": int(recipe), "version": "GEMM"}
    model.quantize(None, scheme, calib_data=samples().tolist(), max_calib_seq_len=64, apply_clip=False)
    want = logits(model.model)
    model.save_quantized(str(folder))
    return want


def gptqmodel(source: Path, recipe: str, folder: Path) -> Any:
    """The recipe is a JSON object with the keys of a QuantizeConfig."""
    tool = importlib.import_module("gptqmodel")
    model = tool.GPTQModel.load(str(source), tool.QuantizeConfig(**json.loads(recipe)))
    model.quantize([{"input_ids": ids, "attention_mask": [1] * len(ids)} for ids in samples().tolist()])
    model.save(str(folder))
    return logits(tool.GPTQModel.load(str(folder), backend="torch", device="cpu", dtype=torch.float16).model)


def modelopt(source: Path, recipe: str, folder: Path) -> Any:
    quantization = importlib.import_module("modelopt.torch.quantization")
    model = load(source)
    quantization.quantize(model, getattr(quantization, recipe), lambda model: model(input_ids=samples()))
    # The export would do this. It gives matrices with one input common scales, which changes how they are rounded.
    importlib.import_module("modelopt.torch.export.unified_export_hf").requantize_resmooth_fused_llm_layers(model)
    # In W4A8, a second quantizer stands for an engine that rounds the decoded weights to FP8, as it does the inputs.
    rounds_at_run_time = re.compile(r"input_quantizer|weight_quantizer(s\.\d+)?\.1$").search
    inputs = [module for name, module in model.named_modules() if rounds_at_run_time(name)]
    inputs = [module for module in inputs if getattr(module, "is_enabled", False)]
    for quantizer in inputs:
        quantizer.disable()
    want = logits(model)
    for quantizer in inputs:
        quantizer.enable()
    importlib.import_module("modelopt.torch.export").export_hf_checkpoint(model, export_dir=folder)
    return want


EXPORTERS: dict[str, Callable[[Path, str, Path], Any]] = {
    "auto-awq": auto_awq,
    "auto-round": auto_round,
    "gptqmodel": gptqmodel,
    "llm-compressor": llm_compressor,
    "modelopt": modelopt,
}


def main(exporter: str, recipe: str, folder: str) -> None:
    torch.manual_seed(0)
    save_original(Path(folder, "original"))
    torch.save(EXPORTERS[exporter](Path(folder, "original"), recipe, Path(folder, "quantized")), Path(folder, LOGITS))


if __name__ == "__main__":
    main(*sys.argv[1:])
