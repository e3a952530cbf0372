"""A transformers model whose adapters are uploaded, swapped and chosen by row, against PEFT."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import pytest
import torch
import transformers

import moed
from moed._native import path_of
from support import CASES, ROOT, Daemon, eventually

EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
PROMPTS = torch.tensor([[5, 9, 14, 3], [8, 8, 12, 4], [7, 11, 6, 13], [5, 9, 14, 3]])
NOBODY = 60001


def served(daemon, case):
    return moed.transformers.from_pretrained(CASES / case / "model", socket=daemon.socket, dtype=torch.float32)


def tuned(case, seed, **options):
    base = transformers.AutoModelForCausalLM.from_pretrained(CASES / case / "model", dtype=torch.float32)
    torch.manual_seed(seed)
    options = {"r": 4, "init_lora_weights": False, "target_modules": ["q_proj"], "target_parameters": EXPERTS} | options
    return peft.get_peft_model(base, peft.LoraConfig(**options)).eval()


def load(model, name, policy, **options):
    tensors, config = peft.get_peft_model_state_dict(policy), policy.peft_config["default"]
    model.load_adapter(adapter_name=name, adapter_state_dict=tensors, peft_config=config, **options)


def uploaded_bytes(model):
    return model.moed.client.clients()["clients"][0]["uploaded_bytes"]


def assert_close(got, want):
    assert (got - want).norm() < 1e-4 * want.norm()


@pytest.mark.parametrize(("case", "router"), [("qwen2_moe", "gate"), ("gpt_oss", "router")])
@torch.no_grad()
def test_each_row_has_its_own_adapter(case, router):
    policies = {
        "all": tuned(case, 0, target_parameters=[*EXPERTS, f"mlp.{router}.weight"]),
        "local": tuned(case, 1, target_modules=["q_proj", "o_proj"], target_parameters=None),
        "other": tuned(case, 2, r=2),
        "__base__": tuned(case, 3, init_lora_weights=True),
    }
    names = ["all", "__base__", "local", "other"]
    search = {"num_beams": 2, "min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    with Daemon("--model", CASES / case / "model") as daemon:
        model = served(daemon, case)
        for name in "all", "local", "other":
            load(model, name, policies[name])

        logits = model(PROMPTS, adapter_names=names).logits
        tokens = model.generate(input_ids=PROMPTS, adapter_names=names, **search)
        for row, name in enumerate(names):
            assert_close(logits[row], policies[name](PROMPTS[[row]]).logits[0])
            assert tokens[row].tolist() == policies[name].generate(input_ids=PROMPTS[[row]], **search)[0].tolist()

        with pytest.raises(moed.InvalidError, match="2 names, and the batch has 4 rows"):
            model(PROMPTS, adapter_names=names[:2])
        with pytest.raises(moed.InvalidError, match="no adapter named missing"):
            model(PROMPTS, adapter_names=["missing"] * 4)
        assert model.active_adapters() == ["other"]
        assert_close(model(PROMPTS).logits, policies["other"](PROMPTS).logits)


@torch.no_grad()
def test_a_swap_is_whole_or_nothing(tmp_path):
    case = "qwen2_moe"
    first, second = tuned(case, 0), tuned(case, 1, r=2, target_modules=["k_proj"])
    first.save_pretrained(tmp_path)
    with Daemon("--model", CASES / case / "model", "--adapter", f"shared={tmp_path}") as daemon:
        model = served(daemon, case)
        assert (model.load_adapter(tmp_path), uploaded_bytes(model)) == ("shared", 0)
        load(model, "shared", second, hotswap=True)
        assert_close(model(PROMPTS).logits, second(PROMPTS).logits)

        tensors, config = peft.get_peft_model_state_dict(first), first.peft_config["default"]
        for part in "q_proj.lora_B", "experts.lora_B":
            broken = {name: tensor[1:] if part in name else tensor for name, tensor in tensors.items()}
            with pytest.raises(moed.InvalidError, match=part.partition(".")[0]):
                model.load_adapter(adapter_name="shared", adapter_state_dict=broken, peft_config=config, hotswap=True)
            assert_close(model(PROMPTS).logits, second(PROMPTS).logits)
        with pytest.raises(moed.InvalidError, match="loaded already; hotswap=True"):
            load(model, "shared", first)

        model.load_adapter(tmp_path, "shared", hotswap=True)
        assert_close(model(PROMPTS).logits, first(PROMPTS).logits)
        model.delete_adapter("shared")
        eventually(lambda: uploaded_bytes(model) == 0)


# The interpreter may lie where that user cannot reach it, so the worker imports as root, and then gives that up.
AS_ANOTHER_USER = f"""
import os, runpy, sys
example = runpy.run_path(sys.argv[1])
example["main"](sys.argv[2], 1)
os.setgroups([]), os.setgid({NOBODY}), os.setuid({NOBODY})
assert not os.access(os.environ["MOED_SOCKET"] + ".admin", os.W_OK)
example["main"](sys.argv[2], 20)
"""


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user")
def test_the_rollout_example_needs_no_rights_and_survives_a_restart():
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        public = Path(name)
        shutil.copytree(CASES / "granitemoe/model", public / "model")
        (public / "client").mkdir()
        for file in "libmoe.so", "libmoe.so.0", "libmoe-cpu.so", "moectl":
            shutil.copy(path_of("moectl").with_name(file), public / "client")
        subprocess.run(["chmod", "-R", "a+rX", public], check=True)

        with Daemon("--model", public / "model", "--socket-group", NOBODY, "--direct", "cpu") as daemon:
            daemon.socket.parent.chmod(0o755)
            variables = {"MOED_SOCKET": daemon.socket, "MOED_BUILD": public, "LD_LIBRARY_PATH": public / "client"}
            command = [sys.executable, "-c", AS_ANOTHER_USER, ROOT / "client/examples/rollout.py", public / "model"]
            with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as worker:
                lines = [worker.stdout.readline() for _ in range(4)]
                worker.send_signal(signal.SIGSTOP)
                daemon.stop(signal.SIGKILL)
                daemon.start()
                worker.send_signal(signal.SIGCONT)
                lines += worker.stdout.readlines()
            assert worker.returncode == 0
            assert moed.connect(daemon.socket).stats()["requests_completed"] > 0

    steps = [re.match(r"step (\d+): the logits are within (\S+) ", line).groups() for line in lines[1:]]
    assert [int(step) for step, _ in steps] == list(range(1, 21))
    assert max(float(error) for _, error in steps) < 1e-4
