"""moectl exec, with programs that are not llama.cpp. tests/llama has the rest."""

import os
import shutil
import subprocess

import pytest

from programs import MOECTL, MOED, run, serving, synth

OVERRIDE = r"^blk\.(0|1|2)\.ffn_(gate|up|gate_up|down)_exps\.=MOED"


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("gguf") / "tiny.gguf", "mixtral:64,32,4,2", "--layers", 3)


@pytest.fixture(autouse=True)
def backend(tmp_path, monkeypatch):
    """moectl only looks for this file. Naming it makes the tests the same whether or not this build has one."""
    for name in list(os.environ):
        if name.startswith(("LLAMA_ARG_", "OMP_", "GOMP_", "KMP_", "MOED_MODEL")):
            monkeypatch.delenv(name)
    path = tmp_path / "libggml-moed.so"
    path.touch()
    monkeypatch.setenv("GGML_BACKEND_PATH", str(path))
    return path


def environment(*flags, **options):
    return dict(
        line.split("=", 1) for line in run(MOECTL, "exec", *flags, "--", "env", "-0", **options)[:-1].split("\0")
    )


def test_it_becomes_the_program(model, socket):
    with serving(socket, "--model", model):
        words = [MOECTL, "exec", "sh", "-c", 'echo $$ "$@"; exit 7', "sh", "--help", "--", "a b"]
        with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            assert process.communicate() == (f"{process.pid} --help -- a b\n", "")
            assert process.returncode == 7


def test_it_names_the_daemon_and_the_model(model, gguf, socket):
    with serving(socket, "--model", f"a={model}", "--model", f"b={gguf}"):
        assert "MOED_MODEL" not in environment()
        found = environment("--socket", socket.name, "--model", "b", cwd=socket.parent)
        assert (found["MOED_SOCKET"], found["MOED_MODEL"]) == (str(socket.resolve()), "b")
        assert "a, b" in run(MOECTL, "exec", "--model", "c", "--", "true", status=1)


def test_it_limits_spinning_only_for_a_gguf(model, gguf, socket, monkeypatch):
    with serving(socket, "--model", f"a={model}", "--model", f"b={gguf}"):
        assert "GOMP_SPINCOUNT" not in environment("--model", "a")
        assert "GOMP_SPINCOUNT" in environment("--model", "b")
        monkeypatch.setenv("OMP_WAIT_POLICY", "active")
        assert "GOMP_SPINCOUNT" not in environment("--model", "b")


def test_it_keeps_the_users_own_settings(gguf, socket, backend, monkeypatch):
    with serving(socket, "--model", gguf):
        found = environment()
        assert (found["LLAMA_ARG_OVERRIDE_TENSOR"], found["LLAMA_ARG_LOAD_MODE"]) == (OVERRIDE, "none")
        assert found["GGML_BACKEND_PATH"] == str(backend.resolve())

        monkeypatch.setenv("LLAMA_ARG_OVERRIDE_TENSOR", "attn=CPU")
        monkeypatch.setenv("LLAMA_ARG_LOAD_MODE", "mmap")
        found = environment()
        assert (found["LLAMA_ARG_OVERRIDE_TENSOR"], found["LLAMA_ARG_LOAD_MODE"]) == (f"{OVERRIDE},attn=CPU", "mmap")


def test_it_counts_the_layers_of_the_chosen_model_or_of_the_longest(gguf, socket, tmp_path):
    short = synth(tmp_path / "short.gguf", "mixtral:64,32,4,2", "--layers", 1)
    with serving(socket, "--model", f"a={gguf}", "--model", f"b={short}"):
        assert environment()["MOED_LAYER_COUNT"] == "3"
        found = environment("--model", "b")
        assert (found["MOED_LAYER_COUNT"], found["LLAMA_ARG_OVERRIDE_TENSOR"]) == ("1", OVERRIDE.replace("|1|2", ""))


def test_a_missing_back_end_stops_only_llama_cpp(model, gguf, socket, backend, tmp_path):
    backend.unlink()
    llama_bench = tmp_path / "llama-bench"
    llama_bench.symlink_to(shutil.which("true"))

    def warnings(name):
        words = [MOECTL, "exec", "--model", name, "--", "true"]
        return subprocess.run(words, check=True, capture_output=True, text=True).stderr

    with serving(socket, "--model", f"a={model}", "--model", f"b={gguf}"):
        assert warnings("a") == ""
        assert f"there is no {backend}; build moed with -Dllama_cpp=" in warnings("b")
        assert "-Dllama_cpp=" in run(MOECTL, "exec", "--", llama_bench, status=1)


def test_it_waits_for_a_daemon_that_has_just_been_started(gguf, socket):
    with subprocess.Popen([MOECTL, "exec", "--", "true"]) as program:
        with subprocess.Popen([MOED, "--device", "cpu", "--model", gguf]) as daemon:
            status = program.wait()
            daemon.terminate()
    assert status == 0


def test_it_runs_nothing_without_a_daemon(socket, tmp_path):
    assert str(socket) in run(MOECTL, "exec", "--", "touch", tmp_path / "ran", status=1)
    assert not (tmp_path / "ran").exists()


def test_mistakes(model, socket):
    assert "exec takes -- PROGRAM" in run(MOECTL, "exec", "--", status=2)
    with serving(socket, "--model", model):
        assert "cannot run /nowhere: No such file" in run(MOECTL, "exec", "--", "/nowhere", status=1)
