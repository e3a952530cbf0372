"""The package as pip installs it, far from the checkout."""

import os
import subprocess
import sys

from support import ROOT

USE = """
import numpy, moed, subprocess, sys
assert moed.__file__.startswith(sys.prefix)
subprocess.run(["moectl", "synth", "--shape", "tiny", "tiny"], check=True)
with subprocess.Popen(["moed", "--model", "tiny", "--device", "cpu", "--direct", "cpu"]) as daemon:
    try:
        subprocess.run(["moectl", "wait"], check=True)
        assert moed.connect().model().layer(0, numpy.ones((2, 64), "float32")).std() > 0
        assert moed.connect().stats()["requests_direct"] == 1
    finally:
        daemon.terminate()
"""


def test_a_wheel_built_from_the_source_distribution_works(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name not in ("MOED_BUILD", "PYTHONPATH")}
    environment |= {
        "MOED_MESON_OPTIONS": "-Dcuda=disabled --optimization=0",
        "PATH": f"{tmp_path}/env/bin:{os.environ['PATH']}",
    }
    environment.pop("LD_LIBRARY_PATH", None)

    def run(*command):
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    run(sys.executable, "-m", "build", "--outdir", "dist", ROOT / "client/python")
    run(sys.executable, "-m", "venv", "env")
    run("pip", "install", "--quiet", *(tmp_path / "dist").glob("*.whl"))
    run("python", "-c", USE)
