"""Who can reach the daemon, what they cannot do to it, and what moectl doctor says of it."""

import contextlib
import json
import os
import resource
import shutil
import socket as sockets
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

from programs import BUILD, MOECTL, MOED, STAND_IN, eventually, layer_output, run, save, serving

X = np.ones((1, 64), "float32")
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user or mount")


def findings(*flags, program=MOECTL, **options):
    done = subprocess.run([program, "doctor", "--json", *map(str, flags)], capture_output=True, **options)
    found = {finding["check"]: finding for finding in json.loads(done.stdout)["findings"]}
    assert done.returncode == any(finding["status"] == "problem" for finding in found.values())
    assert all((finding["status"] == "ok") != ("remedy" in finding) for finding in found.values())
    return found


@pytest.fixture
def public(model):
    """A folder with the programs and a model, for users who may not be able to reach the build."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        for file in (MOED, MOECTL, BUILD / "client/libmoe.so.0"):
            shutil.copy(file, folder)
        shutil.copytree(model, folder / "tiny")
        save(folder / "in", {"input": X})
        run("chmod", "-R", "a+rwX", folder)
        yield folder


def user(uid, *groups):
    return {"user": uid, "group": uid, "extra_groups": groups}


@as_root
def test_two_unprivileged_users_share_buffers_through_a_group(public, monkeypatch):
    monkeypatch.setenv("MOED_SOCKET", str(public / "sock"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(public))
    moectl, member, stranger = public / "moectl", user(60002, 60100), user(60003)
    words = [public / "moed", "--device", "cpu", "--model", public / "tiny", "--socket-group", "60100"]
    assert "a group that this user is not in" in run(*words, status=1, **stranger)
    with subprocess.Popen(words, **user(60001, 60100)) as daemon:
        try:
            run(moectl, "wait")
            run(moectl, "run", "--layer", 0, public / "in", public / "theirs", **member)
            run(moectl, "run", "--layer", 0, public / "in", public / "ours")
            assert (public / "theirs").read_bytes() == (public / "ours").read_bytes()
            assert "try sudo" in run(moectl, "unload", "tiny", status=1, **member)
            assert json.loads(run(moectl, "clients", "--json", **member))["complete"] is False
            assert "moectl doctor" in run(moectl, "models", status=1, **stranger)
            assert "--group-add 60100" in findings(program=moectl, **stranger)["socket"]["remedy"]
            assert "may not use it" in findings(program=moectl, **member)["admin socket"]["detail"]
        finally:
            daemon.terminate()


# A private /run holds the default sockets. The container sees only their client folder, mounted at /mnt.
IN_A_CONTAINER = """
set -e
mount -t tmpfs none /run
start() { "$MOED" --device cpu --model "$1" & daemon=$!; "$MOECTL" wait; }
start "$1"
trap 'kill $daemon' EXIT
mkfifo "$2/ready" "$2/go"
unshare --mount sh -ec '
    mount --bind /run/moed /mnt; mount -t tmpfs none /run; export MOED_SOCKET=/mnt/moed.sock
    "$MOECTL" run --layer 0 "$0/in" "$0/before"; echo >"$0/ready"; read _ <"$0/go"
    "$MOECTL" run --layer 0 "$0/in" "$0/after"; ls /mnt; ! "$MOECTL" unload tiny' "$2" &
