"""The Prometheus endpoint."""

import json
import os
import re
import signal
import socket as sockets
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPConnection

import numpy as np
import pytest

from programs import MOECTL, MOED, eventually, layer_output, run, save, serving, synth
from raw_client import RawClient, new_memfd, submit


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("models") / "tiny", "tiny", "--layers", 2)


@pytest.fixture
def exporting(socket, capfd):
    @contextmanager
    def start(*flags):
        with serving(socket, "--metrics", 0, *flags) as daemon:
            start.daemon = daemon
            yield int(re.search(r"metrics on http://127\.0\.0\.1:(\d+)/metrics", capfd.readouterr().err)[1])
        assert daemon.returncode == 0

    return start


def fetch(port, path="/metrics", method="GET"):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    connection.request(method, path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def scrape(port):
    status, text = fetch(port)
    assert status == 200
    run("promtool", "check", "metrics", input=text)
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {name.removeprefix("moed_"): float(value) for name, value in samples}


def test_the_metrics_agree_with_the_statistics(model, exporting):
    with exporting("--model", model, "--recent-ms", 1000000) as port:
        assert scrape(port)["tokens_total"] == 0
        run(MOECTL, "bench", "--clients", 3, "--tokens", 2, "--seconds", 0.2)
        stats = json.loads(run(MOECTL, "stats", "--json"))
        metrics = scrape(port)

    assert metrics['requests_total{model="tiny",status="completed"}'] == stats["requests_completed"] > 0
    assert metrics["tokens_total"] == metrics["batch_tokens_sum"] == stats["tokens"]
    assert metrics["flop_total"] == pytest.approx(stats["tokens"] * 2 * (2 * 3 * 32 + 8) * 64)
    assert metrics["requests_waiting"] == metrics["requests_running"] == 0
    assert metrics['memory_bytes{device="cpu",kind="weights"}'] == stats["memory"][0]["bytes"]
    assert metrics[f'build_info{{version="{stats["version"]}",device="cpu",UUID=""}}'] == 1
    assert "clients" in metrics
    for key in "imbalance", "chance_imbalance", "load_balance_loss", "z_loss":
        assert metrics[f'layer_{key}{{model="tiny",layer="1"}}'] == pytest.approx(stats["models"][0]["layers"][1][key])
    for name in "batch_clients", *(f"{part}_duration_seconds" for part in ("request", "queue", "compute")):
        below = 0
        for bound, count in stats[name]["buckets"]:
            below += count
            assert metrics[f'{name}_bucket{{le="{bound:g}"}}'] == below
        assert metrics[f'{name}_bucket{{le="+Inf"}}'] == metrics[f"{name}_count"] == below
        assert metrics[f"{name}_sum"] == pytest.approx(stats[name]["sum"])


def test_requests_are_counted_by_how_they_end(model, exporting, tmp_path):
    with exporting("--model", model) as port:
        layer_output(tmp_path, np.ones((1, 64), "float32"))
        save(tmp_path / "in", {"input": np.ones((1, 64), "float32"), "expert_ids": np.full((1, 1), 99)})
        run(MOECTL, "run", "--layer", 0, tmp_path / "in", tmp_path / "out", status=1)
        counted = {name: value for name, value in scrape(port).items() if name.startswith("requests_total") and value}
    assert counted == {f'requests_total{{model="tiny",status="{status}"}}': 1 for status in ("completed", "invalid")}


def test_each_model_has_its_own_series(model, exporting, tmp_path):
    with exporting("--model", f"a={model}", "--model", f"b={model}") as port:
        for name, rows in ("a", 3), ("b", 5), ("b", 2):
            layer_output(tmp_path, np.ones((rows, 64), "float32"), "--model", name)
        run(MOECTL, "load", f"b={model}")
        metrics = scrape(port)
        run(MOECTL, "unload", "a")
        assert not [name for name in scrape(port) if 'model="a"' in name]

    assert metrics["ready"] == metrics['model_info{model="b",family="qwen3_moe"}'] == 1
    assert metrics["start_time_seconds"] == pytest.approx(time.time(), abs=600)
    assert [metrics[f'model_tokens_total{{model="{name}"}}'] for name in "ab"] == [3, 7]
    assert metrics['model_request_duration_seconds_bucket{model="b",le="+Inf"}'] == 2
    for total in "busy_seconds_total", "read_bytes_total", "flop_total", "batch_tokens_sum":
        assert sum(metrics[f'model_{total}{{model="{name}"}}'] for name in "ab") == pytest.approx(metrics[total])
    assert 2 * metrics['model_weight_bytes{model="a"}'] == metrics['memory_bytes{device="cpu",kind="weights"}']


def test_a_daemon_that_is_stopping_is_not_ready(model, exporting, socket):
    with exporting("--model", model, "--max-batch-tokens", 1, "--drain-timeout-ms", 60000) as port:
        with RawClient.greeted(socket) as client:
            client.call(new_memfd(2**22 * 256))
            client.say(submit(1, 1, 2**22))
            client.hear()
            exporting.daemon.terminate()
            eventually(lambda: scrape(port)["ready"] == 0)
        exporting.daemon.wait(60)


def test_a_name_cannot_break_a_format(model, exporting):
    name = os.fsdecode(b'a"}\\ 1\nb\x1b\xff\xc2\x9b\xc3\xa9')
    with exporting("--model", f"{name}={model}") as port:
        assert r'layer_imbalance{model="a\"}\\ 1?b????é",layer="0"}' in scrape(port)
        assert json.loads(run(MOECTL, "stats", "--json"))["models"][0]["name"] == 'a"}\\ 1?b????é'
        assert 'a"}\\ 1?b????é (qwen3_moe)' in run(MOECTL, "stats")


def test_bad_and_idle_scrapers_hold_up_nobody(model, exporting):
    with sockets.socket() as idle, exporting("--model", model) as port:
        idle.connect(("127.0.0.1", port))
        idle.sendall(b"GET /met")
        assert fetch(port, "/") == (404, "moed serves only /metrics\n")
        assert fetch(port, method="POST")[0] == 405
        assert fetch(port, method="HEAD") == (200, "")
        assert "throughput" in run(MOECTL, "bench", "--seconds", 0.01)


def test_scrapers_beyond_the_limit_wait_their_turn(model, exporting):
    with exporting("--model", model) as port:
        crowd = [sockets.create_connection(("127.0.0.1", port), timeout=60) for _ in range(100)]
        for scraper in crowd:
            scraper.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
        for scraper in crowd:
            with scraper, scraper.makefile("rb") as reply:
                assert b"moed_tokens_total 0\n" in reply.read()


def test_the_port_reopens_when_a_full_house_leaves_at_once(model, exporting):
    with exporting("--model", model) as port:
        crowd = [sockets.create_connection(("127.0.0.1", port), timeout=60) for _ in range(32)]
        time.sleep(0.2)
        exporting.daemon.send_signal(signal.SIGSTOP)
        for scraper in crowd:
            scraper.close()
        exporting.daemon.send_signal(signal.SIGCONT)
        assert fetch(port)[0] == 200


def test_scrapers_that_trickle_cannot_keep_the_port(model, exporting):
    with exporting("--model", model) as port, ExitStack() as stack, ThreadPoolExecutor() as pool:
        crowd = [stack.enter_context(sockets.create_connection(("127.0.0.1", port))) for _ in range(40)]
        answer = pool.submit(fetch, port)
        while not answer.done():
            for scraper in crowd:
                with suppress(ConnectionError):
                    scraper.send(b"G")
            time.sleep(0.1)
        assert answer.result()[0] == 200


def test_a_port_in_use_is_named(model, socket):
    with sockets.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        log = run(MOED, "--device", "cpu", "--model", model, "--metrics", port, status=1)
    assert f"--metrics on 127.0.0.1, port {port}: cannot listen: Address already in use" in log
    assert not list(socket.parent.iterdir())
