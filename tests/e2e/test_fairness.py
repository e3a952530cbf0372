"""Clients that ask for too much, and what the others and the operator still get. The benchmark has the rates."""

import errno
import json
import os
import re
import resource
import signal
import socket as sockets
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from programs import MOECTL, eventually, layer_output, run, serving, synth
from raw_client import (
    DOCUMENT,
    ERROR,
    HELLO,
    ID,
    MODEL,
    OPEN_MODEL,
    QUERY_STATS,
    RESOURCE,
    SAMPLE,
    SUBSCRIBE_STATS,
    RawClient,
    new_memfd,
    refusal,
    submit,
    unpack,
)

X = np.ones((1, 64), "float32")


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """Its statistics take milliseconds to make, and its description is kilobytes long."""
    return synth(tmp_path_factory.mktemp("models") / "wide", "qwen3_moe:16,8,64,8", "--layers", 58)


@pytest.fixture
def clients(socket):
    with ExitStack() as stack:
        yield lambda n: [stack.enter_context(RawClient.greeted(socket)) for _ in range(n)]


@contextmanager
def paused(daemon):
    daemon.send_signal(signal.SIGSTOP)
    os.waitpid(daemon.pid, os.WUNTRACED)
    yield
    daemon.send_signal(signal.SIGCONT)


def statistics(reply):
    return json.loads(unpack(reply[DOCUMENT])[1])


def with_files(limit):
    """Root may pass any number of descriptors, unless it gives up these capabilities."""
    drop = ["setpriv", "--bounding-set=-sys_resource,-sys_admin"] if os.geteuid() == 0 else []
    return ["prlimit", f"--nofile={limit}", *drop]


def test_a_flood_of_commands_takes_short_turns(socket, model, clients):
    with serving(socket, "--model", model) as daemon:
        flooder, other = clients(2)
        with paused(daemon):
            flooder.say(submit(model=99, buffer=1, rows=1), times=100)
            other.say(QUERY_STATS)
        assert statistics(other.hear())["requests_failed"] <= 4
        assert [flooder.hear()[ID] for _ in range(100)] == list(range(2, 102))


def test_pollers_share_documents_that_are_never_out_of_date(socket, wide_model, clients):
    with serving(socket, "--model", wide_model):
        *pollers, worker = clients(9)
        for poller in pollers:
            poller.say(QUERY_STATS, times=32)
        for failed in 1, 2, 3:
            assert ERROR in worker.call(submit(model=99, buffer=1, rows=1))
            assert statistics(worker.call(QUERY_STATS))["requests_failed"] == failed
        documents = {poller.hear()[DOCUMENT] for _ in range(32) for poller in pollers}
        assert len(documents) < 8 * 32 / 2


def test_a_crowd_of_overdue_requests_all_fail_once(socket, model, clients):
    with serving(socket, "--model", model):
        crowd = clients(8)
        for client in crowd:
            handle = unpack(client.call(OPEN_MODEL)[MODEL])[1]
            client.call(new_memfd(1 << 28))
            client.say(submit(handle, buffer=1, rows=1 << 20, deadline_us=200_000), times=500)
        for client in crowd:
            ids = []
            while len(ids) < 500:
                if ERROR in (reply := client.hear()):
                    assert refusal(reply)[0] == errno.ETIME
                    ids.append(reply[ID])
            assert sorted(ids) == list(range(4, 504))


def test_unread_replies_have_a_limit_for_all_clients_together(socket, wide_model, clients):
    with serving(socket, "--model", wide_model, "--drain-timeout-ms", 100):
        stopped, *deaf = clients(81)
        stopped.say(OPEN_MODEL, times=100)
        for client in deaf:
            client.say(OPEN_MODEL, times=500)
        eventually(lambda: json.loads(run(MOECTL, "stats", "--json"))["clients"] <= 1 + 1 + 64)
        assert all(MODEL in stopped.hear() for _ in range(100))


def test_clients_that_never_read_their_descriptors_hold_one_each(socket, model, clients, tmp_path):
    with serving(socket, "--model", model, prefix=with_files(1024)):
        deaf = clients(16)
        for client in deaf:
            client.say(new_memfd(4096), times=270)
        eventually(lambda: json.loads(run(MOECTL, "stats", "--json"))["buffers"] >= 16)
        layer_output(tmp_path, X)
        eventually(lambda: json.loads(run(MOECTL, "stats", "--json"))["buffers"] == 16)
        assert all(RESOURCE in deaf[0].hear() for _ in range(270))


