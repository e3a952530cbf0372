"""Adapters as trainers write them. Each must give PEFT's result, or be refused with the cause."""

import contextlib
import copy
import json
import pickle
import re
import shutil
import subprocess

import peft
import pytest
import safetensors.torch
import torch
import transformers

import moed
from blocks import TOKENS, assert_near, logits, watch_blocks
from moed._native import path_of
from support import Daemon
from tiny_models import tiny_model

ROOT = "base_model.model."
WEIGHTS = "adapter_model.safetensors"
EXPERTS, RANK = 8, 4
FUSED = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


class Served:
    """A tiny model, on disk and in a daemon."""

    def __init__(self, model, folder, client):
        self.model, self.folder, self.client = model, folder, client

    def tune(self, folder, **options):
        """Saves an adapter, and returns the model that PEFT runs with it."""
        config = peft.LoraConfig(r=RANK, lora_alpha=6, **options)
        tuned = peft.get_peft_model(copy.deepcopy(self.model), config).eval()
        for name, tensor in tuned.named_parameters():
            if ".lora_" in name:
                tensor.normal_(0, 0.2)
        tuned.save_pretrained(folder)
        return tuned.get_base_model()

    def load(self, adapter, **keywords):
        model = moed.transformers.from_pretrained(self.folder, client=self.client, **keywords)
        model.load_adapter(adapter, "tuned")
        return model

    def assert_layers(self, adapter, seen):
        remote = self.client.model()
        uploaded = remote.upload_adapter(adapter)
        for number, entry in seen.items():
            x = entry["x"].flatten(0, -2)
            assert_near(remote.layer(number, x, adapter=uploaded), entry["y"].reshape(x.shape))


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    served = {}
    with contextlib.ExitStack() as stack:

        def get(model_type):
            if model_type not in served:
                model, folder = tiny_model(model_type), tmp_path_factory.mktemp(model_type)
                model.save_pretrained(folder)
                daemon = stack.enter_context(Daemon("--model", folder, "--threads", 1))
                served[model_type] = Served(model, folder, stack.enter_context(moed.connect(daemon.socket)))
            return served[model_type]

        yield get


def rewrite(folder, change, **keys):
    tensors = change(safetensors.torch.load_file(folder / WEIGHTS))
    safetensors.torch.save_file({name: a.contiguous().clone() for name, a in tensors.items()}, folder / WEIGHTS)
    config = folder / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | keys))


def rename(folder, pattern, replacement, **keys):
    rewrite(folder, lambda tensors: {re.sub(pattern, replacement, name): a for name, a in tensors.items()}, **keys)


def blocks_of(model):
    seen = watch_blocks(model)
    logits(model)
    return seen


# ---- Names ----


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (ROOT, ""),
        (ROOT, "module."),
        (ROOT, f"{ROOT}_orig_mod."),
        (ROOT, f"_orig_mod.{ROOT}"),
        (ROOT, f"pretrained_model.{ROOT}{ROOT}"),
        (r"(layers\.\d\.)", r"\1_fsdp_wrapped_module._checkpoint_wrapped_module."),
        (r"\.weight$", ".default.weight"),
    ],
)
def test_what_a_trainer_adds_to_the_names_changes_nothing(serve, tmp_path, pattern, replacement):
    gemma = serve("gemma4")
    targets = FUSED | {"target_modules": r".*language_model.*\.(q|gate|up|down)_proj"}
    tuned = gemma.tune(tmp_path, alpha_pattern={r"^model\.language_model\.layers\.1\.mlp\.up_proj": 20}, **targets)
    identity = gemma.client.model().upload_adapter(tmp_path).identity
    rename(tmp_path, pattern, replacement)
    gemma.assert_layers(tmp_path, blocks_of(tuned))
    assert gemma.client.model().upload_adapter(tmp_path).identity == identity
    assert_near(logits(gemma.load(tmp_path)), logits(tuned))


def pair(module):
    return {f"{module}.lora_A.weight": torch.ones(RANK, 32), f"{module}.lora_B.weight": torch.ones(8, RANK)}


@pytest.mark.parametrize(
    ("model_type", "module", "in_block"),
    [
        ("gemma4", "policy.layers.1.mlp.up_proj", True),
        ("gemma4", "policy.layers.1.router.proj", True),
        ("gemma4", "model.vision_tower.encoder.layers.0.mlp.up_proj", False),
        ("gemma4", "model.vision_tower.encoder.layers.0.mlp.experts", False),
        ("gpt_oss", "policy.layers.1.mlp.router", True),
        ("minimax_m3_vl", "policy.layers.1.block_sparse_moe.gate", True),
        ("qwen3_5_moe", "policy.layers.1.mlp.shared_expert_gate", True),
        ("qwen3_5_moe", "model.layers.1.moe.shared_expert.up_proj", True),
        ("qwen3_5_moe", "policy.layers.1.self_attn.gate", False),
    ],
)
def test_a_blocks_tensor_under_an_unknown_name_stops_the_layer_operation(serve, model_type, module, in_block):
    remote, x = serve(model_type).client.model(), torch.randn(2, 32)
    adapter = remote.upload_adapter(pair(module), {"peft_type": "LORA", "r": RANK})
    if in_block:
        with pytest.raises(moed.UnsupportedError, match=f"also updates {module}"):
            remote.layer(1, x, adapter=adapter)
    else:
        assert torch.equal(remote.layer(1, x, adapter=adapter), remote.layer(1, x))


