"""Jobs under Open MPI's mpirun, on this host and over TCP between network namespaces of the tests' own."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

from programs import MOECTL, MOED, ROOT, STAND_IN, eventually, layer_output, load, relative, run, save, serving, synth

MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--mca", "pml", "ob1"]
HERE = [*MPIRUN, "--mca", "btl", "self,vader"]
X = np.random.default_rng(0).standard_normal((600, 64)).astype("float32")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return synth(tmp_path_factory.mktemp("models") / "m", "qwen2_moe:64,32,16,2", "--layers", 2)


@pytest.fixture(autouse=True)
def socket(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MOED_SOCKET", str(tmp_path_factory.mktemp("s") / "sock"))
    return Path(os.environ["MOED_SOCKET"])


def ranks(n, *flags, program=MOED):
    return ["-n", n, program, "--device", "cpu", "--parallel", "expert", *flags]


@contextmanager
def job(folder, *words, **options):
    """Gives mpirun once it serves. Its output is in the folder's `log`."""
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(list(map(str, words)), stdin=subprocess.DEVNULL, stdout=log, stderr=log, **options)
    try:
        eventually(lambda: process.poll() is not None or "ready on" in (folder / "log").read_text())
        assert process.poll() is None, (folder / "log").read_text()
        yield process
    finally:
        try:
            if process.poll() is None:
                os.kill(pids(process)[0], signal.SIGTERM)
            process.wait(60)
        finally:
            for pid in [*descendants(process.pid), process.pid] if process.poll() is None else []:
                os.kill(pid, signal.SIGKILL)


def descendants(pid):
    lists = [task.joinpath("children").read_text() for task in Path(f"/proc/{pid}/task").iterdir()]
    return [p for child in " ".join(lists).split() for p in (int(child), *descendants(child))]


def pids(process):
    """By rank."""
    found = {
        pid: re.search(rb"\0OMPI_COMM_WORLD_RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes())
        for pid in descendants(process.pid)
    }
    return {int(match[1]): pid for pid, match in found.items() if match}


def stats():
    return json.loads(run(MOECTL, "stats", "--json"))


@pytest.mark.parametrize(
    ("device", "n", "mode", "cases"),
    [
        ("cpu", 3, "expert", "deepseek_v4|gemma4|lora_fused_gpt_oss|nemotron_h_latent"),
        ("cpu", 2, "tensor", "awq|desc_act|lora_per_expert|^mxfp4"),
        *[("cuda", 2, "tensor", "lora_fused_gpt_oss")] * bool(STAND_IN),
    ],
)
def test_conformance(device, n, mode, cases):
    flags = (
        "--device",
        device,
        "--only",
        cases,
        "--launcher",
        " ".join([*HERE, "-n", str(n)]),
        "--buffers",
        "cuda-ipc" if device == "cuda" else "host",
    )
    run(
        sys.executable,
        "-B",
        ROOT / "tests/conformance/check.py",
        *flags,
        "--",
        "--parallel",
        mode,
        env=os.environ | (STAND_IN or {}),
    )


@pytest.mark.parametrize(("mode", "activations"), [("expert", "auto"), ("tensor", "auto"), ("tensor", "exact")])
def test_a_gguf_is_split(socket, tmp_path, mode, activations):
    synth(tmp_path / "gguf/m.gguf", "qwen2_moe:256,768,4,2", "--format", "Q4_K_M")
    flags, x = ("--model", tmp_path / "gguf", "--activations", activations), X.reshape(-1, 256)[:20]
    with serving(socket, *flags):
        alone = layer_output(tmp_path, x)
    with job(tmp_path, *HERE, *ranks(2, *flags, "--parallel", mode)):
        assert relative(layer_output(tmp_path, x), alone) < 1e-5


def test_clients_notice_nothing_and_operators_see_each_rank(socket, model, tmp_path):
    with serving(socket, "--model", model):
        want, alone = layer_output(tmp_path, X), stats()
    assert alone["ranks"] == []
    with job(tmp_path, *HERE, *ranks(4, "--tensor-ranks", 2, "--model", model, "--metrics", 0)) as process:
        assert relative(layer_output(tmp_path, X), want) < 1e-5
        now = stats()
        counts = now["models"][0]["layers"][0]["expert_counts"]
        assert counts == alone["models"][0]["layers"][0]["expert_counts"]
        assert [(rank["group"], rank["slots"]) for rank in now["ranks"]] == [
            (g, sum(counts[8 * g : 8 * g + 8])) for g in (0, 0, 1, 1)
        ]
        assert sum(rank["weight_bytes"] for rank in now["ranks"]) == now["memory"][0]["bytes"]
        assert "load / mean" in run(MOECTL, "stats") and "--parallel" in run(MOECTL, "tune", status=1)
        assert "uploads" not in json.loads(run(MOECTL, "features", "--json"))["features"]

        url = re.search(r"http://127\.0\.0\.1:\d+/metrics", (tmp_path / "log").read_text())[0]
        page = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url).read().decode()
        assert re.search(r'moed_rank_slots_total\{rank="3",.*\} (\d+)', page)[1] == str(now["ranks"][3]["slots"])
        run("promtool", "check", "metrics", input=page)

        os.kill(pids(process)[2], signal.SIGTERM)  # only rank 0 heeds it
        layer_output(tmp_path, X)
    assert process.returncode == 0


