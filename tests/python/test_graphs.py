"""`Experts` on arrays of a GPU, whose calls are ordered by the stream and can be captured."""

import gc
import signal
import subprocess

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moed
import toy_gpu
from moed._native import path_of
from moed.torch import Experts, check, wake
from support import Daemon, eventually, synth

X = np.random.default_rng(0).standard_normal((70, 64)).astype("float32")
IDS = np.arange(140).reshape(70, 2) % 8
WEIGHTS = np.linspace(0.1, 1, 140, dtype="float32").reshape(70, 2)

DAEMONS = {
    "cpu": [],
    "gpu": ["--device", "cuda"],
    "direct": ["--device", "cuda", "--direct", "all"],
}


@pytest.fixture
def gpu(monkeypatch):
    yield toy_gpu.install(monkeypatch)
    gc.collect()  # A mailbox waits for the GPU when it goes, which must not happen within a later test's capture.


def inputs(gpu, rows, scale=1):
    return gpu.produce(X[:rows] * scale), gpu.produce(IDS[:rows]), gpu.produce(WEIGHTS[:rows]), None


def wanted(model, layer, rows, scale=1, **options):
    return model.experts(layer, X[:rows] * scale, IDS[:rows], WEIGHTS[:rows], **options)


def synth_adapter(folder, seed):
    flags = ["--shape", "tiny", "--layers", "2", "--lora", "8", "--seed", str(seed)]
    subprocess.run([path_of("moectl"), "synth", *flags, folder], check=True, stdout=subprocess.DEVNULL)
    return folder


def administer(daemon, *words):
    command = [path_of("moectl"), "--socket", daemon.socket, *words]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("kind", DAEMONS)
def test_calls_never_wait_for_their_streams(gpu, tiny, kind):
    with Daemon("--model", tiny, *DAEMONS[kind]) as daemon, moed.connect(daemon.socket) as client:
        experts = Experts(client.model(), 1)
        experts.prepare(*inputs(gpu, 1))
        with gpu.held():
            got = [experts._call(*inputs(gpu, rows, rows)) for rows in (3, 70, 0, 1)]
            gpu.new_stream()  # The calls before have not even started, and share the mailbox.
            got.append(experts._call(*inputs(gpu, 2, 2)))
        assert gpu.waits == 0
        for y in got:
            assert_array_equal(gpu.consume(y), wanted(experts.model, 1, y.shape[0], y.shape[0]))
        check(experts.model)
        assert client.stats()["requests_direct"] == (4 if kind == "direct" else 0)


@pytest.mark.parametrize("kind", DAEMONS)
def test_a_graph_replays_with_new_inputs_and_outlives_larger_calls(gpu, tiny, kind):
    with Daemon("--model", tiny, *DAEMONS[kind]) as daemon, moed.connect(daemon.socket) as client:
        model = client.model()
        first, second = Experts(model, 0), Experts(model, 1)
        x, *others = inputs(gpu, 3)
        first.prepare(*inputs(gpu, 8))
        with gpu.capture(), pytest.raises(moed.UnsupportedError, match="layer 1 has not been prepared for 3 rows"):
            second._call(x, *others)
        second._call(x, *others)
        with gpu.capture() as replay:
            y = second._call(first._call(x, *others), *others)

        for scale in (2, 3):
            x.host()[...] = X[:3] * scale
            wake(model)
            replay()
            assert_array_equal(gpu.consume(y), model.experts(1, wanted(model, 0, 3, scale), IDS[:3], WEIGHTS[:3]))
            check(model)
            first.prepare(*inputs(gpu, 70))
            gpu.consume(y)


@pytest.mark.parametrize("kind", DAEMONS)
def test_a_bad_id_is_raised_once_by_the_check_or_by_a_later_call(gpu, tiny, kind):
    with Daemon("--model", tiny, *DAEMONS[kind]) as daemon, moed.connect(daemon.socket) as client:
        experts = Experts(client.model(), 0)
        experts.prepare(*inputs(gpu, 2))
        for find_out in (lambda: check(experts.model), lambda: experts._call(*inputs(gpu, 2))):
            with gpu.held():
                y = experts._call(gpu.produce(X[:2]), gpu.produce(IDS[:2] * 3), gpu.produce(WEIGHTS[:2]), None)
            gpu.consume(y)
            with pytest.raises(moed.InvalidError, match=r"ids\[1\]\[1\] names expert 9") as caught:
                find_out()
            assert caught.value.reason == moed.Reason.BAD_ID
            assert_array_equal(gpu.consume(experts._call(*inputs(gpu, 2))), wanted(experts.model, 0, 2))


