"""moed, moectl and the installed library, as a user runs them."""

import json
import os
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest

from programs import BUILD, MOECTL, MOED, ROOT, load, run, save, serving, synth

COMMANDS = "wait run bench synth stats top models clients inspect load unload reload doctor exec".split()
X = np.random.default_rng(0).standard_normal((6, 64)).astype("float32")


@pytest.fixture
def daemon(model, socket):
    with serving(socket, "--model", model) as process:
        yield process
    assert process.returncode == 0
    assert not list(socket.parent.iterdir())


@pytest.fixture
def run_layer(daemon, tmp_path):
    def call(tensors, *flags, status=0):
        save(tmp_path / "in", tensors)
        text = run(MOECTL, "run", "--layer", 0, *flags, tmp_path / "in", tmp_path / "out", status=status)
        return (load(tmp_path / "out"), text) if status == 0 else text

    return call


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command):
    assert f"\n  {command} " in run(MOECTL, "--help")
    assert run(MOECTL, command, "--help").startswith(f"Usage: moectl {command}")
    assert run(MOECTL, "help", command) == run(MOECTL, command, "--help")


def test_the_list_of_commands_has_two_columns():
    lines = run(MOECTL, "help").split("\n\n")[1].splitlines()[1:]
    rows = [re.fullmatch(r"(  ([a-z]+)  +)[A-Z].*", line) for line in lines]
    assert all(rows) and {row[2] for row in rows} >= {*COMMANDS, "placement"}
    assert len({len(row[1]) for row in rows}) == 1


def test_the_programs_have_one_version():
    assert run(MOED, "--version").split()[1] == run(MOECTL, "--version").split()[1]
    assert "--max-batch-tokens" in run(MOED, "--help")


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("", "name a command"),
        ("fly", "unknown command 'fly'"),
        ("stats --yaml", "unknown option --yaml"),
        ("stats -xy", "unknown option -x"),
        ("stats now", "takes no operands"),
        ("run --layer 0 in", "takes IN.safetensors OUT.safetensors"),
        ("run in out", "--layer is required"),
        ("bench --buffers disk", "expected one of host, cuda-ipc, cuda-vmm"),
        ("bench --clients", "--clients needs a value"),
        ("bench --clients 0", "from 1 to 1024"),
        ("bench --tokens 1.5", "whole number"),
        ("bench --seconds nan", "expected a number"),
    ],
)
def test_usage_errors(socket, words, text):
    assert text in run(MOECTL, *words.split(), status=2)


@pytest.mark.parametrize("words", ["stats", "bench", "wait --timeout 0.1"])
def test_no_daemon(socket, words):
    assert f"cannot connect to {socket}" in run(MOECTL, *words.split(), status=1)


def test_the_experts_that_a_layer_chose_give_its_output(run_layer):
    whole, text = run_layer({"input": X}, "--json")
    report = json.loads(text)
    counts = np.bincount(whole["expert_ids"].ravel(), minlength=8)
    assert report["expert_counts"] == counts.tolist()
    assert report["imbalance"] == pytest.approx(counts.std() / counts.mean())
    assert (report["most_loaded"], report["least_loaded"]) == (counts.argmax(), counts.argmin())
    assert report["imbalance_level"] == "severe"
    assert report["z_loss"] > 0
    assert report["load_balance_loss"] > 0

    given = {"input": X, "expert_ids": whole["expert_ids"].astype("int64"), "expert_weights": whole["expert_weights"]}
    parts, text = run_layer(given, "--json")
    assert parts.keys() == {"output"}
    assert np.array_equal(parts["output"], whole["output"])
    assert json.loads(text)["z_loss"] is None


@pytest.mark.parametrize("x", [X.astype("float16"), X[:0]])
def test_the_output_is_like_the_input(run_layer, x):
    output = run_layer({"input": x})[0]["output"]
    assert (output.dtype, output.shape) == (x.dtype, x.shape)