def test_each_rank_takes_the_gpu_of_its_place_on_the_host(model, tmp_path):
    if not STAND_IN:
        pytest.skip("the build has no CUDA")
    env = os.environ | STAND_IN | {"GPUSIM_DEVICES": "2"}
    with job(tmp_path, *HERE, *ranks(3, "--device", "auto", "--config", "/dev/null"), env=env):
        assert [rank["device"] for rank in stats()["ranks"]] == ["cuda:0", "cuda:1", "cuda:0"]


def test_a_load_is_all_or_nothing_and_needs_the_same_files_everywhere(model, tmp_path):
    for name, seed in (("a", 1), ("b", 2)):
        (tmp_path / name).mkdir()
        synth(tmp_path / name / "other", "tiny", "--seed", seed)
    (tmp_path / "conf").write_text(f"model = {model}\n")
    here, there = (["--wdir", tmp_path / name] for name in "ab")
    words = *HERE, *here, *ranks(1, "--model", "other"), ":", *there, *ranks(1, "--model", "other")
    assert re.search("rank 1 on .*other does not hold the same weights", run(*words, status=1))

    words = *HERE, *here, *ranks(1, "--model", model), ":", *there, *ranks(1, "--model", model)
    with job(tmp_path, *words):
        before, want = stats()["ranks"], layer_output(tmp_path, X)
        assert "rank 1 on" in run(MOECTL, "load", "m=/proc/self/cwd/other", status=1)
        assert [rank["weight_bytes"] for rank in stats()["ranks"]] == [rank["weight_bytes"] for rank in before]
        assert np.array_equal(layer_output(tmp_path, X), want)

        run(MOECTL, "load", f"m={tmp_path}/a/other")
        run(MOECTL, "load", "--adapter", synth(tmp_path / "lora", "tiny", "--lora", 2))
        run(MOECTL, "unload", "m")
        assert [rank["weight_bytes"] for rank in stats()["ranks"]] == [0, 0]


def test_jobs_that_cannot_start_say_why(model, tmp_path):
    shutil.copy(Path(MOED).with_name("moed-mpi.so"), tmp_path)
    other = Path(shutil.copy(MOED, tmp_path))
    other.write_bytes(other.read_bytes() + b"\0")
    flags = "--model", model
    assert "another build" in run(*HERE, *ranks(1, *flags), ":", *ranks(1, *flags, program=other), status=1)
    assert re.search(
        "rank 1 on .*(driver|CUDA|GPU)",
        run(
            *HERE,
            *ranks(1, *flags),
            ":",
            *ranks(1, *flags, "--device", "cuda"),
            status=1,
            env=os.environ | {"GPUSIM_DEVICES": "0", "CUDA_VISIBLE_DEVICES": ""},
        ),
    )
    assert "3 ranks do not form groups of 2" in run(*HERE, *ranks(3, *flags, "--tensor-ranks", 2), status=1)

    (tmp_path / "moed-mpi.so").unlink()
    assert "built without MPI" in run(other, "--parallel", "expert", *flags, status=1)
    assert "libmpi" not in run("ldd", MOED)


@pytest.mark.parametrize(("variable", "remedy"), [("PMI_SIZE", "built with"), ("SLURM_STEP_NUM_TASKS", "--mpi=pmix")])
def test_a_rank_that_another_launcher_started_does_not_serve_alone(socket, model, variable, remedy):
    env = os.environ | {variable: "2", "OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self"}
    message = run(MOED, "--device", "cpu", "--parallel", "expert", "--model", model, status=1, env=env)
    assert f"the launcher started 2 ranks, as {variable} says" in message and remedy in message


def test_the_example_unit_stops_a_job_of_one_rank_or_more_through_rank_0(socket, model, tmp_path):
    command = re.search("^ExecStop=(.*)", (ROOT / "docs/scaling.md").read_text(), re.MULTILINE)[1]
    words = shlex.split(command.replace("$$", "$").replace("/run/moed/moed.sock", str(socket)))
    for n in (1, 2):
        in_a_step_of_slurm = os.environ | {"SLURM_STEP_NUM_TASKS": "8"}
        with job(tmp_path, *HERE, *ranks(n, "--model", model), env=in_a_step_of_slurm) as process:
            with subprocess.Popen(words, env=os.environ | {"MAINPID": str(process.pid)}) as stop:
                assert process.wait(60) == 0
            assert stop.returncode == 0 and not socket.exists()


