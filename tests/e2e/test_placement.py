"""--place, --gpu-memory and --device auto, with the stand-in driver playing two GPUs."""

import json
import os
import subprocess
from contextlib import contextmanager

import numpy as np
import pytest

from programs import MOECTL, MOED, STAND_IN, eventually, load, run, save, serving, synth

pytestmark = pytest.mark.skipif(not STAND_IN, reason="the build has no CUDA")

X = np.random.default_rng(0).standard_normal((11, 64)).astype("float32")
FLAGS = ("--max-batch-tokens", "8")


def environment(gpus=2):
    return os.environ | STAND_IN | {"GPUSIM_DEVICES": str(gpus)}


@contextmanager
def placed(socket, folder, *flags, gpus=2):
    """Gives the daemon's log."""
    with (folder / "log").open("w") as out, serving(socket, *FLAGS, *flags, stderr=out, env=environment(gpus)):
        yield folder / "log"


def devices(name="tiny"):
    models = json.loads(run(MOECTL, "models", "--json"))["models"]
    return [layer["device"] for model in models if model["name"] == name for layer in model["layers"]]


def memory():
    return {(use["device"], use["kind"]): use["bytes"] for use in stats()["memory"]}


def outputs(folder, layer, *flags):
    save(folder / "in", {"input": X})
    run(MOECTL, "run", "--layer", layer, *flags, folder / "in", folder / "out", env=environment())
    return (folder / "out").read_bytes()


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("adapters") / "lora", "tiny", "--layers", 3, "--lora", 4)


@pytest.fixture
def sizes(socket, model, tmp_path):
    """Of one layer's weights and of the scratch memory, on a GPU."""
    with placed(socket, tmp_path, "--model", model, "--device", "cuda"):
        return memory()["cuda:0", "weights"] // 3, memory()["cuda:0", "scratch"]


def budget(size):
    return "--gpu-memory", f"{size / 2**20}M"


def test_each_layer_gives_the_bits_of_its_device_with_any_buffer(socket, model, lora, tmp_path):
    flags, want = ("--model", model, "--adapter", lora), {}
    for device in ("cpu", "cuda"):
        with placed(socket, tmp_path, *flags, "--device", device):
            want[device] = [outputs(tmp_path, layer, "--adapter", "lora") for layer in range(3)]
    assert want["cpu"][0] != want["cuda"][0] and np.isfinite(load(tmp_path / "out")["output"]).all()

    with placed(socket, tmp_path, *flags, "--place", "0=cuda:0,2=cuda:1") as log:
        assert devices() == ["cuda:0", "cpu", "cuda:1"]
        assert "tiny: layers are placed as 0=cuda:0,1=cpu,2=cuda:1" in log.read_text()
        for layer, device in enumerate(["cuda", "cpu", "cuda"]):
            for buffers in ("host", "cuda-ipc", "cuda-vmm"):
                assert outputs(tmp_path, layer, "--adapter", "lora", "--buffers", buffers) == want[device][layer]

        held = [(device, kind) for device in devices() for kind in ("weights", "adapters")]
        assert all(memory()[use] > 0 for use in held)
        run(MOECTL, "unload", "tiny")
        assert all(memory()[use] == 0 for use in held)


def test_auto_fills_the_gpu_to_its_budget(socket, model, tmp_path, sizes):
    layer, scratch = sizes
    for size, on_gpu in [(scratch + 2 * layer, 2), (scratch + 2 * layer - 1, 1), (scratch, 0)]:
        with placed(socket, tmp_path, "--model", model, "--device", "auto", *budget(size)) as log:
            assert devices() == ["cuda:0"] * on_gpu + ["cpu"] * (3 - on_gpu)
            assert f"{on_gpu}{'-2' if on_gpu < 2 else ''}=cpu" in log.read_text()
            assert memory()["cuda:0", "weights"] + memory()["cuda:0", "scratch"] <= size
            outputs(tmp_path, 2, "--buffers", "cuda-ipc")


