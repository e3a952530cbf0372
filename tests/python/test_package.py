"""The manylinux wheel, built from the source distribution, as pip installs it far from the checkout."""

import os
import re
import subprocess
import sys
import sysconfig

import pytest

from support import CASES, ROOT

WITH_A_DAEMON = """
export MOED_SOCKET=sock
moed --model "$1" --device cpu --direct cpu & trap "kill $!; wait" EXIT
moectl wait
"""

CALL_A_LAYER = """
import numpy, moed, sys
assert moed.__file__.startswith(sys.prefix)
model = moed.connect().model()
assert model.layer(0, numpy.ones((2, 64), "float32")).std() > 0
assert model.client.stats()["requests_direct"] == 1
"""

GENERATE = """
import multiprocessing, sys

def generate():
    import torch, transformers
    model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32")
    print(hasattr(model, "moed"), model.generate(torch.tensor([[5, 9, 14]]), max_new_tokens=8, do_sample=False))

if __name__ == "__main__":
    multiprocessing.get_context("spawn").Process(target=generate).start()
"""

GLIBC = {"libc", "libdl", "libm", "libpthread", "librt"}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    flags = ["--to", home, "-Dcuda=disabled", "-Doptimization=0"]
    wheel = subprocess.check_output([ROOT / "scripts/wheel", *flags], env=environment(home), text=True).strip()
    assert "-py3-none-manylinux_" in wheel
    subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
    shell(home, 'pip install --quiet "$1"', wheel)
    return home


def environment(home):
    unset = ("LD_LIBRARY_PATH", "MOED_BUILD", "PYTHONPATH")
    kept = {name: value for name, value in os.environ.items() if name not in unset}
    return kept | {"PATH": f"{home}/env/bin:{os.environ['PATH']}"}


def shell(home, script, *arguments):
    words = ["bash", "-e", "-c", script, "bash", *arguments]
    return subprocess.check_output(words, cwd=home, env=environment(home), text=True)


def test_it_needs_no_library_but_glibc(home):
    listing = shell(home, "ldd env/lib/*/site-packages/moed/native/{bin/*,lib/lib*}")
    found = re.findall(r"(\S+?)\.so\S* => (\S+)", listing)
    assert len(found) > 20
    assert {name for name, path in found if not (home / path).resolve().is_relative_to(home / "env")} <= GLIBC


def test_it_calls_a_layer_directly(home):
    shell(home, WITH_A_DAEMON + 'python -c "$2"', CASES / "granitemoe/model", CALL_A_LAYER)


def test_only_moectl_exec_changes_a_program_even_one_that_drops_pythonpath(home):
    (site,) = home.glob("env/lib/python*/site-packages")
    (site / "with_torch.pth").write_text(sysconfig.get_path("platlib"))
    (home / "generate.py").write_text(GENERATE)
    script = 'python generate.py "$1"; moectl exec -- env -u PYTHONPATH python generate.py "$1"'
    plain, served = shell(home, WITH_A_DAEMON + script, CASES / "granitemoe/model").splitlines()[-2:]
    assert plain.startswith("False tensor") and served == plain.replace("False", "True")
