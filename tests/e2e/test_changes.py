"""moectl load, unload and reload, SIGHUP, and --check-config."""

import json
import math
import os
import re
import shutil
import signal
import struct
import subprocess

import numpy as np
import pytest

from programs import MOECTL, MOED, ROOT, STAND_IN, configure, eventually, layer_output, run, serving, synth

X = np.random.default_rng(0).standard_normal((3, 64)).astype("float32")
LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("models") / "other", "tiny", "--layers", 3, "--seed", 5)


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("adapters") / "lora", "tiny", "--layers", 3, "--lora", 4)


def served():
    models = json.loads(run(MOECTL, "models", "--json"))["models"]
    return {model["name"]: sorted(adapter["name"] for adapter in model["adapters"]) for model in models}


def reloaded():
    summary = json.loads(run(MOECTL, "reload", "--json"))
    return [
        sorted("/".join(entry[key] for key in ("model", "adapter") if key in entry) for entry in summary[what])
        for what in ("loaded", "unloaded")
    ]


def test_models_and_adapters_come_and_go(socket, model, other, lora, tmp_path):
    with serving(socket, "--config", os.devnull) as daemon:
        assert served() == {}
        assert run(MOECTL, "load", model.name, cwd=model.parent) == "loaded tiny, 0.3 MB\n"
        first = layer_output(tmp_path, X)
        assert run(MOECTL, "load", "--adapter", lora).startswith("loaded adapter lora of tiny")
        adapted = layer_output(tmp_path, X, "--adapter", "lora")
        run(MOECTL, "load", f"b={other}")
        second = layer_output(tmp_path, X, "--model", "b")
        assert (first != second).any() and (first != adapted).any()
        assert "name a model" in run(MOECTL, "load", "--adapter", lora, status=1)
        run(MOECTL, "--socket", "", "unload", "tiny", status=1)
        assert "needs --adapter" in run(MOECTL, "load", "--model", "tiny", lora, status=1)

        run(MOECTL, "load", f"tiny={other}")
        assert served() == {"tiny": ["lora"], "b": []}
        assert (layer_output(tmp_path, X, "--model", "tiny") == second).all()
        assert run(MOECTL, "unload", "b") == "unloaded b\n"
        run(MOECTL, "load", model)
        assert (layer_output(tmp_path, X, "--adapter", "lora") == adapted).all()
        assert run(MOECTL, "unload", "--adapter", "lora") == "unloaded adapter lora of tiny\n"
        run(MOECTL, "unload", "tiny")
        memory = json.loads(run(MOECTL, "stats", "--json"))["memory"]
        assert [use["bytes"] for use in memory if use["kind"] in ("weights", "adapters")] == [0, 0]
    assert daemon.returncode == 0


def test_an_adapter_that_does_not_fit_the_successor_keeps_the_old_model(socket, model, lora, tmp_path):
    wider = synth(tmp_path / "wider", "qwen3_moe:96,32,8,2")
    with serving(socket, "--model", model, "--adapter", lora):
        assert "unload the adapter first" in run(MOECTL, "load", f"tiny={wider}", status=1)
        layer_output(tmp_path, X, "--adapter", "lora")


def cut(path):
    os.truncate(path, path.stat().st_size - 100)


def only_bin(path):
    for file in path.parent.glob("model*"):
        file.unlink()
    (path.parent / "pytorch_model.bin").write_text("pickle")


def huge_header(path):
    path.write_bytes(struct.pack("<Q", 100_000_001) + b"{")
    os.truncate(path, 200_000_000)


def deep_header(path):
    text = b'{"a":' + b"[" * 100_000
    path.write_bytes(struct.pack("<Q", len(text)) + text)


@pytest.mark.parametrize(
    ("damage", "text"),
    [
        (cut, "00002-of-00003.safetensors.* cut short"),
        (lambda path: path.write_text(""), "00002-of-00003.safetensors is empty; the download may have failed"),
        (lambda path: path.write_text(LFS_POINTER), "00002-of-00003.safetensors is a Git LFS pointer"),
        (lambda path: path.unlink(), "was not downloaded: .*00002-of-00003.safetensors is missing"),
        (only_bin, "only pytorch_model.bin: PyTorch .bin files are not read"),
        (huge_header, "00002-of-00003.safetensors.* the limit is 100000000"),
        (deep_header, "00002-of-00003.safetensors.* nesting too deep"),
    ],
)
def test_a_damaged_download_is_named_and_the_old_model_serves_on(socket, model, tmp_path, damage, text):
    folder = shutil.copytree(ROOT / "tests/conformance/cases/mixtral_sharded/model", tmp_path / "download")
    damage(folder / "model-00002-of-00003.safetensors")
    assert re.search(text, run(MOED, "--check-config", "--model", folder, status=1))
    assert re.search(text, run(MOED, "--device", "cpu", "--model", folder, status=1))
    with serving(socket, "--model", model):
        before = layer_output(tmp_path, X)
        assert re.search(text, run(MOECTL, "load", f"tiny={folder}", status=1))
        assert (layer_output(tmp_path, X) == before).all()


