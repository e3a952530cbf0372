"""skips.py must see each way in which a test is skipped."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def report(tmp_path, results, *flags):
    log = tmp_path / "testlog.json"
    log.write_text("".join(json.dumps(result) + "\n" for result in results))
    return subprocess.run([sys.executable, HERE / "skips.py", *flags, log], capture_output=True, text=True)


@pytest.fixture
def pytest_output(tmp_path):
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "def test_runs(): pass\n"
        "@pytest.mark.parametrize('n', [1, 2])\n"
        "def test_needs_root(n): pytest.skip('only root can')\n"
    )
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-c", HERE.parent / "pytest.ini"]
    return subprocess.run([*command, tmp_path], capture_output=True, text=True, check=True).stdout


def test_skips_are_counted_and_can_be_forbidden(tmp_path, pytest_output):
    results = [
        {"name": "moed:cpu / commands", "result": "OK", "stdout": pytest_output},
        {"name": "moed:cpu / mpi", "result": "SKIP", "stdout": "the build has no MPI\n"},
    ]
    shown = report(tmp_path, results)
    assert shown.returncode == 0
    assert "Check: 3\n" in shown.stdout
    assert "only root can" in shown.stdout and "mpi: the build has no MPI" in shown.stdout
    for result in results:
        assert "did not run" in report(tmp_path, [result], "--forbid").stderr


def test_a_processor_may_lack_an_instruction_set(tmp_path):
    shown = report(tmp_path, [{"name": "moed:cpu / backend avx512", "result": "SKIP", "stdout": ""}], "--forbid")
    assert shown.returncode == 0 and "Check: 1\n" in shown.stdout


def test_a_run_without_tests_fails(tmp_path):
    shown = report(tmp_path, [])
    assert shown.returncode == 1 and "No test ran" in shown.stderr