def test_a_descriptor_that_the_kernel_refuses_fails_only_its_command(socket, model, clients):
    """The kernel counts the unread descriptors of all of a user's processes together."""
    with serving(socket, "--model", model, prefix=with_files(200)):
        (client,) = clients(1)
        left, right = sockets.socketpair()
        with left, right, open(os.devnull) as file:
            sockets.send_fds(left, [b"x"], [file.fileno()] * 250)
            code, message = refusal(client.call(new_memfd(4096)))
            assert code == errno.ETOOMANYREFS and "limit on open files" in message
        assert RESOURCE in client.call(new_memfd(4096))


def test_clients_cannot_take_the_descriptors_that_an_operator_needs(socket, model, tmp_path):
    with serving(socket, "--model", model, prefix=with_files(128)), ExitStack() as stack:
        for _ in range(200):
            client = stack.enter_context(RawClient(socket))
            with suppress(BrokenPipeError):
                client.say(HELLO)
        code, message = refusal(client.hear())
        assert code == errno.EAGAIN and "no descriptors left for clients" in message
        run(MOECTL, "load", f"other={model}")
        stack.close()
        eventually(lambda: json.loads(run(MOECTL, "stats", "--json"))["clients"] == 1)
        layer_output(tmp_path, X, "--model", "other")


def test_an_operator_gets_in_when_no_descriptor_is_left(socket, model, clients, tmp_path):
    with (tmp_path / "log").open("w") as log, serving(socket, "--model", model, stderr=log) as daemon:
        (client,) = clients(1)
        eventually(lambda: statistics(client.call(QUERY_STATS))["clients"] == 1)
        used = {int(path.name) for path in Path(f"/proc/{daemon.pid}/fd").iterdir()}
        limits = resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, (min(set(range(1000)) - used), limits[1]))
        with RawClient(socket):
            eventually(lambda: "cannot accept a client" in (tmp_path / "log").read_text())
            with RawClient.greeted(f"{socket}.admin") as operator:
                assert DOCUMENT in operator.call(QUERY_STATS)
        resource.prlimit(daemon.pid, resource.RLIMIT_NOFILE, limits)


def test_subscribers_cannot_lock_others_out(socket, model, clients):
    with serving(socket, "--model", model), RawClient.greeted(f"{socket}.admin") as operator:
        *greedy, late = clients(33)
        for client in greedy:
            client.say(SUBSCRIBE_STATS, times=8)
        assert all(SAMPLE in client.hear() for client in greedy for _ in range(8))
        assert SAMPLE in late.call(SUBSCRIBE_STATS)
        assert "all clients together" in refusal(late.call(SUBSCRIBE_STATS))[1]
        assert all(SAMPLE in operator.call(SUBSCRIBE_STATS) for _ in range(8))


def test_the_default_quota_for_host_buffers_leaves_room_for_the_weights(socket, model, wide_model, clients):
    def quota_and_weights():
        quota = int(re.search(r"may have (\d+) bytes", refusal(client.call(new_memfd(1 << 60)))[1])[1])
        return quota, sum(use["bytes"] for use in statistics(client.call(QUERY_STATS))["memory"])

    with serving(socket, "--model", model):
        (client,) = clients(1)
        quota, weights = quota_and_weights()
        assert 0 < quota <= (os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") - weights) * 3 / 8
        for change in ("load", wide_model), ("unload", "wide"):
            run(MOECTL, *change)
            new_quota, new_weights = quota_and_weights()
            assert new_weights != weights
            assert new_quota - quota == pytest.approx((weights - new_weights) * 3 / 8, abs=2)
            quota, weights = new_quota, new_weights


@pytest.mark.parametrize("read_again", [False, True])
def test_a_blocked_log_holds_up_neither_serving_nor_stopping(socket, model, clients, tmp_path, read_again):
    with serving(socket, "--model", model, "--log-level", "debug", stderr=subprocess.PIPE) as daemon:
        (client,) = clients(1)
        for _ in range(30):
            client.say(submit(model=99, buffer=1, rows=1), times=100)
            assert all(ERROR in client.hear() for _ in range(100))
        layer_output(tmp_path, X)
        if read_again:
            assert any(re.search(rb"\d+ lines were dropped while the log was blocked", line) for line in daemon.stderr)
        daemon.terminate()
        assert daemon.wait(60) == 0


def test_warnings_that_clients_cause_are_limited(socket, model, tmp_path):
    with (tmp_path / "log").open("w") as log, serving(socket, "--model", model, stderr=log):
        for _ in range(300):
            with RawClient(socket) as client:
                assert refusal(client.call(QUERY_STATS))[0] == errno.EPROTO
    assert 20 <= (tmp_path / "log").read_text().count("dropping client") < 50