def test_auto_leaves_room_for_adapters_and_for_what_is_placed(socket, model, lora, tmp_path, sizes):
    layer, scratch = sizes
    flags = "--model", model, "--device", "auto", *budget(scratch + 2 * layer)
    with placed(socket, tmp_path, *flags, "--adapter", lora, "--place", "2=cuda"):
        assert devices() == ["cpu", "cpu", "cuda:0"]


def test_a_later_model_gets_what_is_left_and_a_replacement_is_not_moved(socket, model, tmp_path, sizes):
    layer, scratch = sizes
    with placed(socket, tmp_path, "--model", model, "--device", "auto", *budget(scratch + 4 * layer)):
        assert "left of --gpu-memory; unload a model first" in run(MOECTL, "load", model, status=1)
        run(MOECTL, "load", f"second={model}")
        assert devices() == ["cuda:0"] * 3 and devices("second") == ["cuda:0", "cpu", "cpu"]
        run(MOECTL, "unload", "tiny")
        run(MOECTL, "load", f"third={model}")
        assert devices("third") == ["cuda:0"] * 3


def stats():
    return json.loads(run(MOECTL, "stats", "--json"))


@pytest.mark.parametrize("buffers", ["host", "cuda-vmm"])
def test_a_model_on_the_cpu_runs_while_another_is_in_a_batch_on_the_gpu(socket, model, tmp_path, sizes, buffers):
    """Once the trigger exists, the stand-in never returns from launching a kernel, so the GPU's batch never ends."""
    layer, scratch = sizes
    trigger = tmp_path / "trigger"
    hanging = environment() | {"GPUSIM_HANG": "cuLaunchKernelEx", "GPUSIM_HANG_IF": str(trigger)}
    flags = "--model", model, "--device", "auto", *budget(scratch + 3 * layer)
    with serving(socket, *FLAGS, *flags, env=hanging) as daemon:
        run(MOECTL, "load", f"second={model}")
        assert devices() == ["cuda:0"] * 3 and devices("second") == ["cpu"] * 3
        want = outputs(tmp_path, 0, "--model", "second", "--buffers", buffers)

        save(tmp_path / "stuck", {"input": X})
        trigger.touch()
        words = [MOECTL, "run", "--model", "tiny", "--layer", "0", tmp_path / "stuck", tmp_path / "never"]
        with subprocess.Popen(words) as stuck:
            try:
                eventually(lambda: stats()["requests_running"] == 1)
                before = stats()
                assert outputs(tmp_path, 0, "--model", "second", "--buffers", buffers) == want
                after = stats()
                assert after["requests_running"] == 1 and stuck.poll() is None
            finally:
                daemon.kill()

    # Two devices were busy, so the CPU's batches count half towards the time in which any device was.
    any_busy = [sample["busy_share"] * sample["seconds"] for sample in (before, after)]
    assert any_busy[1] - any_busy[0] == pytest.approx((after["busy_seconds"] - before["busy_seconds"]) / 2, rel=0.01)


def test_without_a_gpu_auto_takes_the_cpu_for_all(socket, model, tmp_path):
    with placed(socket, tmp_path, "--model", model, "--place", "1=auto", "--gpu-memory", "50%", gpus=0):
        assert devices() == ["cpu"] * 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--device", "cuda", "--gpu-memory", "0.01M"], "tiny will not fit on cuda:0"),
        (["--place", "1=cuda:1", "--gpu-memory", "0.0001%"], "0.0 MiB are left of --gpu-memory"),
        (["--place", "1=cuda:2"], "there is no cuda:2"),
        (["--place", "3-9=cpu"], "--place: no MoE layer is within 3-9"),
        (["--place", "3-9=cpu", "--check-config"], "--place: no MoE layer is within 3-9"),
    ],
)
def test_what_cannot_be_placed_is_refused(socket, model, flags, cause):
    assert cause in run(MOED, *FLAGS, "--model", model, *flags, status=1, env=environment())
