"""The profiler, its cache, moectl tune and moectl inspect --plan, with the stand-in driver playing a Hopper GPU."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from programs import BUILD, MOECTL, MOED, STAND_IN, eventually, layer_output, run, serving, synth

X = np.random.default_rng(0).standard_normal((4, 64)).astype("float32")
FLAGS = ("--device", "cuda", "--max-batch-tokens", "4")

hopper = pytest.mark.skipif(
    not (BUILD / "kernels/cuda/hopper.fatbin").exists(), reason="the build has no kernels for Hopper"
)


def environment(**knobs):
    return os.environ | STAND_IN | {"GPUSIM_HOPPER": "1"} | knobs


@contextmanager
def on_hopper(socket, folder, *flags, **knobs):
    """Gives the daemon's log."""
    log = folder / "log"
    with (
        log.open("w") as out,
        serving(socket, *FLAGS, "--cache-dir", folder / "a/cache", *flags, stderr=out, env=environment(**knobs)),
    ):
        yield log


def tuned(*flags):
    (finding,) = json.loads(run(MOECTL, "tune", "--json", *flags))["tuned"]
    return finding | {trial["tactic"]: trial for trial in finding["trials"]}


def children(pid):
    return [
        int(child) for task in Path(f"/proc/{pid}/task").iterdir() for child in (task / "children").read_text().split()
    ]


@hopper
def test_trials_run_once_at_the_start_and_again_if_their_cache_is_no_good(socket, model, tmp_path):
    def start(*flags, **knobs):
        with on_hopper(socket, tmp_path, "--model", model, *flags, GPUSIM_BREAK="moe_wgmma:fault", **knobs) as log:
            return log.read_text()

    log = start()
    assert log.count("trying tactics") == 1 and "layers like 0 use" in log
    (cache,) = (tmp_path / "a/cache").iterdir()
    good = cache.read_bytes()

    log = start()
    assert "trying tactics" not in log and "wgmma is rejected (faulted)" in log and "fused" not in log

    for damaged in good[:100], good[:40] + bytes([good[40] ^ 1]) + good[41:]:
        cache.write_bytes(damaged)
        log = start()
        assert "is damaged" in log and "trying tactics" in log

    shutil.copy(BUILD / "tests/gpusim/libcuda.so.1", tmp_path)
    log = start(LD_LIBRARY_PATH=str(tmp_path))
    assert "of another driver or build" in log and "trying tactics" in log
    assert len(list(cache.parent.iterdir())) == 1

    assert "trying tactics" in start(GPUSIM_UUID="2")
    assert "trying tactics" not in start("--tactic", "mma-pdl", GPUSIM_UUID="3")


