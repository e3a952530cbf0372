#!/usr/bin/env python3
"""Generate tiny MoE checkpoints with golden outputs from the reference implementation.

Run with transformers 5.17, or 5.27 for the families that it lacks, and peft 0.18. A second interpreter
(--legacy-python) must have transformers 4.57, peft 0.18 and compressed-tensors 0.14. FORMATS.md describes the output.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shutil
import tempfile
import zlib
from pathlib import Path

# Set before torch is imported and inherited by the worker: no network, no JIT compiler.
os.environ.update(HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1", OMP_NUM_THREADS="1", TQDM_DISABLE="1")

import peft
import torch
import transformers
from torch import nn

import lora
import tokens
from case_files import read_tensors, write_case, write_json, write_tensors
from cases import CASES, Case
from families import FAMILIES, VOCAB, Dims, Json, Tensors, moe_blocks, run_block
from legacy_client import Legacy
from quant import FORMATS
from tokens import POOL, TOKENS

SELECTION_BIAS = ("e_score_correction_bias", "expert_bias")


def randomize(case: Case, d: Dims, model: nn.Module) -> None:
    """Give every MoE tensor values large enough to matter. Selection biases stay F32."""
    family = FAMILIES[case.family]
    owners = tuple(path + "." for path in moe_blocks(model).values())
    for name, t in model.state_dict(keep_vars=True).items():
        if not name.startswith(owners) and ".shared_mlp." not in name:
            continue
        noise = torch.randn(t.shape)
        if name.endswith(SELECTION_BIAS):
            t.data = case.bias_offset + noise * (0.5 / d.experts if family.score == "softmax" else 0.15)
        elif name.endswith("tid2eid"):
            t.copy_(torch.rand(VOCAB, d.experts).topk(d.top_k).indices)
        elif name.endswith("bias"):
            t.copy_(noise * (0.5 if "router" in name else 2.0))
        elif t.ndim == 1:  # norm weights and learned scales
            t.copy_((0.3 * noise).exp())
        else:
            fan_in = t.shape[-2] if family.transposed and t.ndim == 3 else t.shape[-1]
            gain = family.gain if re.search(r"(gate|up)_proj", name) else 1.5
            if name.endswith("router.proj.weight"):  # Gemma 4 divides the router's input by sqrt(H)
                fan_in = 1
            t.copy_(noise * gain / fan_in**0.5)


def save_model(case: Case, d: Dims, directory: Path) -> dict[int, str]:
    """Build and save a BF16 model in its published layout; return layer -> tensor prefix."""
    family = FAMILIES[case.family]
    model_class = getattr(transformers, family.model_class)
    keys = family.config(d) | case.config
    if family.wrapper is not None:
        keys = family.wrapper | {"text_config": keys}
    model = model_class._from_config(model_class.config_class(**keys), dtype=torch.bfloat16)
    randomize(case, d, model)
    size = sum(t.nbytes for t in model.state_dict().values())
    model.save_pretrained(
        directory,
        save_original_format=not (case.native_v5 or family.fused_on_disk),
        max_shard_size=int(1.2 * size / case.shards) if case.format == "bf16" else 2 * size,
    )
    (directory / "generation_config.json").unlink(missing_ok=True)

    config = json.loads((directory / "config.json").read_text())
    if family.respell and not case.native_v5:
        family.respell(config.get("text_config", config))
    if family.relayout:
        write_tensors(directory, family.relayout(read_tensors(directory)))
    if case.mtp_layer:  # stored as one more layer, past num_hidden_layers
        tensors, last = read_tensors(directory), config["num_hidden_layers"] - 1
        extra = {
            k.replace(f".layers.{last}.", f".layers.{last + 1}."): t.flip(0)
            for k, t in tensors.items()
            if f".layers.{last}." in k
        }
        write_tensors(directory, tensors | extra)
        config["num_nextn_predict_layers"] = 1
    write_json(directory / "config.json", config)

    prefixes = {layer: re.sub(*family.rename, path) for layer, path in moe_blocks(model).items()}
    probe = "experts.gate_up_proj" if case.native_v5 else family.probe
    if missing := {f"{prefix}.{probe}" for prefix in prefixes.values()} - read_tensors(directory).keys():
        raise RuntimeError(f"save_pretrained did not write the published layout: no {sorted(missing)}")
    return prefixes


def quantize(case: Case, d: Dims, directory: Path, twin: Path, legacy: Legacy) -> str:
    """Quantize `directory` in place, put its decoded float32 twin in `twin`, name the decoder."""
    result = FORMATS[case.format](read_tensors(directory), d.quant_group, legacy)
    config = json.loads((directory / "config.json").read_text())
    twin.mkdir()
    write_json(twin / "config.json", config)
    write_tensors(twin, {k: t.float() if t.is_floating_point() else t for k, t in result.decoded.items()})
    write_json(directory / "config.json", config | result.config)
    write_tensors(directory, result.stored, case.shards)
    for name, content in result.sidecars.items():
        write_json(directory / name, content)
    return result.decoder


def load_reference(case: Case, directory: Path) -> nn.Module:
    """Load from disk, so that the expected values depend on nothing but the stored bytes."""
    model_class = getattr(transformers, FAMILIES[case.family].model_class)
    model, info = model_class.from_pretrained(
        directory, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    if info["missing_keys"] or info["mismatched_keys"] or (info["unexpected_keys"] and not case.mtp_layer):
        raise RuntimeError(f"the reference did not load cleanly: {info}")
    return model.eval()


def golden_layer(case: Case, d: Dims, model: nn.Module, path: str) -> Tensors:
    """Draw many tokens, keep a few with wide routing margins, and run the block on those."""
    state = model.get_submodule(path).state_dict()
    hashed = "gate.tid2eid" in state
    x, token_ids = torch.randn(POOL, d.hidden).bfloat16().float(), torch.randint(VOCAB, (POOL,))
    trial = run_block(case.family, model, path, x, token_ids)
    if hashed:
        usable = torch.ones(POOL, dtype=torch.bool)
    else:
        bias = next((t.flatten() for k, t in state.items() if k.endswith(SELECTION_BIAS)), None)
        if case.family in ("cohere2_moe", "mistral4"):  # they rank experts as if they had a bias of zeros
            bias = torch.zeros(d.experts)
        jitter = getattr(model.config, "router_jitter_noise", 0.0)
        usable = tokens.stable(FAMILIES[case.family].score, trial["router_logits"], bias, d, jitter)
    rows = tokens.pick(usable, trial["expert_ids"], TOKENS)
    result = run_block(case.family, model, path, x[rows], token_ids[rows])
    return result | ({"token_ids": token_ids[rows].int()} if hashed else {})


def add_adapter(case: Case, root: Path, prefixes: dict[int, str], golden: dict[int, Tensors], legacy: Legacy) -> str:
    """Write root/adapter, add output_adapter to each layer, and say what computed it."""
    directory = root / "adapter"
    if case.lora == "per_expert":
        inputs = {prefixes[layer]: g["input"] for layer, g in golden.items()}
        reply, outputs = legacy.call("adapter", inputs, model=str(root / "model"), directory=str(directory))
        for layer, g in golden.items():
            g["output_adapter"] = outputs[prefixes[layer]]
        return reply["library"]

    if not peft.__version__.startswith("0.18."):
        raise RuntimeError("the fused adapter cases need peft 0.18; later versions changed the layout")
    base = load_reference(case, root / "model")
    paths = moe_blocks(base)
    lora.write_adapter(
        base,
        directory,
        target_modules=["q_proj"],
        use_rslora=case.rslora,
        target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
    )
    adapted = peft.PeftModel.from_pretrained(load_reference(case, root / "model"), directory).get_base_model()
    for layer, g in golden.items():
        g["output_adapter"] = run_block(case.family, adapted, paths[layer], g["input"], torch.empty(0))["output"]
    source = f"peft {peft.__version__} on transformers {transformers.__version__}"
    if case.lora == "fused_v020":
        lora.to_v020_layout(directory)
        source += "; the generator then rewrote the same update in the layout of peft 0.20 and set peft_version"
    return source


def make_case(case: Case, size: str, seed: int, root: Path, scratch: Path, legacy: Legacy) -> None:
    torch.manual_seed(zlib.crc32(f"{seed}/{size}/{case.name}".encode()))
    d: Dims = getattr(case, size)
    shutil.rmtree(root, ignore_errors=True)
    prefixes = save_model(case, d, root / "model")
    reference: Json = {
        "library": f"transformers {transformers.__version__}",
        "torch": torch.__version__,
        "dtype": "float32",
    }

    source = root / "model"
    reference["independence"] = "The library loaded these files and ran its own MoE block."
    if case.format != "bf16":
        source = scratch / case.name
        reference["dequantized_by"] = quantize(case, d, root / "model", source, legacy)
        reference["independence"] = (
            "The library ran its own MoE block on the weights as decoded by dequantized_by. "
            "Activations were not quantized."
        )
    model = load_reference(case, source)
    golden = {layer: golden_layer(case, d, model, path) for layer, path in moe_blocks(model).items()}

    if FAMILIES[case.family].in_v4 and not case.native_v5:  # a second opinion on layout and arithmetic
        reply, outputs = legacy.call("blocks", {prefixes[n]: g["input"] for n, g in golden.items()}, model=str(source))
        error = max(float((outputs[prefixes[n]] - g["output"]).norm() / g["output"].norm()) for n, g in golden.items())
        if not error < 1e-5:
            raise RuntimeError(f"{reply['library']} disagrees: relative error {error:.3g}")
        reference["block_output_also_matches"] = reply["library"]
    if case.lora:
        reference["adapter"] = add_adapter(case, root, prefixes, golden, legacy)
    write_case(root, case, size, seed, prefixes, golden, reference)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="a case's directory under it is replaced")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--size", choices=("small", "odd"), required=True)
    parser.add_argument("--only", default="", metavar="REGEX", help="make only the cases whose names match")
    parser.add_argument("--legacy-python", required=True, help="interpreter with transformers 4.57")
    args = parser.parse_args()

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.out) as scratch:
        legacy = Legacy(args.legacy_python, Path(scratch))
        try:
            for case in CASES:
                if re.search(args.only, case.name):
                    print(case.name, flush=True)
                    make_case(case, args.size, args.seed, args.out / case.name, Path(scratch), legacy)
        finally:
            legacy.close()


if __name__ == "__main__":
    main()