@pytest.mark.parametrize(
    ("tensors", "keys", "cause"),
    [
        (pair("policy.layers.0.mlp.experts"), {}, r"none of its MoE blocks, of which the first is model.layers.0.mlp"),
        (pair("model.layers.0.mlp.gate") | pair("_orig_mod.model.layers.0.mlp.gate"), {}, "is there twice"),
        (pair("model.layers.0.mlp.gate"), {"alpha_pattern": {"_orig_mod.lm_head": 1}}, "names the wrapper _orig_mod"),
    ],
)
def test_names_whose_meaning_is_unclear_are_refused(serve, tensors, keys, cause):
    with pytest.raises(moed.Error, match=cause):
        serve("gpt_oss").client.model().upload_adapter(tensors, {"peft_type": "LORA", "r": RANK} | keys)


@pytest.mark.parametrize("model_type", ["minimax_m3_vl", "sarvam_moe"])
def test_the_names_on_disk_of_weights_that_transformers_joins_or_splits(serve, tmp_path, model_type):
    served = serve(model_type)
    merged = shutil.copytree(served.folder, tmp_path / "merged")
    weights, tensors = safetensors.torch.load_file(merged / "model.safetensors"), {}
    for name, weight in weights.items():
        if re.search(r"layers\..*(_proj|query_key_value|\.gate|\.w\d)\.weight", name) and "vision" not in name:
            a, b = torch.randn(RANK, weight.shape[1]) / 8, torch.randn(len(weight), RANK) / 8
            module = name.removesuffix(".weight")
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += 2 * b @ a
    safetensors.torch.save_file(weights, merged / "model.safetensors")

    model = moed.transformers.from_pretrained(served.folder, client=served.client)
    model.load_adapter(adapter_state_dict=tensors, peft_config={"peft_type": "LORA", "r": RANK})
    assert_near(logits(model), logits(type(served.model).from_pretrained(merged, experts_implementation="eager")))


# ---- Unsloth ----


def test_unsloths_module_for_each_expert_of_gpt_oss(serve, tmp_path):
    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            stack, modules = tensors.pop(name), "gate_up_projs" if "base_layer" in name else "down_projs"
            for e in range(EXPERTS):
                own = re.sub(r"experts\.(base_layer\.)?", f"experts.{modules}.{e}.", name)
                tensors[own] = stack[RANK * e : RANK * (e + 1)] if "lora_A" in name else stack[:, e::EXPERTS]
        return tensors

    served = serve("gpt_oss")
    tuned = served.tune(tmp_path, alpha_pattern={"experts.down_proj": 20}, **FUSED)
    rewrite(tmp_path, unstack, target_parameters=None, alpha_pattern={r"down_projs\.\d+": 20})
    served.assert_layers(tmp_path, blocks_of(tuned))
    assert_near(logits(served.load(tmp_path)), logits(tuned))


@pytest.mark.parametrize("keys", [{"lora_B_layout": "grouped_by_expert"}, {}])
def test_unsloths_b_with_an_axis_for_the_experts(serve, tmp_path, keys):
    def regroup(tensors):
        stacks = {name: b for name, b in tensors.items() if ".experts." in name and "lora_B" in name}
        return tensors | {name: b.view(-1, RANK, EXPERTS).transpose(1, 2) for name, b in stacks.items()}

    served = serve("qwen3_5_moe")
    tuned = served.tune(tmp_path, **FUSED)
    rewrite(tmp_path, regroup, **keys)
    served.assert_layers(tmp_path, blocks_of(tuned))

    rewrite(tmp_path, lambda tensors: {name: a.transpose(1, -1) if a.dim() == 3 else a for name, a in tensors.items()})
    with pytest.raises(moed.Error, match=r"has shape \[\d+, 4, 8\]"):
        served.client.model().upload_adapter(tmp_path)


# ---- The client's modules ----


@pytest.mark.parametrize(
    ("model_type", "targets"),
    [("gpt_oss", ["lm_head"]), ("gpt_oss", ["embed_tokens", "q_proj"]), ("gemma4", ["embed_tokens", "lm_head"])],
)
def test_the_head_and_the_embeddings(serve, tmp_path, model_type, targets):
    served = serve(model_type)
    tuned = served.tune(tmp_path, target_modules=targets)
    model = served.load(tmp_path)
    model.load_adapter(tmp_path, "again")  # Its copies are compared with the model's own weights, and not the updated.
    assert_near(logits(model), logits(tuned))

    model = pickle.loads(pickle.dumps(model))
    rows = model(input_ids=TOKENS.repeat(2, 1), adapter_names=["__base__", "tuned"]).logits
    assert_near(rows, torch.cat([logits(served.model), logits(tuned)]))
    model.disable_adapters()
    assert_near(logits(model), logits(served.model))


