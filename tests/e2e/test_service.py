"""The daemon's contract with systemd: activation, notifications, the watchdog and the journal."""

import contextlib
import json
import os
import re
import signal
import socket as sockets
import subprocess
from pathlib import Path

import numpy as np
import pytest

from programs import MOECTL, MOED, STAND_IN, eventually, layer_output, run, save, serving, synth

X = np.ones((1, 64), "float32")
LOOK_SECONDS = 0.02


class Manager:
    """The end of $NOTIFY_SOCKET. Its queue is short, so a daemon with much to say waits for it to be read."""

    def __init__(self, path):
        self.socket = sockets.socket(sockets.AF_UNIX, sockets.SOCK_DGRAM)
        self.socket.bind(str(path))
        self.socket.settimeout(60)
        self.environment = {"NOTIFY_SOCKET": str(path)}
        self.seen = []

    def until(self, key):
        while True:
            self.seen.append(dict(line.split("=", 1) for line in self.socket.recv(4096).decode().splitlines()))
            if key in self.seen[-1]:
                return self.seen[-1]

    def drain(self):
        self.socket.setblocking(False)
        before = len(self.seen)
        with contextlib.suppress(BlockingIOError):
            self.until("nothing")
        self.socket.settimeout(60)
        return self.seen[before:]

    def drain_until(self, condition):
        eventually(lambda: (self.drain(), condition())[1])

    def output_of(self, *words):
        with subprocess.Popen(words, stdout=subprocess.PIPE) as process:
            self.drain_until(lambda: process.poll() is not None)
            return process.stdout.read()


@pytest.fixture
def manager(socket):
    it = Manager(socket.parent / "notify")
    with it.socket:
        yield it


@contextlib.contextmanager
def started(manager, *words, **environment):
    with subprocess.Popen(list(map(str, words)), env=os.environ | manager.environment | environment) as process:
        try:
            yield process
        finally:
            process.kill()


def test_progress_readiness_reloads_and_the_stop_are_told(manager, socket, model, tmp_path):
    config = tmp_path / "moed.conf"
    config.write_text(f"model = {model}\ndevice = cpu\n")
    with started(manager, MOED, "--config", config) as daemon:
        assert manager.until("READY") == {"READY": "1", "STATUS": "Serving tiny on cpu"}
        assert [message["STATUS"] for message in manager.seen[-4:-1]] == [
            f"Loading tiny: layer {i} of 3" for i in (1, 2, 3)
        ]
        assert all(int(message["EXTEND_TIMEOUT_USEC"]) >= 60e6 for message in manager.seen[:-1])
        layer_output(tmp_path, X)

        config.write_text("model = /no/such\n")
        daemon.send_signal(signal.SIGHUP)
        assert int(manager.until("RELOADING")["MONOTONIC_USEC"]) > 0
        assert re.match("Serving tiny on cpu; the last reload failed: .*/no/such", manager.until("READY")["STATUS"])

        daemon.terminate()
        assert int(manager.until("STOPPING")["EXTEND_TIMEOUT_USEC"]) > 10e6
        assert daemon.wait() == 0


def test_a_start_that_fails_is_never_ready(manager, socket):
    with started(manager, MOED, "--device", "cpu", "--model", "/no/such") as daemon:
        assert daemon.wait() == 1
    messages = manager.drain()
    assert "/no/such" in messages[-1]["STATUS"]
    assert not any("READY" in message for message in messages)


def test_a_stop_during_the_load_is_clean(manager, socket, tmp_path):
    long = synth(tmp_path / "long", "qwen3_moe:32,16,2,1", "--layers", 1000)
    with started(manager, MOED, "--device", "cpu", "--model", long) as daemon:
        manager.until("STATUS")
        daemon.terminate()
        manager.drain_until(lambda: daemon.poll() is not None)
        assert daemon.returncode == 0
    assert not any("READY" in message for message in manager.seen)
    assert not socket.exists()


@contextlib.contextmanager
def activated(manager, listening, names, *flags):
    """The first client starts the daemon."""
    words = [f"--listen={path}" for path in listening]
    words += [f"--setenv={name}" for name in os.environ.keys() & {"TSAN_OPTIONS", "UBSAN_OPTIONS"}]
    words += ["--setenv=NOTIFY_SOCKET", f"--fdname={names}", MOED, "--device", "cpu", *flags]
    with started(manager, "systemd-socket-activate", *words) as process:
        eventually(lambda: all(path.exists() for path in listening))
        yield process


@pytest.mark.parametrize("names", ["clients:admin", "admin:clients", "moed.socket"])
def test_activation(manager, socket, model, tmp_path, monkeypatch, names):
    admin = socket.parent / "operators" if "admin" in names else Path(f"{socket}.admin")
    listening = [admin if name == "admin" else socket for name in names.split(":")]
    monkeypatch.setenv("MOED_ADMIN_SOCKET", str(admin))
    with activated(manager, listening, names, "--model", model, "--layers", 0) as daemon:
        run(MOECTL, "wait")
        manager.until("READY")
        layer_output(tmp_path, X)
        run(MOECTL, "reload")
        assert "only the admin socket" in run(MOECTL, "--admin-socket", socket, "reload", status=1)
        daemon.terminate()
        assert daemon.wait() == 0
    assert all(path.exists() for path in listening)
    assert admin.exists() == ("admin" in names)