@hopper
@pytest.mark.parametrize(
    ("flaw", "verdict", "reason"),
    [
        ("moe_wgmma_bf16_32:idle", "wrong", "differs from the CPU's"),
        ("moe_wgmma:fault", "faulted", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ("moe_wgmma:hang", "hung", "not done within the tune-timeout-ms of 5000"),
    ],
)
def test_a_bad_tactic_is_rejected_and_the_daemon_serves(socket, model, tmp_path, flaw, verdict, reason):
    with on_hopper(socket, tmp_path, "--model", model, "--tune-timeout-ms", 5000, GPUSIM_BREAK=flaw) as log:
        (rejection,) = [line for line in log.read_text().splitlines() if "rejected" in line]
        assert f"wgmma is rejected ({verdict})" in rejection and reason in rejection
        assert "wgmma" not in log.read_text().split("batches up:")[1]
        assert np.isfinite(layer_output(tmp_path, X)).all()


@hopper
def test_a_serving_daemon_tries_tactics_only_when_told_and_keeps_its_bits(socket, tmp_path):
    model = synth(tmp_path / "fp8", "tiny", "--format", "fp8")
    flags = "--config", os.devnull, "--tactic", "all", "--activations", "quantized"
    with on_hopper(socket, tmp_path, *flags) as log:
        run(MOECTL, "load", model)
        assert "until moectl tune" in log.read_text() and "trying tactics" not in log.read_text()
        before = layer_output(tmp_path, X)
        assert "no model" in run(MOECTL, "tune", "--model", "other", status=1)

        found = tuned("--model", "fp8")
        assert [trial["verdict"] for trial in found["trials"]] == ["passed"] * 4
        assert found["tokens"] == [1, 4] and all(us > 0 for us in found["fused"]["us"])
        assert found["mma-sync"]["bits"] == found["mma-pdl"]["bits"] != found["wgmma"]["bits"] == found["fused"]["bits"]
        assert set(found["serving"]) <= {"mma-sync", "mma-pdl"}
        assert (layer_output(tmp_path, X) == before).all()

        run(MOECTL, "load", model)
        assert log.read_text().count("trying tactics") == 1
        assert log.read_text().split("batches up: ")[-1].startswith(", ".join(found["after_next_load"]))

        shutil.rmtree(model)
        synth(model, "tiny")
        assert "the checkpoint has changed" in run(MOECTL, "tune", status=1)


@hopper
def test_the_next_tactic_is_tried_after_a_crash_and_a_cache_that_cannot_be_written_is_no_failure(
    socket, model, tmp_path
):
    (tmp_path / "a").touch()
    with on_hopper(socket, tmp_path, "--model", model, "--tactic", "all", GPUSIM_BREAK="moe_wgmma:fault") as log:
        assert "cannot write" in log.read_text()
        assert "wgmma is rejected" in log.read_text() and "fused is rejected" in log.read_text()


@hopper
@pytest.mark.parametrize("victim", ["daemon", "child", "crash"])
def test_a_trial_that_is_stopped_from_outside_leaves_no_verdict_and_no_process(socket, model, tmp_path, victim):
    log = tmp_path / "log"
    command = [
        MOED,
        *FLAGS,
        "--socket",
        socket,
        "--model",
        model,
        "--cache-dir",
        tmp_path / "cache",
        "--log-level",
        "debug",
    ]
    knobs = environment(GPUSIM_BREAK="moe_wgmma:hang")
    with log.open("w") as out, subprocess.Popen(command, stderr=out, env=knobs) as daemon:
        try:
            eventually(lambda: "is trying wgmma" in log.read_text())
            (child,) = children(daemon.pid)
            if victim != "daemon":
                os.kill(child, signal.SIGKILL if victim == "child" else signal.SIGABRT)
                run(MOECTL, "wait")
                words = "Killed; mma-sync serves" if victim == "child" else "(faulted): its process died: Aborted"
                assert words in log.read_text()
        finally:
            daemon.terminate()
        assert daemon.wait(30) == 0
    assert not Path(f"/proc/{child}").exists()
    assert (tmp_path / "cache").exists() == (victim == "crash")


def test_tuning_needs_a_choice_and_the_admin_socket(socket, model):
    with serving(socket, "--model", model):
        assert "no tactics to choose from on cpu" in run(MOECTL, "tune", status=1)
        assert "only the admin socket" in run(MOECTL, "--admin-socket", socket, "tune", status=1)
    assert "daemon's own use" in run(MOED, "--run-trials", status=1, stdin=subprocess.DEVNULL)


def test_the_plan_is_for_the_gpu_at_hand_or_else_an_h100(model):
    def plan(env):
        return json.loads(run(MOECTL, "inspect", "--plan", "--json", "--max-batch-tokens", 100, model, env=env))["plan"]

    nowhere = os.environ | (STAND_IN or {}) | {"GPUSIM_DEVICES": "0", "CUDA_VISIBLE_DEVICES": ""}
    assert "as there is no GPU here" in run(MOECTL, "inspect", "--plan", model, env=nowhere)
    h100 = plan(nowhere)
    (layer,) = h100["layers"]
    assert (h100["multiprocessors"], h100["gpu_present"], layer["pool_tokens"]) == (132, False, 200)
    wgmma = [batch for batch in layer["batches"] if batch["tactic"] == "wgmma"]
    assert [(batch["tokens"], batch["tile_tokens"], batch["stages"]) for batch in wgmma] == [
        (1, 16, 10),
        (8, 16, 10),
        (32, 16, 10),
        (100, 64, 8),
    ]
    assert [batch["wave_experts"] for batch in wgmma] == [2, 8, 8, 8]
    if STAND_IN:
        here = plan(os.environ | STAND_IN)
        assert (here["multiprocessors"], here["gpu_present"]) == (4, True)
        assert {batch["tactic"] for batch in here["layers"][0]["batches"]} == {"mma-sync"}