@pytest.mark.parametrize(
    ("tensors", "flags", "text"),
    [
        ({"x": X}, [], "no tensor called input"),
        ({"input": X[:, :60]}, [], "shape [6, 60], and must have [6, 64]"),
        ({"input": X[0]}, [], "must have [tokens, 64]"),
        ({"input": X.astype("int32")}, [], "input is I32"),
        ({"input": X, "expert_weights": X[:, :2]}, [], "needs expert_ids"),
        ({"input": X, "expert_ids": np.zeros((5, 2), "int32")}, [], "must have [6, 2]"),
        ({"input": X, "expert_ids": np.zeros((6, 0), "int32")}, [], "1 to 32 columns"),
        ({"input": X, "expert_ids": np.full((6, 1), 8)}, [], "names expert 8"),
        ({"input": X}, ["--layer", 3], "layer 3 of tiny is not served"),
        ({"input": X}, ["--model", "huge"], "no model 'huge'"),
        ({"input": X}, ["--buffers", "cuda-ipc"], "runs on the CPU"),
    ],
)
def test_run_names_what_is_wrong(run_layer, tmp_path, tensors, flags, text):
    assert text in run_layer(tensors, *flags, status=1)
    assert not (tmp_path / "out").exists()


def test_bench_and_stats_agree(daemon):
    bench = json.loads(run(MOECTL, "bench", "--clients", 3, "--tokens", 2, "--seconds", 0.3, "--think-us", 9, "--json"))
    stats = json.loads(run(MOECTL, "stats", "--json"))
    layers = stats["models"][0]["layers"]
    assert stats["requests_completed"] == bench["requests"]
    assert stats["clients_per_batch"] == pytest.approx(bench["clients_per_batch"])
    assert stats["tokens"] == pytest.approx(bench["tokens_per_second"] * bench["seconds"])
    assert sum(sum(layer["expert_counts"]) for layer in layers) == 2 * stats["tokens"]
    assert 0 < bench["latency_us"]["p50"] <= bench["latency_us"]["p99"]
    assert f"{bench['requests']} completed" in run(MOECTL, "stats")


def test_several_models(model, socket):
    with serving(socket, "--model", f"a={model}", "--model", f"b={model}", "--layers", "0,2-9"):
        a, b = json.loads(run(MOECTL, "models", "--json"))["models"]
        assert (a["name"], b["name"]) == ("a", "b")
        assert [layer["layer"] for layer in a["layers"]] == [0, 2]
        assert a["layers"] == b["layers"]
        assert a["layers"][0]["fingerprint"] != a["layers"][1]["fingerprint"]
        assert a["layers"][0]["fingerprint"] in run(MOECTL, "models")
        assert "name a model; the daemon serves a, b" in run(MOECTL, "bench", status=1)
        assert "throughput" in run(MOECTL, "--model", "b", "bench", "--seconds", 0.01)
        assert json.loads(run(MOECTL, "--model", "b", "models", "--json"))["models"] == [b]
        assert "a (" not in run(MOECTL, "stats", "--model", "b")
        for command in "wait", "stats", "models":
            assert "no model 'c'" in run(MOECTL, command, "--model", "c", status=1)


def test_inspect_needs_no_daemon_and_agrees_with_one(tmp_path, socket):
    model = synth(tmp_path / "m", "qwen3_moe:256,128,8,2", "--layers", 3)
    seen = json.loads(run(MOECTL, "inspect", "--json", model))
    with serving(socket, "--model", model):
        (served,) = json.loads(run(MOECTL, "models", "--json"))["models"]
    assert seen["family"] == served["family"]
    for mine, theirs in zip(seen["layers"], served["layers"], strict=True):
        assert mine.pop("disk_bytes") == (3 * 128 + 1) * 256 * 8 * 2
        assert mine.pop("weight_bytes") == pytest.approx(theirs["weight_bytes"], rel=0.02)
        assert mine.items() <= theirs.items()
    assert "3 MoE layers" in run(MOECTL, "inspect", model)


