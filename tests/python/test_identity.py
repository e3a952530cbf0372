"""A client carries on with the same weights and arithmetic, however they came back, and stops at any others."""

import errno
import json
import pickle
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import moed
from moed._native import path_of
from support import CASES, ROOT, Daemon, synth

sys.path.append(str(ROOT / "tests/compat"))
from wire import recorded_daemon  # noqa: E402

X = np.random.default_rng(0).standard_normal((6, 64)).astype("float32")
SHAPE = "deepseek_v3:64,32,128,2"


def moectl(*words):
    return subprocess.run([path_of("moectl"), *map(str, words)], check=True, capture_output=True, text=True).stdout


def change(daemon, *words):
    moectl("--socket", daemon.socket, *words)


def inspect(*words):
    return json.loads(moectl("inspect", "--json", *words))


def with_other_scaling(original, folder):
    shutil.copytree(original, folder)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"routed_scaling_factor": 1.25}))
    return folder


def with_an_edit_that_the_fingerprint_misses(original, folder, fingerprint):
    """Negates the first tensor of an expert that leaves the fingerprint as it is."""
    shutil.copytree(original, folder)
    (path,) = folder.glob("*.safetensors")
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    for name, tensor in json.loads(raw[8:start]).items():
        if ".experts." in name:
            edited = np.frombuffer(raw, "uint8").copy()
            edited[start:][slice(*tensor["data_offsets"])][1::2] ^= 0x80
            path.write_bytes(edited)
            if fingerprint(folder) == fingerprint(original):
                return folder
    raise AssertionError("the fingerprint saw every edit")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("identity")
    original, adapter = synth(root / "original", SHAPE, layers=1), root / "adapter"
    moectl("synth", "--shape", SHAPE, "--layers", 1, "--lora", 4, adapter)
    return {
        "original": original,
        "copy": shutil.copytree(original, root / "copy"),
        "arithmetic": with_other_scaling(original, root / "arithmetic"),
        "expert": with_an_edit_that_the_fingerprint_misses(
            original, root / "expert", lambda folder: inspect(folder)["layers"][0]["fingerprint"]
        ),
        "adapter": adapter,
        "other adapter": with_an_edit_that_the_fingerprint_misses(
            adapter, root / "other", lambda folder: inspect("--adapter", folder, original)["adapter"]["fingerprint"]
        ),
    }


@pytest.fixture
def daemon(folders):
    with Daemon("--model", f"m={folders['original']}", "--adapter", f"a={folders['adapter']}") as running:
        yield running


def replace(daemon, how, model, adapter):
    if how == "restart":
        daemon.stop()
        daemon.start("--model", f"m={model}", "--adapter", f"a={adapter}")
        return
    if how == "unload and load":
        change(daemon, "unload", "m")
    change(daemon, "load", f"m={model}")
    change(daemon, "load", "--adapter", f"a={adapter}")


WAYS = pytest.mark.parametrize("how", ["restart", "load", "unload and load"])


def test_the_daemon_and_the_loader_agree(model, folders):
    seen = inspect("--adapter", folders["adapter"], folders["original"])
    (served,) = model.client.models()["models"]
    assert f"{model.layers[0].identity:016x}" == seen["layers"][0]["identity"] == served["layers"][0]["identity"]
    assert f"{model.adapter('a').identity:016x}" == seen["adapter"]["identity"] == served["adapters"][0]["identity"]


@WAYS
def test_the_same_weights_are_used_again(daemon, model, folders, how):
    adapter, idle = model.adapter("a"), model.client.model()
    ranges = {range(2): adapter, range(2, 4): None, range(4, 6): model.adapter("a")}
    want = model.layer(0, X), model.layer(0, X, adapter=ranges)
    replace(daemon, how, folders["copy"], folders["adapter"])
    assert_array_equal(model.submit_layer(0, X).result(), want[0])
    assert_array_equal(model.layer(0, X, adapter=ranges), want[1])
    assert idle.adapter("a").identity == adapter.identity


@WAYS
@pytest.mark.parametrize("other", ["arithmetic", "expert"])
def test_other_weights_or_arithmetic_stop_a_model(daemon, model, folders, how, other):
    want = model.layer(0, X)
    replace(daemon, how, folders[other], folders["adapter"])
    assert model.client.model().layers[0].fingerprint == model.layers[0].fingerprint
    for call in (lambda: model.layer(0, X), lambda: model.submit_layer(0, X).result(), lambda: model.adapter("a")):
        with pytest.raises(moed.WrongWeightsError, match="layer 0 of m with the same weights and arithmetic"):
            call()
    replace(daemon, how, folders["original"], folders["adapter"])
    assert_array_equal(model.layer(0, X), want)


@WAYS
def test_other_weights_stop_an_adapter(daemon, model, folders, how):
    adapter, want = model.adapter("a"), model.layer(0, X)
    replace(daemon, how, folders["original"], folders["other adapter"])
    with pytest.raises(moed.WrongWeightsError, match="other weights for the adapter a"):
        model.layer(0, X, adapter=adapter)
    assert_array_equal(model.layer(0, X), want)


