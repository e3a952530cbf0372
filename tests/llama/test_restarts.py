"""A server carries on through a restart or a reload of the daemon, but only with the same experts."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from hosting import completion, logits, server_command, stats
from llama_server import ready
from programs import MOECTL, eventually, run, serving


@pytest.fixture
def other(gguf):
    return gguf("granitemoe")


def assert_fails(server, cause):
    assert server.request("/completion", completion())[0] == 500
    assert cause in server.log()


@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_a_request_waits_for_a_restart(model, socket, stop):
    with serving(socket, "--model", model) as daemon, ready(server_command(model)) as server:
        expected = logits(server)
        getattr(daemon, stop)()
        daemon.wait()
        with ThreadPoolExecutor() as pool:
            answer = pool.submit(logits, server)
            eventually(lambda: "trying again" in server.log())
            with serving(socket, "--model", model):
                assert (answer.result() == expected).all()


def test_requests_fail_while_the_daemon_is_away_or_has_other_experts(model, other, socket, monkeypatch):
    monkeypatch.setenv("MOED_RECONNECT_TIMEOUT", "0.1")
    with serving(socket, "--model", f"m={model}") as daemon, ready(server_command(model)) as server:
        expected = logits(server)
        daemon.terminate()
        daemon.wait()
        assert_fails(server, str(socket))
        with serving(socket, "--model", f"m={other}"):
            assert_fails(server, "m: has other experts")
        with serving(socket, "--model", f"m={model}"):
            assert (logits(server) == expected).all()


def test_loads_and_unloads(model, other, socket):
    with serving(socket, "--model", f"m={model}"), ready(server_command(model)) as server:
        expected = logits(server)
        run(MOECTL, "load", f"m={model}")
        assert (logits(server) == expected).all()
        assert "trying again" not in server.log()

        run(MOECTL, "load", f"m={other}")
        assert_fails(server, "m: has other experts")
        run(MOECTL, "unload", "m")
        assert_fails(server, "the daemon has no model")
        run(MOECTL, "load", f"renamed={model}")
        assert (logits(server) == expected).all()


def test_a_reload_that_ends_the_handle(model, socket, tmp_path):
    config = tmp_path / "moed.conf"
    config.write_text(f"model = {model}\n")
    with serving(socket, "--config", config), ready(server_command(model)) as server:
        expected = logits(server)
        config.write_text(f"model = {model}\nactivations = exact\n")
        run(MOECTL, "reload")
        assert (logits(server) == expected).all()
        assert "trying again" in server.log()


def test_direct_calls_give_the_same_logits_and_follow_a_restart(model, socket, monkeypatch):
    monkeypatch.setenv("MOED_DIRECT", "always")
    with serving(socket, "--model", model) as daemon, ready(server_command(model, "-t", 2)) as server:
        expected = logits(server)
        daemon.terminate()
        daemon.wait()
        with serving(socket, "--model", model, "--direct", "cpu") as daemon:
            assert (logits(server) == expected).all()
            assert stats()["requests_direct"] == stats()["requests_completed"] > 0
            daemon.kill()
            daemon.wait()
            assert (logits(server) == expected).all()
