"""The daemon's process, started and stopped in unusual ways."""

import signal
import subprocess
import time

import numpy as np
import pytest

from programs import MOED, STAND_IN, eventually, layer_output, serving


@pytest.mark.parametrize("closed", ["<&-", ">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_standard_streams_do_no_harm(socket, model, tmp_path, closed):
    with serving(socket, "--model", model, prefix=["sh", "-c", f'exec "$@" {closed}', "sh"]) as daemon:
        layer_output(tmp_path, np.ones((1, 64), "float32"))
    assert daemon.returncode == 0


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_at_any_point_of_the_start_leaves_no_socket(socket, model, stop):
    for pause_us in range(0, 3000, 150):
        with subprocess.Popen([MOED, "--device", "cpu", "--model", model, "--log-level", "error"]) as daemon:
            while not socket.exists():
                assert daemon.poll() is None
            time.sleep(pause_us / 1e6)
            daemon.send_signal(stop)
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
