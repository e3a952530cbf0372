"""from_pretrained against plain transformers, on the conformance checkpoints."""

import json
import os
import re
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers

import moed
import verify
from support import CASES, Daemon, synth
from tiny_models import tiny_model

DESCRIPTIONS = {path.parent.name: json.loads(path.read_text()) for path in sorted(CASES.glob("*/case.json"))}
QUANTIZED = [name for name, case in DESCRIPTIONS.items() if case["format"] not in ("bf16", "f16", "f32")]
ADAPTED = [name for name, case in DESCRIPTIONS.items() if case["adapter"]]
# transformers lacks the families whose cases name their makers' code, and the privacy filter generates no text.
NO_TEXT = ["openai_privacy_filter"] + [name for name, case in DESCRIPTIONS.items() if "code" in case["reference"]]
PLAIN = [name for name in DESCRIPTIONS if name not in QUANTIZED + ADAPTED + NO_TEXT]
PROMPTS = torch.tensor([[5, 9, 14, 3, 7, 11], [8, 8, 12, 4, 6, 13]])


def folder_of(case):
    return CASES / case / "model"


def plain(folder):
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    return kind.from_pretrained(folder, dtype=torch.float32)


def served(daemon, folder, **keywords):
    return moed.transformers.from_pretrained(folder, socket=daemon.socket, **{"dtype": torch.float32} | keywords)


def generate(model, **keywords):
    options = {"do_sample": False, "min_new_tokens": 12, "max_new_tokens": 12, "pad_token_id": 0}
    options |= {"output_logits": True, "return_dict_in_generate": True, "attention_mask": torch.ones_like(PROMPTS)}
    if model.config.is_encoder_decoder:
        options["decoder_start_token_id"] = 0
    output = model.generate(input_ids=PROMPTS, **options, **keywords)
    return output.sequences, torch.stack(output.logits)


def assert_generates_alike(got, want, **keywords):
    (tokens, logits), (want_tokens, want_logits) = generate(got, **keywords), generate(want)
    assert tokens.tolist() == want_tokens.tolist()
    assert (logits - want_logits).norm() < 1e-4 * want_logits.norm()


@pytest.mark.parametrize("case", PLAIN)
def test_greedy_generation_gives_the_same_tokens(case):
    with Daemon("--model", folder_of(case)) as daemon:
        model, report = served(daemon, folder_of(case), output_loading_info=True)
        assert not report["missing_keys"]
        assert not [name for name, _ in model.named_parameters() if ".experts." in name]
        assert_generates_alike(model, plain(folder_of(case)))
        assert all(layer["tokens"] > 0 for layer in model.moed.client.stats()["models"][0]["layers"])


@pytest.mark.parametrize("case", PLAIN)
def test_the_losses_and_the_record_are_those_of_the_daemons_own_router(case):
    inputs = {}
    with Daemon("--model", folder_of(case)) as daemon:
        model = served(daemon, folder_of(case))
        for block in model.modules():
            if isinstance(experts := getattr(block, "experts", None), moed.torch.Experts):
                router = getattr(block, "gate", None) or block.router
                router.register_forward_pre_hook(lambda _, x, layer=experts.layer: inputs.update({layer: x[0]}))
        with torch.no_grad(), model.record_routing() as record:
            model(input_ids=PROMPTS, **{"decoder_input_ids": PROMPTS} if model.config.is_encoder_decoder else {})

        layers, counts = model.moed.client.stats()["models"][0]["layers"], model.moed.expert_counts()
        assert record.layers == [layer["layer"] for layer in layers]
        for i, (number, layer) in enumerate(zip(record.layers, layers, strict=True)):
            future = model.moed.submit_route(number, inputs[number].reshape(*PROMPTS.shape, -1), PROMPTS, report=True)
            assert layer["z_loss"] == pytest.approx(future.outcome().report.z_loss, rel=1e-4)
            ids = torch.from_numpy(record.ids()[:, :, i]).long()
            assert ids.sort().values.tolist() == future.result()[0].sort().values.tolist()
            assert counts[i].tolist() == ids.flatten().bincount(minlength=counts.shape[1]).tolist()