def test_a_placement_evens_the_ranks_out(model, tmp_path):
    random = np.random.default_rng(1)
    popularity = 1 / np.arange(1, 17)
    ids = np.array([random.choice(16, 2, replace=False, p=popularity / popularity.sum()) for _ in X], "int32")
    save(tmp_path / "in", {"input": X, "expert_ids": ids})

    def busiest_over_mean():
        run(MOECTL, "run", "--layer", 1, tmp_path / "in", tmp_path / "out")
        slots = [rank["slots"] for rank in stats()["ranks"]]
        return max(slots) / np.mean(slots), load(tmp_path / "out")["output"]

    with job(tmp_path, *HERE, *ranks(3, "--model", model)):
        uneven, want = busiest_over_mean()
        (tmp_path / "placement").write_text(run(MOECTL, "placement"))
    with job(tmp_path, *HERE, *ranks(3, "--model", model, "--placement", tmp_path / "placement")):
        even, got = busiest_over_mean()
    assert uneven > 2 and even < 1.1 and relative(got, want) < 1e-5
    assert "it is for 3 groups of ranks, and this job has 2" in run(
        *HERE, *ranks(2, "--model", model, "--placement", tmp_path / "placement"), status=1
    )


# ---- Over TCP ----


@pytest.fixture
def hosts(tmp_path):
    """Gives the words that start a job on two hosts, and those that run a command on the second."""
    if subprocess.run(["unshare", "--net", "--uts", "true"], capture_output=True).returncode:
        pytest.skip("this user may not make network namespaces")
    with ExitStack() as stack:
        holders = []
        for name in ("first", "second"):
            words = ["unshare", "--net", "--uts", "sh", "-c", f"hostname {name}; echo; read _"]
            holders.append(stack.enter_context(subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)))
            holders[-1].stdout.readline()
        first, second = (["nsenter", "--net", "--uts", "--target", str(holder.pid)] for holder in holders)
        if subprocess.run(
            [*first, *f"ip link add name wire type veth peer name wire netns {holders[1].pid}".split()]
        ).returncode:
            pytest.skip("this kernel has no veth devices")
        for n, host in enumerate((first, second), 1):
            run(
                *host,
                "ip",
                "-batch",
                "-",
                input=f"address add 192.0.2.{n}/24 dev wire\nlink set wire up\nlink set lo up\n",
            )
        agent = tmp_path / "agent"
        agent.write_text(f'#!/bin/sh\nshift\nexec {" ".join(second)} sh -c "$*"\n')
        agent.chmod(0o700)
        settings = {"btl": "self,tcp", "plm_rsh_agent": agent, "orte_leave_session_attached": 1}
        yield (
            [
                *first,
                *MPIRUN,
                *(w for item in settings.items() for w in ("--mca", *item)),
                "--host",
                "192.0.2.1,192.0.2.2:2",
            ],
            second,
        )


@pytest.mark.parametrize("busy", [True, False])
@pytest.mark.parametrize("mishap", ["kill", "cut"])
def test_a_lost_rank_ends_the_job_and_every_client_hears(socket, model, tmp_path, hosts, mishap, busy):
    mpirun, second = hosts
    with serving(socket, "--model", model):
        want = layer_output(tmp_path, X)
    with (
        job(tmp_path, *mpirun, *ranks(3, "--model", model, "--rank-timeout-ms", 2000)) as process,
        ExitStack() as stack,
    ):
        assert [rank["host"] for rank in stats()["ranks"]] == ["first", "second", "second"]
        assert relative(layer_output(tmp_path, X), want) < 1e-5
        words = [MOECTL, "bench", "--clients", "1", "--seconds", "60"]
        clients = [
            stack.enter_context(subprocess.Popen(words, stderr=subprocess.PIPE, text=True)) for _ in range(2 * busy)
        ]
        eventually(lambda: not busy or stats()["requests_completed"] > 50)

        all_ranks, start = pids(process), time.monotonic()
        if mishap == "kill":
            os.kill(all_ranks[2], signal.SIGKILL)
        else:
            run(*second, "ip", "link", "set", "wire", "down")
        for client in clients:
            message = client.communicate()[1]
            assert client.returncode == 1 and (mishap == "kill" or "has been silent for 2.0 s" in message), message
        assert time.monotonic() - start < 30  # and so not for want of more requests
        eventually(lambda: not any(Path(f"/proc/{pid}/cwd").exists() for pid in all_ranks.values()))
        run(*second, "ip", "link", "set", "wire", "up")  # mpirun itself would wait for TCP to give up
        assert process.wait(60) != 0
