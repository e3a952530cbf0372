"""Calls on arrays of a GPU that go through the socket."""

import signal

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moed
import toy_gpu
from support import Daemon

X = np.random.default_rng(0).standard_normal((6, 64)).astype("float32")


@pytest.fixture
def gpu(monkeypatch):
    return toy_gpu.install(monkeypatch)


# For each daemon: its flags, its environment, and whether the client pins host memory and can submit without waiting.
DAEMONS = {
    "gpu": (["--device", "cuda"], {}, False, True),
    "no ipc": (["--device", "cuda", "--no-cuda-ipc"], {}, False, False),
    "no vmm": (["--device", "cuda"], {"GPUSIM_FAIL": "cuMemCreate:1:801"}, False, True),
    "neither": (["--device", "cuda", "--no-cuda-ipc"], {"GPUSIM_FAIL": "cuMemCreate:1:801"}, True, False),
    "cpu": ([], {}, True, False),
}


@pytest.mark.parametrize("kind", DAEMONS)
def test_stream_order_and_buffers(gpu, tiny, monkeypatch, kind):
    flags, environment, pins, has_events = DAEMONS[kind]
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with Daemon("--model", tiny, *flags) as daemon:
        model = moed.connect(daemon.socket).model()
        want = [model.layer(0, X * scale) for scale in range(5)]

        got = [model.layer(0, gpu.produce(X * 0)), model.layer(0, gpu.produce(X * 1))]
        gpu.new_stream()  # the slot's last output is still to be copied out, on the first one
        got.append(model.layer(0, gpu.produce(X * 2)))
        assert len(gpu.pinned) == pins
        assert model.client.stats()["buffers"] == 2  # one is NumPy's

        waits = gpu.waits
        futures = [model.submit_layer(0, gpu.produce(X * scale)) for scale in (3, 4)]
        assert (gpu.waits == waits) == has_events
        got += [future.result() for future in futures]
        assert_array_equal([gpu.consume(y) for y in got], want)

        grown = model.layer(0, gpu.produce(np.resize(X, (132, 64))))
        assert_array_equal(gpu.consume(grown)[-6:], want[1])
        assert len(gpu.pinned) == 2 * pins
        model.client.close()
        assert not gpu.pinned


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_restart_with_a_request_in_flight(gpu, tiny, device):
    with Daemon("--model", tiny, "--device", device) as daemon, moed.connect(daemon.socket) as client:
        model = client.model()
        want = model.layer(0, X)
        model.submit_layer(0, gpu.produce(2 * X)).result()
        with daemon.frozen():
            future = model.submit_layer(0, gpu.produce(X))
            daemon.stop(signal.SIGKILL)
        daemon.start()
        assert_array_equal(gpu.consume(future.result()), want)


def test_a_capturing_stream_is_refused(gpu, model):
    gpu.capturing = True
    with pytest.raises(moed.UnsupportedError, match="capturing a CUDA graph"):
        model.layer(0, gpu.produce(X))
