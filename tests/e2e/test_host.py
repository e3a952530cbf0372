"""Starting on a host that lacks something: room for threads, a working GPU driver, or the GPU's device nodes."""

import json
import os
import re
import resource
import shlex
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest

from programs import BUILD, MOECTL, MOED, STAND_IN, run

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can change user or mount")


def log_of_start(*words, **options):
    """Stops the daemon if it gets ready. Gives its exit status and its log."""
    with subprocess.Popen(list(map(str, words)), stderr=subprocess.PIPE, text=True, **options) as daemon:
        log = ""
        for line in daemon.stderr:
            log += line
            if "ready on" in line:
                daemon.terminate()
    return daemon.returncode, log


@as_root
@pytest.mark.skipif(os.environ["SANITIZE"] != "none", reason="the sanitizers need threads of their own")
def test_a_start_with_too_few_threads_says_so_whichever_is_refused(model):
    user = 61000 + os.getpid() % 1000  # The limit counts all tasks of a user, so this one must have no others.
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        folder = Path(name)
        shutil.copy(MOED, folder)
        shutil.copytree(model, folder / "tiny")
        run("chmod", "-R", "a+rwX", folder)

        def start(limit, threads):
            flags = "--device", "cpu", "--model", folder / "tiny", "--socket", folder / "sock", "--threads", threads

            def restrict():
                resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                signal.alarm(60)  # A start that hangs ends the test with this signal.

            return log_of_start(folder / "moed", *flags, user=user, group=user, preexec_fn=restrict)

        status, log = start(40, 32)
        assert status == 1 and re.search(r"can start only \d of 31 threads for the CPU back end.*ulimit -u", log), log

        refusals = ""
        for limit in range(1, 40):
            status, log = start(limit, 3)
            if status == 0:
                break
            assert status == 1 and re.search("error: .*thread", log) and not (folder / "sock").exists(), log
            refusals += log
        assert "ready on" in log
        assert all(whose in refusals for whose in ("the CPU back end", "moed-engine", "libuv's pool"))


@pytest.fixture
def with_pci_bus(tmp_path):
    """Gives a folder that stands for the bus, and the words that run a command where it does."""
    if subprocess.run(["unshare", "--mount", "true"]).returncode or Path("/dev/nvidiactl").exists():
        pytest.skip("this needs mount namespaces, and a machine without a GPU")
    devices = tmp_path / "bus/pci/devices"
    devices.mkdir(parents=True)
    return devices, ["unshare", "--mount", "sh", "-ec", 'mount --bind "$0" /sys/bus; exec "$@"', tmp_path / "bus"]


@as_root
def test_a_gpu_whose_driver_does_not_work_gets_a_warning_and_a_cause(socket, model, with_pci_bus):
    devices, there = with_pci_bus
    env = os.environ | (STAND_IN or {}) | {"GPUSIM_FAIL": "cuInit:1:100"}
    env.pop("CUDA_VISIBLE_DEVICES", None)

    def start_and_examine():
        status, log = log_of_start(*there, MOED, "--device", "auto", "--model", model, env=env)
        assert status == 0 and "using cpu" in log
        report = subprocess.run([*there, MOECTL, "doctor", "--json"], capture_output=True, env=env).stdout
        return log, next(finding for finding in json.loads(report)["findings"] if finding["check"] == "driver")

    log, driver = start_and_examine()
    assert "not using a GPU" in log and "warning" not in log and driver["status"] == "ok"

    gpu = devices / "0000:3b:00.0"
    gpu.mkdir()
    (gpu / "vendor").write_text("0x10de\n")
    (gpu / "class").write_text("0x030200\n")
    for name, cause in [("nouveau", "has the kernel driver nouveau"), ("nvidia", "cannot open /dev/nvidiactl")]:
        (gpu / "driver").unlink(missing_ok=True)
        (gpu / "driver").symlink_to(f"../../drivers/{name}")
        log, driver = start_and_examine()
        assert re.search(f"warning: this machine has an NVIDIA GPU.*{cause}", log), log
        assert driver["status"] == "warning" and cause in driver["detail"]
    assert "warning" not in log_of_start(*there, MOED, "--device", "cpu", "--model", model, env=env)[1]


def test_the_unit_makes_every_device_node(tmp_path):
    unit = (BUILD / "systemd/moed.service").read_text()
    assert "\nDeviceAllow=char-nvidia* rwm\n" in unit  # The policy holds for ExecStartPre=+ too.
    stub = tmp_path / "nvidia-modprobe"
    stub.write_text('#!/bin/sh\necho "$*"\n')
    stub.chmod(0o700)

    def calls():
        lines = re.findall(r"^ExecStartPre=-\+(.*)", unit.replace("\\\n", " "), re.MULTILINE)
        moved = [re.sub("/(sys|proc)/", rf"{tmp_path}/\1/", line).replace("$$", "$") for line in lines]
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
        return "".join(run(*shlex.split(line), env=env) for line in moved).splitlines()

    assert calls() == []
    (tmp_path / "sys/module/nvidia").mkdir(parents=True)
    for address, minor in [("0000:3b:00.0", 2), ("0000:5e:00.0", 0)]:
        folder = tmp_path / "proc/driver/nvidia/gpus" / address
        folder.mkdir(parents=True)
        (folder / "information").write_text(f"Model: \t\t NVIDIA H100\nIRQ: \t\t 77\nDevice Minor: \t {minor}\n")
    assert calls() == ["-c 255 -c 2 -c 0", "-u -c 0"]
