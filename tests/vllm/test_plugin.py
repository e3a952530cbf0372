"""vLLM's engine with the plugin, on the conformance checkpoints.

An engine leaves state behind in its process, so each one runs in a fork of this one.
"""

import concurrent.futures
import errno
import functools
import gc
import json
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
import vllm.v1.engine.llm_engine
import vllm.v1.worker.gpu.model_runner  # noqa: F401 (so that each fork need not import these)
from vllm import LLM, SamplingParams

import moed
from support import CASES, Daemon

PROMPTS = [[5, 9, 14, 3, 7, 11], [8, 8, 12]]
TOKENS = sum(len(prompt) + 3 for prompt in PROMPTS)  # that pass each layer
ENGINE = {"skip_tokenizer_init": True, "language_model_only": True, "dtype": "float32", "enforce_eager": True}
ENGINE |= {"max_model_len": 64, "max_num_seqs": 2, "kv_cache_memory_bytes": 1 << 24, "max_logprobs": 32}

# The overrides give vLLM the names and keys that these families' published checkpoints have.
PLAIN = {
    "deepseek_v3": {},
    "gemma4": {"architectures": ["Gemma4ForCausalLM"]},
    "glm4_moe": {},
    "gpt_oss": {},
    "granitemoe": {},
    "llama4": {},
    "minimax_m2": {"rotary_dim": 8, "use_routing_bias": True},
    "mixtral_sharded": {},
    "olmoe": {},
    "qwen2_moe": {},
    "qwen3_moe_fused": {},
    "qwen3_moe_norm": {},
}
QUANTIZED = ["fp8_channel_ct", "int8_ct_packed", "mxfp4", "nvfp4_ct"]
QUANTIZED_THROUGHOUT = {
    "awq_int4": "modules_to_not_convert",
    "fp8_block": "ignored_layers",
    "gptq_int4": "modules_to_not_convert",
}


def folder_of(case):
    return CASES / case / "model"


@pytest.fixture(scope="module")
def daemon():
    cases = [*PLAIN, "ernie4_5_moe", *QUANTIZED, *QUANTIZED_THROUGHOUT]
    with Daemon("--direct", "cpu", *(f"--model={case}={folder_of(case)}" for case in cases)) as running:
        yield running


def in_fork(socket, work, *arguments, **keywords):
    """Without a socket, the plugin stays off."""
    gc.freeze()  # vLLM collects garbage often
    switch_on = functools.partial(os.environ.update, MOED_EXEC="1" if socket else "", MOED_SOCKET=str(socket))
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("fork"), switch_on) as pool:
        return pool.submit(work, *arguments, **keywords).result()


def start(folder, **options):
    return LLM(str(folder), **ENGINE | options)


def sample(llm):
    """Returns, for each prompt, the tokens and the log probabilities of the whole vocabulary at each step."""
    options = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, detokenize=False, logprobs=32)
    outputs = [each.outputs[0] for each in llm.generate([{"prompt_token_ids": p} for p in PROMPTS], options)]
    return [(each.token_ids, [[step[n].logprob for n in range(32)] for step in each.logprobs]) for each in outputs]


def generate(folder, **options):
    llm = start(folder, **options)
    try:
        return sample(llm)
    finally:
        llm.llm_engine.engine_core.shutdown()


def plain(folder):
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    return kind.from_pretrained(folder, dtype=torch.float32)


def assert_alike(samples, reference, exact=True):
    for prompt, (tokens, logprobs) in zip(PROMPTS, samples, strict=True):
        want = reference(torch.tensor([prompt + tokens[:-1]])).logits[0, len(prompt) - 1 :].log_softmax(-1)
        error = (torch.tensor(logprobs) - want).norm() / (want - want.mean(-1, keepdim=True)).norm()
        assert error < (1e-4 if exact else 0.1)  # as for moed.transformers in F32 and in BF16
        assert not exact or tokens == want.argmax(-1).tolist()


def layers_of(daemon, case):
    return next(each for each in moed.connect(daemon.socket).stats()["models"] if each["name"] == case)["layers"]


