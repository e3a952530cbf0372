"""transformers' own from_pretrained, under moectl exec and after install()."""

import copy
import os
import pickle
import signal
import subprocess
import sys
import time

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import moed
from moed._native import path_of
from moed.transformers import ServedModel
from support import CASES, Daemon

QWEN, MIXTRAL = CASES / "qwen2_moe/model", CASES / "mixtral_sharded/model"
PROMPT = torch.tensor([[5, 9, 14, 3, 7, 11]])
STOCK = vars(transformers.PreTrainedModel)["from_pretrained"]
SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}


@pytest.fixture(autouse=True)
def _uninstall():
    environment = os.environ.copy()
    yield
    transformers.PreTrainedModel.from_pretrained = STOCK
    os.environ.clear()
    os.environ.update(environment)


@pytest.fixture(scope="module")
def qwen():
    with Daemon("--model", f"qwen={QWEN}", "--direct", "cpu") as running:
        yield running


def assert_alike(got, want):
    assert isinstance(got, ServedModel) and not isinstance(want, ServedModel)
    assert not [name for name, _ in got.named_parameters() if ".experts." in name]
    assert (got(PROMPT)[0] - want(PROMPT)[0]).norm() < 1e-4 * want(PROMPT)[0].norm()


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, AutoModel, transformers.Qwen2MoeForCausalLM])
def test_any_class_loads_through_the_daemon(qwen, kind):
    want = kind.from_pretrained(QWEN, dtype="float32")
    assert_alike(moed.transformers.from_pretrained(QWEN, socket=qwen.socket, model_class=kind, dtype="float32"), want)
    for _ in range(2):
        moed.transformers.install(qwen.socket)
    got = kind.from_pretrained(QWEN, dtype="float32", device_map="cpu", trust_remote_code=True, revision="main")
    assert isinstance(got, type(want))
    assert_alike(got, want)
    with pytest.raises(moed.WrongWeightsError):
        type(got).from_pretrained(CASES / "qwen3_moe_norm/model")


def test_a_config_may_change_all_but_the_experts(qwen):
    config = AutoConfig.from_pretrained(QWEN, num_experts_per_tok=1)
    want = AutoModelForCausalLM.from_pretrained(QWEN, config=config, dtype="float32")
    moed.transformers.install(qwen.socket)
    assert_alike(AutoModelForCausalLM.from_pretrained(QWEN, config=config, dtype="float32"), want)
    assert_alike(AutoModelForCausalLM.from_pretrained(QWEN, num_experts_per_tok=1, dtype="float32"), want)

    config.hidden_act = "relu"
    for change in ({"config": config}, {"hidden_act": "relu"}):
        with pytest.raises(moed.UnsupportedError, match="hidden_act .* is 'relu', and the checkpoint has 'silu'"):
            AutoModelForCausalLM.from_pretrained(QWEN, **change)


def test_only_the_checkpoints_own_quantization_may_be_named(qwen):
    folder, config = CASES / "fp8_block/model", transformers.FineGrainedFP8Config()
    with Daemon("--model", folder, "--model", f"qwen={QWEN}") as daemon:
        moed.transformers.install(daemon.socket)
        assert isinstance(AutoModelForCausalLM.from_pretrained(folder, quantization_config=config), ServedModel)
        with pytest.raises(moed.UnsupportedError, match="serve a quantized checkpoint"):
            AutoModelForCausalLM.from_pretrained(QWEN, quantization_config=config)


@pytest.mark.parametrize("kind", [AutoModelForCausalLM, transformers.Qwen2MoeForCausalLM])
def test_an_adapters_folder_stands_for_its_model(kind, tmp_path):
    config = peft.LoraConfig(
        target_modules=["q_proj"], target_parameters=["experts.down_proj"], init_lora_weights=False
    )
    want = peft.get_peft_model(kind.from_pretrained(QWEN, dtype="float32"), config).eval()
    want.save_pretrained(tmp_path)
    with Daemon("--model", QWEN, "--adapter", f"tuned={tmp_path}") as daemon:
        moed.transformers.install(daemon.socket)
        got = kind.from_pretrained(tmp_path, dtype="float32")
        assert_alike(got, want)
        assert_alike(pickle.loads(pickle.dumps(got)), want)


@pytest.mark.parametrize(
    "config",
    [
        transformers.LlamaConfig(**SMALL),
        transformers.GraniteMoeHybridConfig(**SMALL, num_local_experts=0, mamba_n_heads=2, layer_types=["attention"]),
        transformers.Qwen3MoeConfig(**SMALL, mlp_only_layers=[0]),
    ],
    ids=lambda config: config.model_type,
)
def test_a_dense_model_loads_as_usual_and_needs_no_daemon(config, tmp_path):
    want = AutoModelForCausalLM.from_config(config).eval()
    want.save_pretrained(tmp_path)
    moed.transformers.install()
    for kind in (AutoModelForCausalLM, type(want)):
        got = kind.from_pretrained(tmp_path)
        assert type(got) is type(want) and torch.equal(got.lm_head.weight, want.lm_head.weight)


def test_a_model_that_the_daemon_lacks_is_an_error(qwen, tmp_path):
    moed.transformers.install(qwen.socket)
    with pytest.raises(moed.WrongWeightsError, match=f"to load them, run: moectl load {MIXTRAL}$"):
        AutoModelForCausalLM.from_pretrained(MIXTRAL)
    with pytest.raises(moed.NotFoundError, match="hf download org/name.*: moectl load org/name"):
        AutoModelForCausalLM.from_pretrained("org/name", config=AutoConfig.from_pretrained(MIXTRAL), cache_dir=tmp_path)

    AutoModelForCausalLM.from_config(transformers.JetMoeConfig(**SMALL)).save_pretrained(tmp_path)
    with pytest.raises(moed.UnsupportedError, match='"jetmoe" is not served'):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("case", ["qwen2_moe", "llama4", "switch_transformers"])