@pytest.mark.parametrize("kind", DAEMONS)
def test_each_call_has_the_adapters_of_its_time(gpu, tiny, tmp_path, kind):
    lora = synth_adapter(tmp_path / "lora", 1)
    with Daemon("--model", tiny, "--adapter", lora, *DAEMONS[kind]) as daemon, moed.connect(daemon.socket) as client:
        experts = Experts(client.model(), 0)
        adapter = experts.model.adapter("lora")
        choices = [(4, None), (4, adapter), (4, [None, adapter]), (2, [None, adapter]), (4, {range(1, 2): adapter})]
        got = []
        for rows, experts.adapter in choices:
            got.append(experts._call(*inputs(gpu, rows)))
        for y, (rows, choice) in zip(got, choices, strict=True):
            assert_array_equal(gpu.consume(y), wanted(experts.model, 0, rows, adapter=choice))


def test_a_graph_follows_an_uploaded_adapter_that_is_replaced(gpu, tiny, tmp_path):
    with Daemon("--model", tiny, *DAEMONS["direct"]) as daemon, moed.connect(daemon.socket) as client:
        experts, given = Experts(client.model(), 0), inputs(gpu, 2)
        experts.adapter = experts.model.upload_adapter(synth_adapter(tmp_path / "first", 1))
        before = gpu.consume(experts._call(*given))
        with gpu.capture() as replay:
            y = experts._call(*given)
        experts.adapter.replace(synth_adapter(tmp_path / "second", 2))
        replay()
        assert_array_equal(gpu.consume(y), wanted(experts.model, 0, 2, adapter=experts.adapter))
        assert (gpu.consume(y) != before).any()


@pytest.mark.parametrize("kind", DAEMONS)
def test_a_restart_between_calls_goes_unnoticed(gpu, tiny, kind):
    with Daemon("--model", tiny, *DAEMONS[kind]) as daemon, moed.connect(daemon.socket) as client:
        experts = Experts(client.model(), 0)
        want = gpu.consume(experts._call(*inputs(gpu, 2)))
        daemon.stop()
        daemon.start()
        assert_array_equal(gpu.consume(experts._call(*inputs(gpu, 2))), want)
        check(experts.model)


def test_direct_calls_move_on_to_a_killed_daemons_successor(gpu, tiny):
    with Daemon("--model", tiny, *DAEMONS["direct"]) as daemon, moed.connect(daemon.socket) as client:
        experts, given = Experts(client.model(), 0), inputs(gpu, 2)
        want = gpu.consume(experts._call(*given))
        daemon.stop(signal.SIGKILL)
        assert_array_equal(gpu.consume(experts._call(*given)), want)
        daemon.start()
        with moed.connect(daemon.socket) as observer:
            eventually(lambda: (gpu.consume(experts._call(*given)) == want).all() and observer.stats()["tokens"])


def test_the_end_of_a_pass_waits_and_raises_unless_it_is_captured(gpu, model):
    experts, given = Experts(model, 0), inputs(gpu, 2)
    experts.prepare(*given)
    with gpu.capture():
        experts._call(*given)
        model.client._streams.finish()
    assert gpu.waits == 0

    with gpu.held():
        experts._call(gpu.produce(X[:2]), gpu.produce(IDS[:2] * 3), gpu.produce(WEIGHTS[:2]), None)
    with pytest.raises(moed.InvalidError, match="names expert 9"):
        model.client._streams.finish()


def test_a_graph_of_a_lost_daemon_fails_every_check_after_a_replay(gpu, daemon, model):
    experts, given = Experts(model, 0), inputs(gpu, 2)
    want = gpu.consume(experts._call(*given))
    with gpu.capture() as replay:
        y = experts._call(*given)
    daemon.stop(signal.SIGKILL)
    daemon.start()
    for _ in range(2):
        replay()
        assert np.isnan(gpu.consume(y)).all()
        with pytest.raises(moed.DisconnectedError):
            check(model)
        assert_array_equal(gpu.consume(experts._call(*given)), want)


def test_other_weights_are_refused_until_the_same_are_back(gpu, tiny, tmp_path, daemon, model):
    experts, given = Experts(model, 0), inputs(gpu, 2)
    want = gpu.consume(experts._call(*given))
    administer(daemon, "load", f"tiny={synth(tmp_path / 'other', seed=2)}")
    for _ in range(2):
        with pytest.raises(moed.WrongWeightsError):
            gpu.consume(experts._call(*given))
            check(model)
    administer(daemon, "load", f"tiny={tiny}")
    assert_array_equal(gpu.consume(experts._call(*given)), want)


def test_a_driver_without_graphs_uses_the_socket(gpu, model, monkeypatch):
    monkeypatch.setenv("GPUSIM_FAIL", "cuStreamBeginCapture:1:801")
    assert_array_equal(gpu.consume(Experts(model, 0)._call(*inputs(gpu, 2))), wanted(model, 0, 2))