@pytest.mark.parametrize("case", PLAIN)
def test_a_family_generates_as_in_plain_transformers(daemon, case):
    assert_alike(in_fork(daemon.socket, generate, folder_of(case), hf_overrides=PLAIN[case]), plain(folder_of(case)))
    assert all(layer["tokens"] > 0 and layer["z_loss"] > 0 for layer in layers_of(daemon, case))


def test_ernie_generates_as_in_vllm_alone(daemon):
    """vLLM and transformers disagree on this checkpoint, even without moed."""
    run = functools.partial(generate, folder_of("ernie4_5_moe"))
    for (tokens, logprobs), want in zip(in_fork(daemon.socket, run), in_fork(None, run), strict=True):
        assert tokens == want[0]
        torch.testing.assert_close(logprobs, want[1], rtol=1e-4, atol=1e-4)
    assert all(layer["tokens"] == TOKENS for layer in layers_of(daemon, "ernie4_5_moe"))


@pytest.mark.parametrize("case", QUANTIZED)
def test_a_quantized_checkpoint_generates_as_in_moed_transformers(daemon, case):
    """tests/python compares that with the decoded checkpoint. vLLM takes most formats only in 16 bits."""
    reference = moed.transformers.from_pretrained(folder_of(case), socket=daemon.socket, dtype="float32")
    assert_alike(in_fork(daemon.socket, generate, folder_of(case), dtype="bfloat16"), reference, exact=False)


@pytest.mark.parametrize("case", QUANTIZED_THROUGHOUT)
def test_a_checkpoint_whose_other_matrices_have_to_be_decoded(daemon, case, tmp_path):
    """The CUDA wheel has no kernels for quantized matrices on the CPU."""
    reference = moed.transformers.from_pretrained(folder_of(case), socket=daemon.socket, dtype="float32")
    stored = safetensors.torch.load_file(folder_of(case) / "model.safetensors")
    tensors = {name: a for name, a in stored.items() if ".experts." in name} | reference.state_dict()
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    config = json.loads((folder_of(case) / "config.json").read_text())
    decoded = [name.removesuffix(".weight") for name in reference.state_dict()]
    config["quantization_config"][QUANTIZED_THROUGHOUT[case]] = decoded
    (tmp_path / "config.json").write_text(json.dumps(config))
    with Daemon("--model", tmp_path) as own:
        assert_alike(in_fork(own.socket, generate, tmp_path, dtype="float16"), reference, exact=False)


def test_the_transformers_back_end(daemon):
    folder = folder_of("qwen3_moe_norm")
    assert_alike(in_fork(daemon.socket, generate, folder, model_impl="transformers"), plain(folder))


def test_a_compiled_model(daemon):
    folder, compilation = folder_of("granitemoe"), {"mode": "DYNAMO_TRACE_ONCE", "backend": "eager"}
    options = {"enforce_eager": False, "compilation_config": compilation, "kernel_config": {"enable_jit_warmup": False}}
    assert_alike(in_fork(daemon.socket, generate, folder, **options), plain(folder))


@pytest.mark.parametrize(("case", "by_expert"), [("qwen2_moe", False), ("glm4_moe", True)])
def test_two_ranks_count_the_experts_once(daemon, case, by_expert):
    before = layers_of(daemon, case)[0]["tokens"]
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    assert_alike(in_fork(daemon.socket, generate, folder_of(case), **options), plain(folder_of(case)))
    assert layers_of(daemon, case)[0]["tokens"] - before == TOKENS


