"""The daemon's process, started and stopped in unusual ways."""

import errno
import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest

from programs import MOECTL, MOED, STAND_IN, eventually, layer_output, run, serving
from raw_client import MODEL, OPEN_MODEL, RESOURCE, RawClient, new_memfd, refusal, submit, unpack


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_standard_streams_do_no_harm(socket, model, tmp_path, closed):
    with serving(socket, "--model", model, prefix=["sh", "-c", f'exec "$@" {closed}', "sh"]) as daemon:
        layer_output(tmp_path, np.ones((1, 64), "float32"))
    assert daemon.returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_any_point_of_the_start_leaves_no_socket(socket, model, stop, monkeypatch):
    # Such an exit joins no thread. ThreadSanitizer also defers handlers, and now and then drops a signal in doing so.
    monkeypatch.setenv("TSAN_OPTIONS", os.environ.get("TSAN_OPTIONS", "") + ":report_thread_leaks=0")
    for pause_us in range(0, 3000, 150):
        with subprocess.Popen([MOED, "--device", "cpu", "--model", model, "--log-level", "error"]) as daemon:
            while not socket.exists():
                assert daemon.poll() is None
            time.sleep(pause_us / 1e6)
            daemon.send_signal(stop)
            try:
                daemon.wait(10)
            except subprocess.TimeoutExpired:
                daemon.send_signal(stop)
                assert os.environ["SANITIZE"] == "thread", "the signal was lost"
        assert daemon.returncode == 0
        assert not list(socket.parent.iterdir())


@pytest.mark.skipif(not STAND_IN, reason="this build has no CUDA")
def test_a_signal_ends_a_start_that_hangs_in_the_driver(socket, model):
    hanging = STAND_IN | {"GPUSIM_HANG": "cuDevicePrimaryCtxRetain"}
    with subprocess.Popen([MOED, "--device", "cuda", "--model", model, "--socket", socket], env=hanging) as daemon:
        eventually(socket.exists)
        daemon.terminate()
    assert daemon.returncode == 0
    assert not list(socket.parent.iterdir())


@contextmanager
def about_to_hang(socket, model, tmp_path, function, **knobs):
    """Yields a daemon on the stand-in, whose next call of that function never returns, and the path of its log."""
    trigger, log = tmp_path / "trigger", tmp_path / "log"
    env = STAND_IN | {"GPUSIM_HANG": function, "GPUSIM_HANG_IF": str(trigger)} | knobs
    words = [MOED, "--device", "cuda", "--tactic", "mma-sync", "--model", model, "--socket", socket]
    with log.open("w") as errors, subprocess.Popen(words, env=env, stderr=errors) as daemon:
        try:
            run(MOECTL, "--socket", socket, "wait")
            trigger.touch()
            yield daemon, log
        finally:
            daemon.kill()


@pytest.mark.skipif(not STAND_IN, reason="this build has no CUDA")
def test_a_signal_ends_a_stop_that_hangs_while_it_frees_the_weights(socket, model, tmp_path):
    with about_to_hang(socket, model, tmp_path, "cuMemFree") as (daemon, log):
        daemon.terminate()
        eventually(lambda: "stopping" in log.read_text())
        eventually(lambda: daemon.terminate() or daemon.poll() is not None)
    assert daemon.returncode == 0
    assert not socket.exists()


@pytest.mark.skipif(not STAND_IN, reason="this build has no CUDA")
def test_the_first_signal_does_not_cut_short_the_stop_after_a_lost_device(socket, model, tmp_path):
    lost = {"GPUSIM_FAIL": "cuMemHostRegister:2:700"}
    with about_to_hang(socket, model, tmp_path, "cuLaunchKernelEx", **lost) as (daemon, log):
        with RawClient.greeted(socket) as client:
            handle = unpack(client.call(OPEN_MODEL)[MODEL])[1]
            buffer = unpack(client.call(new_memfd(4096))[RESOURCE])[1]
            client.say(submit(handle, buffer, 1))
            eventually(lambda: json.loads(run(MOECTL, "stats", "--json"))["requests_running"])
            assert refusal(client.call(new_memfd(4096)))[0] == errno.ENOTRECOVERABLE
            daemon.terminate()
            eventually(lambda: "stopping: Terminated" in log.read_text())
            assert refusal(client.call(OPEN_MODEL))[0] == errno.ENOTRECOVERABLE
            daemon.terminate()
            assert daemon.wait(60) == 1
        assert "the device is lost" in log.read_text() and "exiting while a batch" in log.read_text()