@pytest.mark.parametrize(("names", "text"), [("clients:admin", "SocketMode=0600"), ("a:b", "too many were passed")])
def test_sockets_that_are_wrong_are_refused(manager, socket, model, names, text):
    second = socket.parent / "second"
    with activated(manager, [socket, second], names, "--model", model) as daemon:
        second.chmod(0o666)
        eventually(lambda: run(MOECTL, "models", status=1) and daemon.poll() is not None)
        assert daemon.returncode == 1
    assert text in manager.drain()[-1]["STATUS"]


def watched(manager, model, device, *placement, **environment):
    flags = ["--device", device, "--model", model, *(placement or ["--layers", 0])]
    return started(manager, MOED, *flags, WATCHDOG_USEC=str(int(4e6 * LOOK_SECONDS)), **environment)


def test_the_watchdog_is_fed_while_the_engine_is_idle_or_busy(manager, socket, model):
    with watched(manager, model, "cpu"):
        for _ in range(3):
            manager.until("WATCHDOG")
        with subprocess.Popen([MOECTL, "bench", "--clients", "4", "--seconds", "600"], start_new_session=True) as bench:
            try:
                eventually(lambda: json.loads(manager.output_of(MOECTL, "stats", "--json"))["batches"])
                for _ in range(10):
                    manager.until("WATCHDOG")
            finally:
                os.killpg(bench.pid, signal.SIGKILL)


@pytest.mark.skipif(not STAND_IN, reason="this build has no CUDA")
@pytest.mark.parametrize(
    ("hang", "what"),
    [("cuLaunchKernelEx", "a batch"), ("cuMemHostRegister", "the opening"), ("cuMemHostUnregister", "the closing")],
)
def test_the_watchdog_starves_when_the_driver_hangs(manager, socket, model, tmp_path, capfd, hang, what):
    trigger, log = tmp_path / "trigger", ""

    def complaints():
        nonlocal log
        log += capfd.readouterr().err
        return log.count(f"not feeding the watchdog: {what}")

    save(tmp_path / "in", {"input": X})
    with watched(manager, model, "cuda", GPUSIM_HANG=hang, GPUSIM_HANG_IF=str(trigger), **STAND_IN):
        manager.until("WATCHDOG")
        trigger.touch()
        with started(manager, MOECTL, "run", "--layer", 0, tmp_path / "in", tmp_path / "out"):
            manager.drain_until(complaints)
            manager.drain()
            eventually(lambda: complaints() >= 10)
            run(MOECTL, "stats")
            assert manager.drain() == []


@pytest.mark.skipif(not STAND_IN, reason="this build has no CUDA")
def test_the_watchdog_starves_when_one_device_hangs_and_another_works(manager, socket, model, tmp_path, capfd):
    trigger, log = tmp_path / "trigger", ""
    hang = {"GPUSIM_DEVICES": "2", "GPUSIM_HANG": "cuLaunchKernelEx", "GPUSIM_HANG_IF": str(trigger)}

    def has_complained():
        nonlocal log
        log += capfd.readouterr().err
        return "not feeding the watchdog: a batch" in log

    def stats():
        return json.loads(run(MOECTL, "stats", "--json"))

    save(tmp_path / "stuck", {"input": X})
    with watched(manager, model, "cpu", "--place", "0=cuda:0,1=cuda:1", **hang, **STAND_IN):
        manager.until("WATCHDOG")
        trigger.touch()
        with started(manager, MOECTL, "run", "--layer", 1, tmp_path / "stuck", tmp_path / "never"):
            manager.drain_until(has_complained)
            manager.drain()
            for _ in range(10):
                run(MOECTL, "run", "--layer", 2, tmp_path / "stuck", tmp_path / "out")
            assert stats()["requests_completed"] == 10 and stats()["requests_running"] == 1
            assert manager.drain() == []


@pytest.mark.parametrize("journal", [True, False])
def test_the_journal_gets_levels(socket, model, tmp_path, journal):
    path = tmp_path / "log"
    with path.open("w") as log:
        status = path.stat()
        environment = os.environ | {"JOURNAL_STREAM": f"{status.st_dev}:{status.st_ino + (not journal)}"}
        with serving(socket, "--model", model, "--log-level", "debug", stderr=log, env=environment):
            run(MOECTL, "load", "/no/such", status=1)
    starts = ["<6>ready on", "<3>cannot load such", "<7>client 1 is moectl"]
    if not journal:
        starts = ["moed: ready on", "moed: error: cannot load such", "moed: debug: client 1 is moectl"]
    assert all(f"\n{start}" in path.read_text() for start in starts)


def test_a_quiet_level_hides_the_rest(socket):
    assert run(MOED, "--model", "/no/such", "--log-level", "warning", status=1).count("\n") == 1