@pytest.mark.parametrize("revision", ["", "@v1", "@" + "a" * 40])
def test_a_hub_id_is_found_in_the_cache(model, tmp_path, monkeypatch, revision):
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert "hf download org/tiny" in run(MOECTL, "inspect", f"org/tiny{revision}", status=1)

    repository = tmp_path / "models--org--tiny"
    snapshot = repository / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    for name in "main", "v1":
        (repository / "refs" / name).write_text(snapshot.name)
    for file in model.iterdir():
        (snapshot / file.name).symlink_to(file)
    assert json.loads(run(MOECTL, "inspect", "--json", f"org/tiny{revision}"))["folder"] == str(snapshot)


@pytest.mark.parametrize(
    ("flags", "text"),
    [
        (["--model", "other=/nonexistent"], "/nonexistent"),
        (["--layers", "7"], "no MoE layer is within 7-7"),
        (["--socket", "/nonexistent/sock"], "cannot make the socket /nonexistent/sock"),
        (["--admin-socket", "/nonexistent/sock"], "--admin-socket: cannot make the socket"),
        (["--socket", "/" + "x" * 107], "may have 107 bytes"),
    ],
)
def test_a_daemon_that_cannot_start_says_why(model, socket, flags, text):
    assert text in run(MOED, "--device", "cpu", "--model", model, "--socket", socket, *flags, status=1)
    assert not socket.exists()


@pytest.mark.parametrize("driver", ["none", "stub"])
def test_cuda_never_falls_back(model, socket, tmp_path, driver):
    """The stub, like the CUDA toolkit's, answers every lookup with error 34."""
    source = "int cuGetProcAddress_v2(void) { return 34; }" if driver == "stub" else ""
    run("cc", "-shared", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1", input=source)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    log = run(MOED, "--model", model, "--socket", socket, "--device", "cuda", status=1, env=environment)
    assert "CUDA" in log
    assert "ready" not in log


def test_only_a_dead_daemons_socket_is_replaced(model, socket):
    with serving(socket, "--model", model) as first:
        assert socket.stat().st_mode & 0o777 == 0o660
        admin = Path(f"{socket}.admin")
        assert admin.stat().st_mode & 0o777 == 0o600
        run(MOECTL, "--socket", admin, "stats")
        assert "another daemon is listening" in run(MOED, "--model", model, "--socket", socket, status=1)
        run(MOECTL, "stats")
        first.send_signal(signal.SIGKILL)
        first.wait()
    assert socket.exists()
    with serving(socket, "--model", model):
        run(MOECTL, "stats")

    socket.write_text("precious")
    assert "not a socket" in run(MOED, "--model", model, "--socket", socket, status=1)
    assert socket.read_text() == "precious"


def test_the_example_builds_against_the_installed_library(run_layer, tmp_path):
    stage = tmp_path / "stage"
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", stage)
    (package,) = stage.rglob("libmoe.pc")
    (library,) = stage.rglob("libmoe.so")
    environment = os.environ | {"PKG_CONFIG_PATH": str(package.parent), "PKG_CONFIG_SYSROOT_DIR": str(stage)}
    flags = shlex.split(run("pkg-config", "--cflags", "--libs", "libmoe", env=environment))
    flags += ["-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-Wl,-rpath,{library.parent}"]
    if os.environ["SANITIZE"] != "none":
        flags.append(f"-fsanitize={os.environ['SANITIZE']}")
    run("cc", "-std=c99", ROOT / "client/examples/example.c", *flags, "-o", tmp_path / "example")

    expected = run_layer({"input": np.ones((1, 64), "float32")})[0]["output"][0, 0]
    assert run(tmp_path / "example") == f"layer 0: y[0] = {expected:.9g}\n"
    assert "tiny" in run(*stage.rglob("bin/moectl"), "models")
    assert run(*stage.rglob("bin/moed"), "--version").startswith("moed ")

    exported = [line.split()[-1] for line in run("nm", "-D", "--defined-only", library).splitlines()]
    assert "moe_connect@@LIBMOE_0.1" in exported
    assert all(name.startswith(("moe_", "LIBMOE_")) and "__" not in name for name in exported)