container=$!
read _ <"$2/ready"
kill -"$3" $daemon; wait $daemon || true
start "$1"
echo >"$2/go"
wait $container
"$MOECTL" unload tiny
"""


@as_root
@pytest.mark.parametrize("how", ["TERM", "KILL"])
def test_a_container_keeps_working_across_a_restart_and_is_no_operator(model, tmp_path, monkeypatch, how):
    if subprocess.run(["unshare", "--mount", "true"]).returncode:
        pytest.skip("mount namespaces are not allowed here")
    monkeypatch.delenv("MOED_SOCKET", raising=False)
    save(tmp_path / "in", {"input": X})
    assert (
        run("unshare", "--mount", "sh", "-c", IN_A_CONTAINER, "sh", model, tmp_path, how)
        == "moed.sock\nunloaded tiny\n"
    )
    assert (tmp_path / "before").read_bytes() == (tmp_path / "after").read_bytes()


def test_of_daemons_that_start_at_once_only_one_gets_the_socket(socket, model):
    with sockets.socket(sockets.AF_UNIX) as stale:
        stale.bind(str(socket))
    daemons = [subprocess.Popen([MOED, "--device", "cpu", "--model", model]) for _ in range(6)]
    try:
        eventually(lambda: [daemon.poll() for daemon in daemons].count(1) == 5)
        run(MOECTL, "wait")
        run(MOECTL, "reload")
    finally:
        for daemon in daemons:
            daemon.terminate()
            daemon.wait()


def test_a_daemon_does_not_remove_its_successors_socket(socket, model):
    with serving(socket, "--model", model) as first:
        socket.unlink()
        with serving(socket, "--model", model, "--admin-socket", socket.parent / "other"):
            first.terminate()
            first.wait()
            run(MOECTL, "wait", "--timeout", 0)


def connected(path):
    peer = sockets.socket(sockets.AF_UNIX)
    peer.connect(str(path))
    return peer


def test_connections_are_limited_but_not_the_operators(socket, model, tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 5000:
        pytest.skip("this needs 5000 descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 65536), hard))
    with serving(socket, "--model", model), contextlib.ExitStack() as stack:
        peers = [stack.enter_context(connected(socket)) for _ in range(4096)]
        assert "limit of 4096 clients" in run(MOECTL, "wait", status=1)
        run(MOECTL, "stats")
        for peer in peers[:8]:
            peer.close()
        eventually(lambda: json.loads(run(MOECTL, "stats", "--json"))["clients"] < 4092)
        layer_output(tmp_path, X)


@pytest.mark.parametrize("announced", [1, 0])
def test_a_descriptor_whose_close_would_linger_holds_up_nobody(socket, model, tmp_path, announced):
    with serving(socket, "--model", model) as daemon, sockets.create_server(("127.0.0.1", 0)) as deaf:
        with sockets.create_connection(deaf.getsockname()) as lingering, connected(socket) as peer:
            lingering.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                while True:
                    lingering.send(bytes(1 << 20))
            lingering.setsockopt(sockets.SOL_SOCKET, sockets.SO_LINGER, struct.pack("ii", 1, 1000))
            run("kill", "-STOP", daemon.pid)
            sockets.send_fds(peer, [struct.pack("<II", 0, announced)], [lingering.fileno()])
            lingering.close()
            run("kill", "-CONT", daemon.pid)
            assert peer.recv(1000)
        layer_output(tmp_path, X)


def test_the_doctor_finds_a_healthy_daemon_healthy(socket, model):
    with serving(socket, "--model", model):
        found = findings()
        assert run(MOECTL, "doctor").startswith("ok       versions")
    assert {found[check]["status"] for check in ("socket", "admin socket", "daemon", "host buffers")} == {"ok"}


def test_the_doctor_gives_a_remedy_for_each_fault_of_the_sockets(socket, model):
    assert "systemctl enable --now moed" in findings()["socket"]["remedy"]
    socket.mkdir()
    assert "mount the socket's folder" in findings()["socket"]["remedy"]
    socket.rmdir()
    with serving(socket, "--config", os.devnull) as daemon:
        assert "moectl load" in findings()["models"]["remedy"]
        socket.chmod(0o666)
        Path(f"{socket}.admin").chmod(0o666)
        found = findings()
        assert (found["socket"]["status"], found["admin socket"]["status"]) == ("warning", "problem")
        daemon.kill()
    assert "restart the daemon" in findings()["daemon"]["remedy"]


@pytest.mark.skipif(not STAND_IN, reason="this build has no CUDA")
def test_the_doctor_tries_each_way_of_sharing_a_gpu(socket, model):
    environment = os.environ | STAND_IN
    ways = ["host buffers", "CUDA VMM", "CUDA IPC", "CUDA events"]

    def working(**knobs):
        found = findings(env=environment | knobs)
        return [way for way in ways if found[way]["status"] == "ok"], found

    with serving(socket, "--model", model, "--device", "cuda", env=environment):
        good, found = working()
        assert good == ways and "the daemon's" in found["cuda:0"]["detail"]
        good, found = working(GPUSIM_UUID="5")
        assert good == ways[:1] and "CUDA_VISIBLE_DEVICES" in found["CUDA IPC"]["detail"]
        assert working(GPUSIM_FAIL="cuInit:1:803")[1]["driver"]["status"] == "warning"
    with serving(socket, "--model", model, "--device", "cuda", "--no-cuda-ipc", env=environment):
        assert working()[0] == ways[:2]
