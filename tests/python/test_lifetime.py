"""Threads, signals, forks, restarts, and things that are dropped."""

import errno
import gc
import os
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moed
from moed._native import path_of
from support import eventually, synth

X = np.random.default_rng(0).standard_normal((6, 64)).astype("float32")


def test_threads_share_a_client(model):
    want = model.layer(0, X)

    def work(row):
        for turn in range(200):
            x = np.repeat(X[row : row + 1], 1 + turn * 7 % 300, axis=0)
            y = model.submit_layer(0, x).result() if turn % 2 else model.layer(0, x)
            assert (y == want[row]).all()

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
        future = model.submit_layer(0, X)
        assert all(y is future.result() for y in pool.map(lambda _: future.result(), range(6)))
    assert model.client.stats()["buffers"] <= 6


@pytest.mark.parametrize("how", ["call", "future", "behind another thread", "stats", "connect", "reconnect"])
def test_ctrl_c(daemon, model, how):
    """The signal comes from a Python thread, which could not run if the wait held the GIL."""
    want = model.layer(0, X)
    for future in [model.submit_layer(0, X), model.submit_layer(0, X)]:
        future.result()
    waits = {
        "future": lambda: model.submit_layer(0, X).result(),
        "stats": model.client.stats,
        "connect": lambda: moed.connect(daemon.socket),
    }
    with ThreadPoolExecutor(1) as pool, daemon.frozen():
        if how == "behind another thread":
            pool.submit(model.layer, 0, X)
        if how == "reconnect":
            daemon.stop(signal.SIGKILL)
        with pytest.raises(KeyboardInterrupt) as caught:
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            waits.get(how, lambda: model.layer(0, 2 * X))()
        assert not isinstance(caught.value.__context__, moed.NoAnswerError)
    if how == "reconnect":
        daemon.start()
    assert_array_equal(model.layer(0, X), want)


def test_a_dropped_future_keeps_its_buffer_until_it_ends(daemon, model):
    want = model.layer(0, X)
    with daemon.frozen():
        model.submit_layer(0, 2 * X)
        connection = model.client._connection
        connection._reclaim()
        assert not any(connection._idle.values())
    for _ in range(50):
        assert_array_equal(model.layer(0, X), want)
        model.submit_layer(0, 3 * X)
        eventually(lambda: model.client.stats()["requests_in_flight"] == 0)
    assert model.client.stats()["buffers"] <= 2


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_its_own_connection(model):
    want = model.layer(0, X), model.layer(0, 2 * X)
    future = model.submit_layer(0, X)
    child = os.fork()
    if child == 0:
        status = 1
        try:
            with pytest.raises(moed.Error) as caught:
                future.result()
            assert caught.value.errno == errno.ECHILD
            del future, caught
            for _ in range(200):
                assert_array_equal(model.layer(0, 2 * X), want[1])
            gc.collect()
            status = 0
        finally:
            os._exit(status)
    for _ in range(200):
        assert_array_equal(model.layer(0, X), want[0])
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(future.result(), want[0])


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_restart_between_calls(daemon, model, how):
    want = model.layer(0, X)
    samples = model.client.subscribe(interval=0.01)
    assert next(samples)["tokens"] == 6
    daemon.stop(how)
    daemon.start()
    assert_array_equal(model.layer(0, X), want)
    assert_array_equal(model.layer(0, X), want)
    eventually(lambda: next(samples)["tokens"] == 12)


def test_restart_with_requests_in_flight(daemon, model):
    want = [future.result() for future in [model.submit_layer(0, X), model.submit_layer(1, X)]]
    with ThreadPoolExecutor(1) as pool:
        with daemon.frozen():
            x = X.copy()
            future, call = model.submit_layer(0, x), pool.submit(model.layer, 1, X)
            x[...] = 0
            daemon.stop(signal.SIGKILL)
        with pytest.raises(moed.NoAnswerError):
            future.result(timeout=0.1)
        daemon.start()
        assert_array_equal([future.result(), call.result()], want)


def test_restart_with_other_weights(daemon, model, tmp_path):
    daemon.stop()
    daemon.start("--model", synth(tmp_path / "tiny", seed=2))
    with pytest.raises(moed.WrongWeightsError, match="layer 0 of tiny"):
        model.layer(0, X)
    assert model.client.model().layer(0, X).shape == X.shape


def test_weights_that_are_replaced_must_be_opened_again(daemon, model, tmp_path):
    before = model.layer(0, X)
    other = synth(tmp_path / "other", seed=2)
    subprocess.run([path_of("moectl"), "--socket", daemon.socket, "load", f"{model.name}={other}"], check=True)
    with pytest.raises(moed.WrongWeightsError, match="open the model again"):
        model.layer(0, X)
    assert (model.client.model().layer(0, X) != before).any()


def test_a_daemon_that_stays_away(daemon):
    model = moed.connect(daemon.socket, reconnect_timeout=0.1).model()
    want = model.layer(0, X)
    with daemon.frozen():
        future = model.submit_layer(0, X)
        daemon.stop(signal.SIGKILL)
    eventually(future.done)
    for call in (future.result, lambda: model.layer(0, X)):
        with pytest.raises(moed.DisconnectedError, match="lost the daemon"):
            call()
    daemon.start()
    assert_array_equal(model.layer(0, X), want)


def test_close_lets_futures_finish_and_then_frees_everything(daemon, model):
    want = model.layer(0, X)
    with moed.connect(daemon.socket) as client:
        other = client.model()
        future = other.submit_layer(0, X)
    assert_array_equal(future.result(), want)
    eventually(lambda: model.client.stats()["clients"] == 1)
    with pytest.raises(moed.InvalidError, match="closed"):
        other.layer(0, X)


def test_a_client_in_a_cycle_is_collected(daemon, model):
    cycle = [moed.connect(daemon.socket).model()]
    cycle += [cycle, cycle[0].submit_layer(0, X), cycle[0].client.subscribe()]
    next(cycle[-1])
    del cycle
    gc.collect()
    eventually(lambda: model.client.stats()["clients"] == 1)
