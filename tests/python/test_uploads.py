"""Adapters that a client uploads, its own expert counts, and changes through the admin socket."""

import errno
import gc
import json
import os
import pickle
import resource
import shutil
import signal
import subprocess
import threading

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch

import moed
from moed._native import path_of
from support import Daemon, eventually, synth

X = np.random.default_rng(0).standard_normal((6, 64), "float32")
UP = "base_model.model.model.layers.0.mlp.experts.{}.up_proj.lora_{}.weight"
CONFIG = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """Two adapters for the tiny model."""
    root = tmp_path_factory.mktemp("adapters")
    for seed, rank in (1, 2), (2, 5):
        flags = ["--shape", "tiny", "--layers", "2", "--lora", str(rank), "--seed", str(seed)]
        subprocess.run([path_of("moectl"), "synth", *flags, root / str(seed)], check=True, stdout=subprocess.DEVNULL)
    return root / "1", root / "2"


@pytest.fixture(scope="module")
def wanted(tiny, folders):
    """The bits of both layers with each adapter, when the operator has loaded it."""
    with Daemon("--model", tiny, *(f"--adapter={folder}" for folder in folders)) as daemon:
        model = moed.connect(daemon.socket).model()
        return [outputs(model, model.adapter(folder.name)) for folder in folders]


@pytest.fixture(params=["none", "cpu"])
def daemon(request, tiny, monkeypatch):
    monkeypatch.setenv("MOED_DIRECT", "always")
    with Daemon("--model", tiny, "--direct", request.param) as running:
        running.is_direct = request.param == "cpu"
        yield running


def outputs(model, adapter):
    return np.stack([model.layer(layer, X, adapter=adapter) for layer in model.layers]).tobytes()


def held(client):
    memory = {use["kind"]: use["bytes"] for use in client.stats()["memory"]}
    return memory["adapters"] + memory.get("lent", 0)


def factors(ranks, dtype="float32"):
    shapes = {UP.format(e, part): shape for e, r in ranks.items() for part, shape in (("A", (r, 64)), ("B", (32, r)))}
    return {name: np.ones(shape, dtype) for name, shape in shapes.items()}


def test_a_folder_a_state_dict_and_bytes_give_the_operators_bits(daemon, model, folders, wanted):
    config, weights = (folders[0] / name for name in ("adapter_config.json", "adapter_model.safetensors"))
    tensors = safetensors.torch.load_file(weights)
    rootless = {name.removeprefix("base_model.model."): t.T.contiguous().T for name, t in tensors.items()}
    for source in (
        (folders[0],),
        (weights.read_bytes(), config.read_bytes()),
        (tensors, json.loads(config.read_text())),
        (rootless, config.read_bytes()),
        ({name: t.float().numpy() for name, t in tensors.items()}, config.read_bytes()),
    ):
        adapter = model.upload_adapter(*source)
        assert outputs(model, adapter) == wanted[0] != outputs(model, None)
    stats = model.client.stats()
    assert stats["requests_direct"] == stats["requests_completed"] * daemon.is_direct


def test_a_replacement_is_whole_or_nothing(model, folders, wanted):
    adapter = model.upload_adapter(folders[0], name="policy")
    assert (adapter.name, adapter.rank, outputs(model, adapter)) == ("policy", 2, wanted[0])
    before = [model.submit_layer(layer, X, adapter=adapter) for layer in model.layers for _ in range(8)]
    adapter.replace(folders[1])
    assert np.stack([future.result() for future in before])[[7, 15]].tobytes() == wanted[0]
    assert (adapter.name, adapter.rank, outputs(model, adapter)) == ("policy", 5, wanted[1])

    with pytest.raises(moed.UnsupportedError, match="adapter policy: adapter_config.json: use_dora is true"):
        adapter.replace(factors({0: 2}), CONFIG | {"use_dora": True})
    assert (adapter.rank, outputs(model, adapter)) == (5, wanted[1])
    eventually(lambda: held(model.client) == adapter.weight_bytes)
    assert model.client.clients()["clients"][0]["uploaded_bytes"] == adapter.weight_bytes


def test_calls_of_another_thread_see_one_version_or_the_other(model, folders, wanted):
    adapter, seen, done = model.upload_adapter(folders[0]), set(), threading.Event()

    def call():
        while not done.is_set():
            seen.add(model.layer(0, X, adapter=adapter).tobytes())

    thread = threading.Thread(target=call)
    thread.start()
    try:
        for step in range(1, 21):
            adapter.replace(folders[step % 2])
            assert outputs(model, adapter) == wanted[step % 2]
    finally:
        done.set()
        thread.join()
    assert seen and seen <= {bits[: X.nbytes] for bits in wanted}