def test_what_is_unloaded_is_an_error(daemon, model):
    adapter = model.adapter("a")
    for words, reason in [(["--adapter", "a"], moed.Reason.STALE_ADAPTER), (["m"], moed.Reason.STALE_MODEL)]:
        change(daemon, "unload", *words)
        with pytest.raises(moed.WrongWeightsError, match="was unloaded") as caught:
            model.layer(0, X, adapter=adapter)
        assert caught.value.reason == reason


def test_threads_carry_on_through_reloads(folders, tmp_path):
    """A change of `activations` ends the handles, though it changes no output of a BF16 checkpoint."""
    config = tmp_path / "moed.conf"
    sources = f"model = m={folders['original']}\nadapter = a={folders['adapter']}\n"
    config.write_text(sources)
    done = threading.Event()
    with Daemon("--config", config) as daemon, moed.connect(daemon.socket) as client, ThreadPoolExecutor(3) as pool:
        model = client.model()
        adapter = model.adapter("a")
        want, first = model.layer(0, X, adapter=adapter), model._handle(client._connection)

        def work():
            while not done.is_set():
                assert_array_equal(model.layer(0, X, adapter=adapter), want)

        workers = [pool.submit(work) for _ in range(3)]
        try:
            for activations in ["quantized", "exact"] * 3:
                config.write_text(f"{sources}activations = {activations}\n")
                change(daemon, "reload")
        finally:
            done.set()
        for worker in workers:
            worker.result()
        assert_array_equal(model.layer(0, X, adapter=adapter), want)
        assert model._handle(client._connection) is not first


def test_the_daemon_says_what_it_supports(daemon, model):
    features = moed.Feature.REASONS | moed.Feature.IDENTITY | moed.Feature.EXPERTS_INFO | moed.Feature.MAILBOX
    features |= moed.Feature.UPLOADS | moed.Feature.EXPERT_COUNTS
    want = moed.DaemonInfo(moed.__version__, features)
    assert model.client.daemon() == want
    daemon.stop()
    daemon.start()
    assert model.client.daemon() == want
    assert model.client.stats()["version"] == moed.__version__


def test_errors_have_reasons(model, tmp_path):
    for call, code, reason in [
        (lambda: moed.connect(tmp_path / "none"), errno.ENOENT, moed.Reason.NO_DAEMON),
        (lambda: model.client.model("other"), errno.ENOENT, moed.Reason.NO_MODEL),
        (lambda: model.layer(9, X), errno.ENOENT, moed.Reason.NO_LAYER),
        (lambda: model.adapter("other"), errno.ENOENT, moed.Reason.NO_ADAPTER),
        (lambda: model.experts(0, X, np.full((6, 1), 128)), errno.ERANGE, moed.Reason.BAD_ID),
        (lambda: model.layer(0, X, x_scale=2), errno.EINVAL, moed.Reason.NONE),
    ]:
        with pytest.raises(moed.Error) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (copy.errno, copy.reason) == (code, reason)


def test_a_released_daemon_works_and_may_be_upgraded(tmp_path):
    case, path = CASES / "lora_per_expert", tmp_path / "sock"
    with recorded_daemon(path, ROOT / "tests/compat/0.1.0"):
        client = moed.connect(path)
        model = client.model()
        adapter = model.adapter("a")
        assert client.daemon() == moed.DaemonInfo("0.1.0", moed.Feature(0))
        assert (model.layers[0].identity, adapter.identity) == (None, None)
        assert model.submit_layer(0, X, adapter=adapter, report=True).outcome().report.expert_counts[0] == 2
        with pytest.raises(moed.NotFoundError) as caught:
            client.model("other")
        assert caught.value.reason == moed.Reason.NONE

    with Daemon("--model", f"m={case / 'model'}", "--adapter", f"a={case / 'adapter'}") as daemon:
        path.symlink_to(daemon.socket)
        fresh = moed.connect(path).model()
        assert_array_equal(model.layer(0, X, adapter=adapter), fresh.layer(0, X, adapter=fresh.adapter("a")))
        assert model.layers == fresh.layers and adapter.identity == fresh.adapter("a").identity


def test_limits_and_deadlines_have_reasons(tiny):
    with Daemon("--model", tiny, "--max-host-buffer-mib", 4, "--max-batch-tokens", 1) as daemon:
        models = [moed.connect(daemon.socket).model() for _ in range(3)]
        rows = np.zeros((4096, 64), "float32")  # with the output, they fill a connection's half of the 4 MiB
        for model, x, kind, reason in [
            (models[0], np.tile(rows, (2, 1)), moed.Error, moed.Reason.CONNECTION_LIMIT),
            (models[0], rows, moed.DeadlineError, moed.Reason.DEADLINE),
            (models[1], rows, moed.DeadlineError, moed.Reason.DEADLINE),
            (models[2], rows, moed.Error, moed.Reason.DAEMON_LIMIT),
        ]:
            with pytest.raises(kind) as caught:
                model.layer(0, x, deadline=1e-6)
            assert caught.value.reason == reason