def decoded_copy(case, folder, adapter=None):
    """The same model in F32, by the conformance cases' own decoder, with any adapter merged in."""
    checkpoint = verify.Checkpoint(folder_of(case), adapter=adapter)
    parts = ("qweight", "weight_packed", "weight")
    modules = {name.rpartition(".")[0] for name in checkpoint.t if name.rpartition(".")[2] in parts}
    tensors = {f"{module}.weight": checkpoint.matrix(module) for module in modules}
    for name, tensor in checkpoint.t.items():
        module, _, part = name.rpartition(".")
        if part.endswith("_blocks"):
            values = checkpoint.fp4(tensor) * 2.0 ** (
                checkpoint.t[name.replace("_blocks", "_scales")][..., None] - 127.0
            )
            tensors[name.removesuffix("_blocks")] = values.reshape(*values.shape[:2], -1).swapaxes(1, 2)
        elif not part.endswith("_scales") and (module not in modules or "bias" in part or part == "tid2eid"):
            tensors[name] = tensor

    folder.mkdir()
    config = json.loads((folder_of(case) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({k: v for k, v in config.items() if k != "quantization_config"}))
    tensors = {
        name: torch.tensor(a.astype("float32" if a.dtype.kind == "f" else a.dtype)) for name, a in tensors.items()
    }
    safetensors.torch.save_file({name: a.contiguous() for name, a in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantized_checkpoint_generates_as_its_decoded_form(case, tmp_path):
    with Daemon("--model", folder_of(case)) as daemon:
        model, report = served(daemon, folder_of(case), output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"]
        assert_generates_alike(model, plain(decoded_copy(case, tmp_path / "decoded")))


@pytest.fixture(scope="module")
def qwen():
    with Daemon("--model", folder_of("qwen2_moe")) as running:
        yield running


def test_bf16_and_a_compiled_static_cache(qwen):
    model = served(qwen, folder_of("qwen2_moe"))
    half = served(qwen, folder_of("qwen2_moe"), dtype="auto")
    assert half.dtype == torch.bfloat16
    assert (half(PROMPTS).logits - model(PROMPTS).logits).norm() < 0.1 * model(PROMPTS).logits.norm()

    model.forward = torch.compile(model.forward, fullgraph=True, backend="aot_eager")
    assert_generates_alike(model, plain(folder_of("qwen2_moe")), cache_implementation="static")
    layer = model.moed.client.stats()["models"][0]["layers"][0]
    assert layer["scored_tokens"] == layer["tokens"]


def test_a_record_follows_the_steps_of_generation(qwen):
    model = served(qwen, folder_of("qwen2_moe"))
    with model.record_routing() as steps:
        tokens, _ = generate(model)
    with model.record_routing() as whole:
        model(tokens[:, :-1])
    assert steps.ids().shape == (2, 17, 2, 4)
    assert steps.ids().tolist() == whole.ids().tolist()

    with model.record_routing() as mixed:
        model(PROMPTS), model(PROMPTS[:1])
    with pytest.raises(moed.InvalidError, match="batches of .1, 2. rows"):
        mixed.ids()


def counter(file, name):
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[0])


def test_the_experts_are_neither_read_nor_allocated(tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder_of("qwen3_moe_norm"), moe_intermediate_size=16384)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size > 100e6

    with Daemon("--model", tmp_path) as daemon:
        with Daemon("--model", folder_of("qwen3_moe_norm")) as small:
            served(small, folder_of("qwen3_moe_norm"))  # so that everything is imported
        Path("/proc/self/clear_refs").write_text("5")
        peak, read = counter("status", "VmHWM"), counter("io", "rchar")  # the latter counts moectl too, once it ends
        served(daemon, tmp_path)
        assert counter("status", "VmHWM") - peak < 10_000
        assert counter("io", "rchar") - read < 1e6


def test_a_quantized_matrix_is_decoded_in_little_more_memory_than_it_keeps(tmp_path):
    shutil.copytree(folder_of("fp8_tensor"), tmp_path, dirs_exist_ok=True)
    tensors, config = (
        safetensors.torch.load_file(tmp_path / "model.safetensors"),
        json.loads((tmp_path / "config.json").read_text()),
    )
    shape = (1 << 18, config["hidden_size"])
    for module in ("lm_head", "model.embed_tokens"):
        tensors[f"{module}.weight"] = torch.full(shape, 0x38, dtype=torch.uint8).view(torch.float8_e4m3fn)
        tensors[f"{module}.weight_scale"] = torch.tensor(0.5)
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text(json.dumps(config | {"vocab_size": shape[0]}))

    with Daemon("--model", tmp_path) as daemon:
        first = served(daemon, tmp_path, dtype=torch.bfloat16)  # so that everything is imported
        Path("/proc/self/clear_refs").write_text("5")
        peak = counter("status", "VmHWM")
        second = served(daemon, tmp_path, dtype=torch.bfloat16)
        assert counter("status", "VmHWM") - peak < 1.1 * 2 * first.lm_head.weight.nbytes / 1024
        assert (second.lm_head.weight == 0.5).all()


def test_the_neighbours_of_a_quantized_matrix_are_kept(tmp_path):
    """They are a router's selection bias, and scales for the KV cache. Transformers saves one shared expert of two."""
    model = tiny_model("deepseek_v4", {"n_shared_experts": 2})
    for weight in model.parameters():
        weight.data = weight.data.to(torch.float8_e4m3fn).float()
    model.save_pretrained(tmp_path)
    tensors = safetensors.torch.load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if re.search(r"(\.gate|shared_experts\.w\d|wkv)\.weight$", name)]:
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        for part in ("weight_scale", "output_scale") if "wkv" in name else ("weight_scale",):
            tensors[name.removesuffix("weight") + part] = torch.tensor(1.0)
    assert {"gate", "w1", "wkv"} <= {name.split(".")[-2] for name in tensors if name.endswith("weight_scale")}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    with Daemon("--model", tmp_path) as daemon, torch.no_grad():
        got, want = (each(PROMPTS).logits for each in (served(daemon, tmp_path), model))
    assert (got - want).norm() < 1e-4 * want.norm()


def test_other_weights_of_the_same_shape_are_an_error(qwen, tmp_path):
    tensors = safetensors.torch.load_file(folder_of("qwen2_moe") / "model.safetensors")
    tuned = {name: a * 1.25 if ".experts." in name else a for name, a in tensors.items()}
    safetensors.torch.save_file(tuned, tmp_path / "model.safetensors")
    shutil.copy(folder_of("qwen2_moe") / "config.json", tmp_path)
    with pytest.raises(moed.WrongWeightsError, match="has the fingerprint"):
        served(qwen, tmp_path)
    with Daemon("--model", f"old={folder_of('qwen2_moe')}", "--model", f"new={tmp_path}") as both:
        assert served(both, tmp_path).moed.name == "new"


def test_a_gguf_model_is_an_error_on_either_side(qwen, tmp_path):
    path = synth(tmp_path / "m.gguf", form="Q8_0")
    with pytest.raises(moed.Error, match="m.gguf is a GGUF file, but moed.transformers needs"):
        served(qwen, path)
    with pytest.raises(moed.Error, match="holds a GGUF model, but moed.transformers needs"):
        served(qwen, tmp_path)
    with Daemon("--model", path) as daemon, pytest.raises(moed.WrongWeightsError, match="m comes from a GGUF file"):
        served(daemon, folder_of("qwen3_moe_norm"))


def test_one_other_expert_or_other_arithmetic_is_an_error(tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder_of("qwen3_moe_norm"), num_experts=128, num_hidden_layers=1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "original")
    copy = shutil.copytree(tmp_path / "original", tmp_path / "copy")
    tensors = safetensors.torch.load_file(tmp_path / "original/model.safetensors")
    with Daemon("--model", tmp_path / "original") as daemon:
        differences = set()
        for expert in range(0, 128, 16):
            noise = {name: torch.randn_like(a) for name, a in tensors.items() if f".experts.{expert}." in name}
            safetensors.torch.save_file(tensors | noise, copy / "model.safetensors")
            with pytest.raises(moed.WrongWeightsError) as caught:
                served(daemon, copy)
            differences.add(re.findall("has the (\\w+)", str(caught.value))[0])
        assert "identity" in differences  # which means that the fingerprint missed it

        safetensors.torch.save_file(tensors, copy / "model.safetensors")
        assert served(daemon, copy).moed.name == "original"
        config.norm_topk_prob = not config.norm_topk_prob
        config.save_pretrained(copy)
        with pytest.raises(moed.WrongWeightsError, match="has the identity"):
            served(daemon, copy)


def test_a_hub_id_comes_from_the_cache(qwen, tmp_path):
    with pytest.raises(moed.NotFoundError, match="hf download org/name"):
        served(qwen, "org/name", cache_dir=tmp_path)
    snapshot = tmp_path / "models--org--name/snapshots" / ("a" * 40)
    shutil.copytree(folder_of("qwen2_moe"), snapshot, copy_function=os.symlink)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    assert served(qwen, "org/name", cache_dir=tmp_path).name_or_path == "org/name"


def test_what_would_lose_the_experts_is_refused(qwen, tmp_path):
    model = served(qwen, folder_of("qwen2_moe"))
    with pytest.raises(moed.UnsupportedError, match="saved without them"):
        model.save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()
    with pytest.raises(moed.UnsupportedError, match="hidden_act cannot be used"):
        served(qwen, folder_of("qwen2_moe"), hidden_act="relu")
    with pytest.raises(RuntimeError, match="inference only"):
        model(PROMPTS, labels=PROMPTS).loss.backward()


@pytest.mark.parametrize("case", ADAPTED)
def test_peft_cannot_drop_an_update_to_the_experts(case):
    with Daemon("--model", folder_of(case)) as daemon, pytest.raises(moed.UnsupportedError, match="load_adapter"):
        peft.PeftModel.from_pretrained(served(daemon, folder_of(case)), CASES / case / "adapter")


def test_a_wrapper_and_its_text_model_stand_in_for_each_other(tmp_path):
    folder = shutil.copytree(folder_of("qwen3_5_moe"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["ItsMakersOwnClass"]}))
    torch.manual_seed(0)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    text_model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tuned = peft.get_peft_model(text_model, peft.LoraConfig(r=4, init_lora_weights=False, **targets)).eval()
    tuned.save_pretrained(tmp_path / "tuned")

    with Daemon("--model", folder, "--adapter", tmp_path / "tuned") as daemon:
        for model_class in (None, transformers.AutoModelForCausalLM):
            model = served(daemon, folder, model_class=model_class)
            assert hasattr(model.model, "visual") == (model_class is None)
            model.load_adapter(tmp_path / "tuned")
            assert_generates_alike(model, tuned)


def test_an_adapter_with_a_module_for_each_expert(tmp_path):
    case, adapter = "lora_per_expert", CASES / "lora_per_expert/adapter"
    with Daemon("--model", folder_of(case), "--adapter", f"tuned={adapter}") as daemon:
        model = served(daemon, folder_of(case))
        assert model.load_adapter(adapter) == "tuned"
        assert_generates_alike(model, plain(decoded_copy(case, tmp_path / "merged", adapter)))


@pytest.mark.parametrize(
    ("case", "router"), [("qwen2_moe", "gate"), ("gpt_oss", "router"), ("mixtral_sharded", "gate")]
)
def test_adapters_that_peft_makes_are_loaded_switched_and_disabled(case, router, tmp_path):
    experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
    modules = r".*\.(q_proj|shared_expert\.(gate|up|down)_proj)"
    configs = {
        "all": {"target_parameters": [*experts, f"mlp.{router}.weight"], "alpha_pattern": {"experts.down_proj": 1}},
        "down": {"target_parameters": experts[1:], "use_rslora": True, "rank_pattern": {"q_proj": 2}},
        "linear": {"target_modules": "all-linear"},
        "local": {"target_modules": ["q_proj"]},
    }
    torch.manual_seed(0)
    tuned = {}
    for name, options in configs.items():
        config = peft.LoraConfig(r=4, lora_alpha=3, init_lora_weights=False, **{"target_modules": modules} | options)
        tuned[name] = peft.get_peft_model(plain(folder_of(case)), config).eval()
        tuned[name].save_pretrained(tmp_path / name)

    with Daemon("--model", folder_of(case), *(f"--adapter={tmp_path / name}" for name in configs)) as daemon:
        model = served(daemon, folder_of(case))
        for name in configs:
            model.load_adapter(tmp_path / name, name)
        for name in configs:
            model.set_adapter(name)
            assert model.active_adapters() == [name]
            assert_generates_alike(model, tuned[name])
        model.set_adapter("all")
        model.disable_adapters()
        assert_generates_alike(model, plain(folder_of(case)))
        model.enable_adapters()
        assert_generates_alike(model, tuned["all"])

    with Daemon("--model", folder_of(case)) as daemon:
        model = served(daemon, folder_of(case))
        assert model.load_adapter(tmp_path / "all") == "default"
        assert_generates_alike(model, tuned["all"])
    with Daemon("--model", folder_of(case), "--max-upload-mib", 0) as daemon:
        with pytest.raises(moed.WrongWeightsError, match="--adapter NAME="):
            served(daemon, folder_of(case)).load_adapter(tmp_path / "all")