def giant(folder, hidden, width, experts):
    """A checkpoint that takes no room on disk."""
    synth(folder, "qwen3_moe:64,32,8,2", "--layers", 1)
    configure(folder / "config.json", hidden_size=hidden, moe_intermediate_size=width, num_experts=experts)
    shapes = {"gate.weight": [experts, hidden]}
    for i in range(experts):
        shapes |= {f"experts.{i}.{name}_proj.weight": [width, hidden] for name in ("gate", "up")}
        shapes[f"experts.{i}.down_proj.weight"] = [hidden, width]
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[f"model.layers.0.mlp.{name}"] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(struct.pack("<Q", len(text)) + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    return folder, end


@pytest.mark.parametrize("device", ["cpu", "cuda"] if STAND_IN else ["cpu"])
def test_a_model_that_will_not_fit_is_refused_with_the_numbers(socket, model, tmp_path, device):
    folder, size = giant(tmp_path / "giant", 16384, 16384, 4096 if device == "cpu" else 4)
    flags = ["--device", device, "--max-batch-tokens", 8, "--model", model]
    with serving(socket, *flags, env=os.environ | (STAND_IN or {})):
        before = json.loads(run(MOECTL, "stats", "--json"))["memory"]
        refusal = run(MOECTL, "load", f"tiny={folder}", status=1)
        needed, free = re.search(r"tiny will not fit on .*needs (\S+) MiB.* (\S+) MiB are free", refusal).groups()
        assert float(free) < float(needed) == pytest.approx(size / 2**20, rel=0.01)
        assert json.loads(run(MOECTL, "stats", "--json"))["memory"] == before
        layer_output(tmp_path, X)


def test_the_files_are_not_needed_once_they_are_loaded(socket, model, lora, tmp_path):
    folder = shutil.copytree(model, tmp_path / "copy")
    with serving(socket, "--model", folder):
        before = layer_output(tmp_path, X)
        os.truncate(folder / "model.safetensors", 10)
        assert (layer_output(tmp_path, X) == before).all()
        shutil.rmtree(folder)
        run(MOECTL, "load", "--adapter", lora)
        assert str(folder) in run(MOECTL, "reload", status=1)
        assert (layer_output(tmp_path, X) == before).all()


def test_a_reload_follows_the_file(socket, model, other, lora, tmp_path):
    config, link = tmp_path / "moed.conf", tmp_path / "current"
    link.symlink_to(model)
    config.write_text(f"model = a=current\nadapter = x={lora}\nmodel = b={other}\n")
    with serving(socket, "--config", config):
        run(MOECTL, "load", f"extra={model}")
        run(MOECTL, "load", "--model", "a", "--adapter", f"y={lora}")
        assert reloaded() == [[], []]

        link.unlink()
        link.symlink_to(other)
        assert reloaded() == [["a", "a/x", "a/y"], []]
        assert (layer_output(tmp_path, X, "--model", "a") == layer_output(tmp_path, X, "--model", "b")).all()

        config.write_text(f"model = a=current\nadapter = z={lora}\nmodel = c={model}\n")
        assert reloaded() == [["a/z", "c"], ["a/x", "b"]]
        assert served() == {"a": ["y", "z"], "extra": [], "c": []}

        config.write_text("model = a=current\nlayers = 1\nthreads = 7\nlog-level = debug\n")
        done = subprocess.run([MOECTL, "reload"], capture_output=True, text=True, check=True)
        assert done.stderr == "moectl: warning: the option threads changes only with a restart\n"
        assert served() == {"a": ["y"], "extra": []}
        assert "layer 0 of a is not served" in run(
            MOECTL, "run", "--model", "a", "--layer", 0, tmp_path / "in", tmp_path / "out", status=1
        )


@pytest.mark.parametrize(("last", "text"), [("model = /no/such", "/no/such"), ("thredas = 1", "moed.conf:2")])
def test_a_reload_that_fails_changes_nothing(socket, model, other, tmp_path, last, text):
    config = tmp_path / "moed.conf"
    config.write_text(f"model = {model}\n")
    with serving(socket, "--config", config) as daemon:
        config.write_text(f"model = {other}\n{last}\n")
        assert text in run(MOECTL, "reload", status=1)
        assert served() == {"tiny": []}
        config.write_text("")
        assert "names no model any more" in run(MOECTL, "reload", status=1)
        config.write_text(f"model = {other}\n")
        daemon.send_signal(signal.SIGHUP)
        eventually(lambda: served() == {"other": []})


def test_the_number_of_models_is_limited(socket, model):
    flags = [word for i in range(64) for word in ("--model", f"{i}={model}")]
    assert "65 models are over the limit of 64" in run(MOED, "--check-config", *flags, "--model", model, status=1)
    with serving(socket, *flags, "--layers", 0):
        assert "65 models are over the limit of 64" in run(MOECTL, "load", model, status=1)
        run(MOECTL, "load", f"63={model}")


def test_checking_a_config_is_safe_beside_a_daemon(socket, model, lora, tmp_path):
    config = tmp_path / "moed.conf"
    config.write_text(f"model = {model}\nadapter = {lora}\nlayers = 1-2\ndevice = cuda:7\n")
    with serving(socket, "--model", model):
        assert run(MOED, "--check-config", "--config", config).splitlines() == [
            "model tiny: 2 MoE layers of qwen3_moe",
            "adapter lora of tiny: rank 4",
            f"{config}: no problem found; about 0.2 MB of weights",
        ]
        run(MOECTL, "stats")
    assert "no group 'no-such'" in run(
        MOED, "--check-config", "--config", config, "--socket-group", "no-such", status=1
    )
    config.write_text("\ndevice = gpu\n")
    assert f"{config}:2: device = gpu" in run(MOED, "--check-config", "--config", config, status=2)