def test_it_is_sent_again_wherever_the_daemon_lacks_it(daemon, model, tiny, folders, wanted):
    adapter = model.upload_adapter(folders[0])
    adapter.replace(folders[1])
    for how in signal.SIGTERM, signal.SIGKILL:
        daemon.stop(how)
        daemon.start()
        eventually(lambda: outputs(model, adapter) == wanted[1] and held(model.client) == adapter.weight_bytes)

    admin = moed.connect_admin(f"{daemon.socket}.admin")
    admin.load(tiny)
    assert outputs(model, adapter) == wanted[1]
    admin.load(tiny)
    adapter.replace(folders[0])
    assert outputs(model, adapter) == wanted[0]

    copy = pickle.loads(pickle.dumps(adapter))
    assert outputs(copy.model, copy) == wanted[0]
    if (child := os.fork()) == 0:
        os._exit(outputs(model, adapter) != wanted[0])
    assert os.waitpid(child, 0)[1] == 0


def test_it_is_private_and_goes_with_its_owner(daemon, folders):
    owner, other = moed.connect(daemon.socket).model(), moed.connect(daemon.socket).model()
    adapter = owner.upload_adapter(folders[0], name="secret")
    outputs(owner, adapter)
    with pytest.raises(moed.NotFoundError, match="has no adapter 'secret'; it has none"):
        other.adapter("secret")
    assert "secret" not in json.dumps([other.client.models(), other.client.stats(), other.client.clients()])
    assert held(other.client) == adapter.weight_bytes

    adapter.close()
    eventually(lambda: held(other.client) == 0)
    with pytest.raises(moed.InvalidError, match="the adapter secret is closed"):
        outputs(owner, adapter)
    outputs(owner, owner.upload_adapter(folders[0]))
    gc.collect()
    eventually(lambda: held(other.client) == 0)


def test_the_quota_counts_memory_and_not_the_files(tmp_path):
    folder = synth(tmp_path / "model", "qwen3_moe:64,32,8,2", 1)
    padded, config = factors({0: 128, 1: 1}), CONFIG | {"rank_pattern": {"up_proj": 1}}  # 49 KiB, and 393 in memory
    with Daemon("--model", folder, "--max-upload-mib", 1, "--cpu-kernels", "portable") as daemon:
        models = [moed.connect(daemon.socket).model() for _ in range(3)]
        kept = [model.upload_adapter(padded, config) for model in models[:2]]
        for model, reason in (models[0], moed.Reason.CONNECTION_LIMIT), (models[2], moed.Reason.DAEMON_LIMIT):
            with pytest.raises(moed.Error, match="may still upload; .* --max-upload-mib") as caught:
                model.upload_adapter(padded, config)
            assert (caught.value.errno, caught.value.reason) == (errno.ENOSPC, reason)
        with pytest.raises(moed.Error, match="files have .* bytes, and a connection may upload 524288"):
            models[2].upload_adapter(bytes(600_000), CONFIG)
        kept[0].close()
        models[0].client.stats()  # the daemon takes a connection's commands in order
        assert models[2].upload_adapter(padded, config).weight_bytes == kept[1].weight_bytes


def test_small_adapters_cannot_take_all_mappings_or_descriptors(tiny, folders, wanted):
    nothing = safetensors.numpy.save({}), CONFIG
    with Daemon("--model", tiny) as daemon:
        model = moed.connect(daemon.socket).model()
        kept = [model.upload_adapter(*nothing) for _ in range(1024)]
        with pytest.raises(moed.Error, match="a connection may have 2048 layers of uploaded adapters"):
            model.upload_adapter(*nothing)

    with Daemon("--model", tiny, "--direct", "cpu") as daemon:
        resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (128, 128))
        model, kept = moed.connect(daemon.socket).model(), []
        with pytest.raises(moed.Error, match="descriptor") as caught:
            while True:
                kept.append(model.upload_adapter(folders[0]))
        assert caught.value.errno in (errno.EMFILE, errno.EBADF)
        operator = moed.connect_admin(f"{daemon.socket}.admin")
        operator.load(folders[1], adapter="a")
        assert outputs(operator.model(), operator.model().adapter("a")) == wanted[1]


def test_patterns_that_are_slow_to_match_cannot_hold_up_other_loads(tiny, folders):
    patterns = {f"(.?){{4}}.*.*.*(?!){i}|[!]": 1 for i in range(1000)}
    with Daemon("--model", tiny) as daemon, pytest.raises(moed.Error, match="alpha_pattern takes too long to match"):
        weights = (folders[0] / "adapter_model.safetensors").read_bytes()
        moed.connect(daemon.socket).model().upload_adapter(weights, CONFIG | {"alpha_pattern": patterns})


def test_the_operator_can_refuse_uploads(tiny, folders):
    with Daemon("--model", tiny, "--max-upload-mib", 0) as daemon, moed.connect(daemon.socket) as client:
        assert moed.Feature.UPLOADS not in client.daemon().features
        with pytest.raises(moed.UnsupportedError, match="takes no adapters from clients"):
            client.model().upload_adapter(folders[0])