def growth_in_kb(small, large):
    def peak():
        return int(re.findall(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[0])

    start(small).llm_engine.engine_core.shutdown()  # so that everything is imported
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    start(large)
    return peak() - before


def test_the_experts_are_neither_read_nor_allocated(tmp_path):
    small = folder_of("qwen3_moe_norm")
    config = transformers.AutoConfig.from_pretrained(small, moe_intermediate_size=65536)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert (tmp_path / "model.safetensors").stat().st_size > 400e6
    with Daemon("--model", f"small={small}", "--model", f"large={tmp_path}") as daemon:
        assert in_fork(daemon.socket, growth_in_kb, small, tmp_path) < 50_000


def steps_until_a_late_failure(folder):
    """On a GPU a call fails after it has returned. Here the first check after any call stands in for that."""
    llm, events = start(folder), []

    def check(model):
        events.append("check")
        if "call" in events:
            raise moed.DisconnectedError(errno.ECONNRESET, "a late failure")

    moed.torch.check, moed.torch.wake = check, lambda _: events.append("wake")
    torch.nn.modules.module.register_module_forward_hook(
        lambda module, *_: events.append("call") if isinstance(module, moed.torch.Experts) else None
    )
    with pytest.raises(moed.DisconnectedError, match="a late failure"):
        llm.generate({"prompt_token_ids": PROMPTS[0]}, SamplingParams(max_tokens=1, detokenize=False))
    return events


def test_a_step_is_checked_before_its_token_is_returned(daemon):
    events = in_fork(daemon.socket, steps_until_a_late_failure, folder_of("granitemoe"))
    assert events == ["check", "wake", "call", "call", "check"]


def test_a_dense_model_needs_no_daemon(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(vocab_size=32, **sizes)).eval()
    model.save_pretrained(tmp_path)
    assert_alike(in_fork(tmp_path / "none", generate, tmp_path), model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_format": "dummy"}, "--load-format dummy cannot be used"),
        ({"enable_lora": True}, "--enable-lora cannot be used"),
        ({"hf_overrides": {"hidden_act": "gelu"}}, "hidden_act cannot be used"),
        ({"hf_overrides": {"num_local_experts": 4}}, "vLLM has 4 experts in model.layers.0"),
    ],
)
def test_what_would_change_the_experts_is_refused(daemon, options, message):
    with pytest.raises(moed.Error, match=message):
        in_fork(daemon.socket, generate, folder_of("granitemoe"), **options)


def test_a_model_that_the_daemon_lacks_is_an_error(daemon):
    with pytest.raises(moed.WrongWeightsError, match="to load them, run: moectl load .*qwen3_moe_nonorm"):
        in_fork(daemon.socket, generate, folder_of("qwen3_moe_nonorm"))


class OwnExperts(torch.nn.Module):
    def __init__(self, **_):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(8, 64, 64))


def start_with_another_layer(kind):
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
    from vllm.model_executor.models import granitemoe

    subclass = type("ScaledExperts", (RoutedExperts,), {})
    factory = functools.partial(granitemoe.FusedMoEFactory, routed_experts_cls=subclass)
    granitemoe.FusedMoEFactory = factory if kind == "subclass" else OwnExperts
    start(folder_of("granitemoe"))


@pytest.mark.parametrize(("kind", "message"), [("subclass", "which is a ScaledExperts"), ("own", "vLLM keeps model")])
def test_experts_that_cannot_be_taken_over_are_an_error(daemon, kind, message):
    with pytest.raises(moed.UnsupportedError, match=message):
        in_fork(daemon.socket, start_with_another_layer, kind)


def update_weights(folder, same, other):
    llm = start(folder)
    before = sample(llm)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(same)})
    assert sample(llm) == before
    name = "model.layers.0.mlp.experts.0.up_proj.weight"
    with pytest.raises(moed.UnsupportedError, match="vLLM cannot update it"):
        llm.apply_model(lambda model: model.load_weights([(name, torch.zeros(32, 64))]))
    with pytest.raises(moed.WrongWeightsError, match="has other experts than"):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(other)})


def test_a_running_model_takes_new_weights_but_not_for_its_experts(daemon, tmp_path):
    folder = folder_of("qwen3_moe_norm")
    in_fork(
        daemon.socket, update_weights, folder, shutil.copytree(folder, tmp_path / "copy"), folder_of("qwen3_moe_nonorm")
    )


@pytest.mark.parametrize("switched_on", [False, True])
def test_only_moectl_exec_turns_the_plugin_on_whatever_vllm_plugins_says(daemon, switched_on):
    script = "import sys, vllm.plugins; vllm.plugins.load_general_plugins(); print('moed' in sys.modules)"
    prefix = ["env", "VLLM_PLUGINS=", "moectl", "--socket", daemon.socket, "exec", "--"] if switched_on else []
    assert subprocess.check_output([*prefix, sys.executable, "-c", script], text=True).endswith(f"{switched_on}\n")