def test_a_model_can_be_pickled_and_copied(case):
    folder = CASES / case / "model"
    inputs = {"input_ids": PROMPT} | ({"decoder_input_ids": PROMPT} if case == "switch_transformers" else {})
    with Daemon("--model", folder) as daemon:
        model = moed.transformers.from_pretrained(folder, socket=daemon.socket)
        data = pickle.dumps(model)
        for twin in (pickle.loads(data), copy.deepcopy(model)):
            assert isinstance(twin, type(model).__bases__[1]) and torch.equal(twin(**inputs)[0], model(**inputs)[0])

        daemon.stop()
        daemon.start("--model", MIXTRAL)
        with pytest.raises(moed.WrongWeightsError):
            pickle.loads(data)(**inputs)


@pytest.mark.parametrize("options", [{}, {"priority": "low"}, {"priority": moed.Priority.HIGH}, {"deadline": 60}])
def test_a_priority_or_a_deadline_reaches_each_call(qwen, options, monkeypatch):
    """A call that has either goes through the daemon."""
    monkeypatch.setenv("MOED_DIRECT", "always")
    moed.transformers.install(qwen.socket, name="qwen", **options)
    model = AutoModelForCausalLM.from_pretrained(QWEN)
    before = model.moed.client.stats()["requests_direct"]
    model(PROMPT)
    assert model.moed.client.stats()["requests_direct"] - before == (0 if options else len(model.moed.layers))


def test_a_deadline_and_a_reconnection_run_out(monkeypatch):
    with Daemon("--model", QWEN) as daemon:
        hasty = moed.transformers.from_pretrained(QWEN, socket=daemon.socket, deadline=1e-6)
        with pytest.raises(moed.DeadlineError):
            hasty(PROMPT)

        monkeypatch.setenv("MOED_RECONNECT_TIMEOUT", "0")
        moed.transformers.install(daemon.socket)
        model = AutoModelForCausalLM.from_pretrained(QWEN)
        daemon.stop(signal.SIGKILL)
        monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited for the daemon"))
        with pytest.raises(moed.DisconnectedError):
            model(PROMPT)


def test_a_wrong_option_is_named(qwen, monkeypatch):
    with pytest.raises(moed.InvalidError, match="priority is 'urgent', and must be low, normal or high"):
        moed.transformers.install(qwen.socket, priority="urgent")
    assert "MOED_EXEC" not in os.environ
    moed.transformers.install(qwen.socket)
    monkeypatch.setenv("MOED_DEADLINE", "5s")
    with pytest.raises(moed.InvalidError, match="MOED_DEADLINE is '5s', and must be a positive number of seconds"):
        AutoModelForCausalLM.from_pretrained(QWEN)


def test_a_new_process_loads_through_the_daemon_after_install(qwen):
    """It also takes a pickled model. test_package.py does the same under moectl exec."""
    script = f"""
import pickle, sys
assert not {{"numpy", "torch", "moed"}} & sys.modules.keys()
import torch, transformers
ours, theirs = transformers.AutoModelForCausalLM.from_pretrained({str(QWEN)!r}), pickle.load(sys.stdin.buffer)
assert torch.equal(*(model(torch.tensor([[1, 2]])).logits for model in (ours, theirs)))
print(ours.moed.name, ours.model.layers[min(ours.moed.layers)].mlp.experts.priority.name)
"""
    moed.transformers.install(qwen.socket, priority="high")
    data = pickle.dumps(AutoModelForCausalLM.from_pretrained(QWEN))
    assert subprocess.check_output([sys.executable, "-c", script], input=data) == b"qwen HIGH\n"


@pytest.fixture
def stand_ins(tmp_path):
    """The hooks know the frontends by their modules' names, so these save importing the real ones."""
    for module in ("transformers/modeling_utils", "vllm/plugins"):
        (tmp_path / module).parent.mkdir()
        (tmp_path / module).with_name("__init__.py").touch()
        (tmp_path / f"{module}.py").write_text(
            "class PreTrainedModel:\n    from_pretrained = classmethod(lambda cls: None)\n"
        )
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    return tmp_path


def python(script, *prefix, **variables):
    done = subprocess.run([*prefix, sys.executable, "-c", script], env=os.environ | variables, capture_output=True)
    return done.returncode, (done.stdout + done.stderr).decode()


def test_only_moectl_exec_turns_the_hook_on(qwen, stand_ins):
    script = "import _moed_startup, transformers.modeling_utils as m; print(vars(m.PreTrainedModel.from_pretrained))"
    path = f"{stand_ins}:{os.environ['PYTHONPATH']}"
    assert python(script, PYTHONPATH=path) == (0, "theirs\n{}\n")
    for depth in (1, 2):
        status, output = python(script, *[path_of("moectl"), "--socket", qwen.socket, "exec"] * depth, PYTHONPATH=path)
        assert status == 0 and output.startswith("theirs\n{") and "_through_moed" in output


@pytest.mark.parametrize("module", ["transformers.modeling_utils", "vllm.plugins"])
def test_a_python_without_the_package_stops_only_at_a_frontend(qwen, stand_ins, module):
    prefix = [path_of("moectl"), "--socket", qwen.socket, "exec", "--"]
    status, output = python(f"print('started'); import {module}", *prefix, PYTHONPATH=str(stand_ins))
    assert status == 1 and output.startswith("theirs\nstarted\nmoed: ") and "lacks the package moed" in output