@pytest.mark.parametrize("change", [lambda weight: weight * 1.01, lambda weight: weight.repeat(2, 1)])
def test_a_saved_head_may_be_rounded_but_not_changed(serve, tmp_path, change):
    served, head = serve("gpt_oss"), f"{ROOT}lm_head.base_layer.weight"
    tuned = served.tune(tmp_path, target_modules=["lm_head"])
    rewrite(tmp_path, lambda tensors: tensors | {head: tensors[head].bfloat16()})
    assert_near(logits(served.load(tmp_path)), logits(tuned))
    rewrite(tmp_path, lambda tensors: tensors | {head: change(tensors[head])})
    with pytest.raises(moed.UnsupportedError, match="lm_head.base_layer.weight would replace a weight of the model"):
        served.load(tmp_path)


def test_a_convolution(serve, tmp_path):
    served = serve("qwen3_5_moe")
    want = served.tune(tmp_path, target_modules=["patch_embed.proj"]).model.visual.patch_embed
    model = served.load(tmp_path)
    patches = torch.randn(3, want.proj.weight[0].numel())
    assert_near(model.model.visual.patch_embed(patches), want(patches))
    model.disable_adapters()
    assert_near(model.model.visual.patch_embed(patches), served.model.model.visual.patch_embed(patches))


def test_a_text_class_leaves_out_only_the_towers_that_it_lacks(serve, tmp_path):
    served = serve("qwen3_5_moe")
    tuned = served.tune(tmp_path, target_modules="all-linear")
    assert any(".visual." in name for name in safetensors.torch.load_file(tmp_path / WEIGHTS))
    assert_near(logits(served.load(tmp_path, model_class=transformers.AutoModelForCausalLM)), logits(tuned))
    rename(tmp_path, "language_model", "policy")
    with pytest.raises(moed.InvalidError, match="changes model.policy.layers.* the model has no such matrix"):
        served.load(tmp_path, model_class=transformers.AutoModelForCausalLM)


def test_the_experts_of_a_vision_tower_are_refused_by_the_client(serve, tmp_path):
    served = serve("dots3_note")
    tuned = served.tune(tmp_path, **FUSED | {"target_modules": []})
    served.assert_layers(tmp_path, blocks_of(tuned))
    with pytest.raises(moed.UnsupportedError, match="vision_tower.* is for experts outside the language model"):
        served.load(tmp_path)


# ---- Folders ----


def test_an_adapter_in_the_models_folder(serve, tmp_path, capfd):
    served = serve("gpt_oss")
    folder = shutil.copytree(served.folder, tmp_path / "both")
    served.tune(folder, **FUSED)
    want = logits(type(served.model).from_pretrained(folder, experts_implementation="eager"))
    model = moed.transformers.from_pretrained(folder, client=served.client, adapter_name="own")
    assert model.active_adapters() == ["own"]
    assert_near(logits(model), want)

    for flags in ([], ["--adapter", folder]):
        capfd.readouterr()
        subprocess.run([path_of("moectl"), "inspect", *flags, folder], check=True)
        with Daemon("--model", folder, *flags):
            warnings = re.findall(f"also has a LoRA adapter.* --adapter .*{folder}", capfd.readouterr().err)
        assert len(warnings) == (0 if flags else 2)


def test_an_adapters_folder_or_id_stands_for_its_model(serve, tmp_path):
    served, snapshot = serve("gpt_oss"), tmp_path / "models--org--tuned/snapshots" / ("a" * 40)
    tuned = served.tune(snapshot, **FUSED)
    rewrite(snapshot, dict, base_model_name_or_path=str(served.folder))
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs/main").write_text(snapshot.name)
    options = {"client": served.client, "cache_dir": tmp_path}
    for source in (snapshot, "org/tuned"):
        assert_near(logits(moed.transformers.from_pretrained(source, **options)), logits(tuned))

    shutil.copytree(served.folder, snapshot, dirs_exist_ok=True)
    with pytest.warns(UserWarning, match="has both a model and an adapter"):
        assert_near(logits(moed.transformers.from_pretrained("org/tuned", **options)), logits(served.model))


def test_an_update_to_a_decoder_s_experts_leaves_the_encoder_s_alone(serve, tmp_path):
    """DiffusionGemma's encoder and decoder have the same weights, and so one layer in the daemon."""
    served = serve("diffusion_gemma")
    targets = [name for name, _ in served.model.named_parameters(remove_duplicate=False) if ".experts." in name]
    tuned = served.tune(tmp_path, target_modules=[], target_parameters=[name for name in targets if "decoder" in name])
    assert_near(logits(served.load(tmp_path)), logits(tuned))