def test_bad_files_are_refused_by_name(tiny, folders, tmp_path):
    good = safetensors.numpy.save(factors({0: 2}))
    patterns = {f"^{i}": 1 for i in range(1025)}
    shutil.copy(folders[0] / "adapter_config.json", tmp_path)
    with Daemon("--model", tiny) as daemon:
        model = moed.connect(daemon.socket).model()
        for source, config, cause in (
            (b"", CONFIG, "adapter_model.safetensors is cut short"),
            (good[:-1], CONFIG, "adapter_model.safetensors is cut short"),
            (good, b"", "adapter_config.json: expected one JSON object"),
            (good, b'{"r": 2', "adapter_config.json: the JSON ends early"),
            (good, CONFIG | {"revision": "x" * 2**20}, "a JSON value is over the limit"),
            (safetensors.numpy.save(factors({0: 2}), {"a": "x" * 2**20}), CONFIG, "a JSON value is over the limit"),
            (good, CONFIG | {"alpha_pattern": patterns}, "over 1024 regular expressions"),
            (factors({0: 3}), CONFIG, "has rank 3, but adapter_config.json says 2"),
            (factors({8: 2}), CONFIG, "is not a LoRA factor of any expert"),
            (factors({0: 2}, "int32"), CONFIG, "is I32"),
            (factors({0: 2}), None, "need its config"),
            (folders[0], CONFIG, "has a config of its own"),
            (tmp_path, None, "cannot read .*adapter_model.safetensors: No such file"),
        ):
            with pytest.raises(moed.Error, match=cause):
                model.upload_adapter(source, config)
        assert held(model.client) == 0
        assert model.upload_adapter(good, CONFIG).rank == 2


def test_a_list_of_adapters_divides_the_rows(model, folders):
    first, second = (model.upload_adapter(folder) for folder in folders)
    chosen = [second, None, first]
    want = [model.layer(0, rows, adapter=adapter) for rows, adapter in zip(np.split(X, 3), chosen, strict=True)]
    assert model.layer(0, X.reshape(3, 2, 64), adapter=chosen).tobytes() == np.stack(want).tobytes()
    with pytest.raises(moed.InvalidError, match="6 rows of x cannot be divided evenly among 4 adapters"):
        model.layer(0, X, adapter=[first] * 4)


def test_a_client_has_its_own_expert_counts(daemon, model, tiny):
    other = moed.connect(daemon.socket).model()
    assert model.expert_counts().tolist() == [[0] * 8] * 2

    ids, _ = model.route(1, X)  # which runs no expert
    model.layer(1, X)
    model.experts(0, X, np.array([[3, -1]] * 6))
    model.submit_experts(0, X, np.full((6, 1), 5)).result()
    other.experts(0, X, np.full((6, 1), 7))
    with pytest.raises(moed.InvalidError):
        model.experts(0, X, np.array([[3, 8]] * 6))
    want = [[0, 0, 0, 6, 0, 6, 0, 0], np.bincount(ids.flat, minlength=8).tolist()]
    moed.connect_admin(f"{daemon.socket}.admin").load(tiny)
    assert model.expert_counts().tolist() == model.expert_counts(reset=True).tolist() == want
    assert not model.expert_counts().any()
    assert other.expert_counts().tolist() == [[0] * 7 + [6], [0] * 8]


def test_load_unload_and_reload(tiny, folders, wanted, tmp_path, monkeypatch):
    config = tmp_path / "moed.conf"
    config.write_text(f"model = first={tiny}\n")
    with Daemon("--config", config) as daemon:
        monkeypatch.setenv("MOED_SOCKET", str(daemon.socket))
        monkeypatch.delenv("MOED_ADMIN_SOCKET", raising=False)
        monkeypatch.chdir(tiny.parent)
        client, admin = moed.connect(), moed.connect_admin()
        with pytest.raises(moed.Error, match="only the admin socket"):
            client.load(tiny)

        assert admin.load("tiny")["loaded"][0]["model"] == "tiny"
        assert admin.load(folders[1], model="tiny", adapter="a")["loaded"][0]["adapter"] == "a"
        model = client.model("tiny")
        assert outputs(model, model.adapter("a")) == wanted[1]
        assert admin.unload("tiny", adapter="a")["unloaded"] == [{"model": "tiny", "adapter": "a"}]
        assert admin.unload("tiny")["unloaded"] == [{"model": "tiny"}]
        with pytest.raises(moed.NotFoundError):
            admin.load(tmp_path / "missing")

        config.write_text(f"model = second={tiny}\n")
        assert admin.reload()["unloaded"] == [{"model": "first"}]
        assert [entry["name"] for entry in client.models()["models"]] == ["second"]
