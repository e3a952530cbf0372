"""The examples that need no published model are taken from the pages themselves, and run or checked."""

import os
import re
import shlex
import sys

import pytest

from pages import RUN_LLAMA_CPP, RUN_PROGRAMS, START_THE_DAEMON, block, blocks, paste
from programs import BUILD, ROOT, run, serving, synth

# These start the README's other blocks. The tests below check what they can of them.
INSTALL = "sudo apt-get install"  # This needs root. tests/python/test_package.py runs pip on the same package.
SCRIPTS = "scripts/demo"  # These would build moed and run this very test. CI runs them.


def test_every_block_of_the_readme_is_run_or_has_a_reason_not_to_be():
    known = (RUN_LLAMA_CPP, START_THE_DAEMON, RUN_PROGRAMS, INSTALL, SCRIPTS)
    assert [each.text for each in blocks("README.md") if not each.text.startswith(known)] == []
    assert len(blocks("README.md")) == len(known)


def test_the_readme_installs_the_packages_that_the_build_needs(tmp_path):
    apt, venv, pip = block("README.md", INSTALL).replace("\\\n", "").splitlines()
    script = '. scripts/setup.sh; need_packages() { echo "$@"; }; need_build_packages'
    # pip brings its own Meson and Ninja, and makes no manual pages.
    needed = set(run("bash", "-c", script, cwd=ROOT).split()) - {"meson", "ninja-build", "help2man"}
    assert set(apt.removeprefix(INSTALL).split()) == needed | {"python3-venv"}

    assert paste(f"{venv}\ncommand -v pip", tmp_path).startswith(str(tmp_path))

    folder, extra = re.fullmatch(r"pip install '(.+)\[(.+)\]'", pip).groups()
    assert f"\n{extra} = [" in (ROOT / folder / "pyproject.toml").read_text()


def test_ci_runs_the_scripts_that_the_readme_names():
    for line in block("README.md", SCRIPTS).splitlines():
        (script,) = shlex.split(line, comments=True)
        assert os.access(ROOT / script, os.X_OK)
        caller = "tests/python/test_package.py" if script == "scripts/wheel" else ".ci/run"
        assert re.search(rf'(^|"){script}\b', (ROOT / caller).read_text(), re.MULTILINE)


def test_the_first_steps_work_and_print_what_the_page_shows(tmp_path):
    lines = [
        line for each in blocks("docs/first-steps.md") if each.language == "console" for line in each.text.split("\n")
    ]
    output = paste("\n".join(line.removeprefix("$ ") for line in lines if line.startswith("$ ")), tmp_path)
    shown = "\n".join(lines).replace("/home/you", str(tmp_path))
    assert output.split("\nload ")[0].splitlines() == [
        line for line in shown.split("\n\n$ export")[0].splitlines() if not line.startswith("$ ")
    ]
    assert "clients a batch" in output and "a token ran through demo" in output


@pytest.fixture
def daemon(tmp_path, monkeypatch):
    monkeypatch.setenv("MOED_SOCKET", str(tmp_path / "sock"))
    with serving(tmp_path / "sock", "--model", synth(tmp_path / "tiny", "tiny")):
        yield


def test_the_fragments_of_the_c_page_make_a_working_program(daemon, tmp_path):
    body = "\n".join(each.text for each in blocks("docs/c.md") if each.language == "c")
    (tmp_path / "page.c").write_text(
        "#include <moe.h>\n#include <poll.h>\n#include <stdio.h>\n"
        f"int main(void)\n{{\n{body}return 0;\nfail:\nfputs(err.message, stderr);\nreturn 1;\n}}\n"
    )
    flags = ["-Wall", "-Wextra", "-Werror", f"-I{ROOT}/client/include", f"-Wl,-rpath,{BUILD}/client"]
    if os.environ["SANITIZE"] != "none":
        flags.append(f"-fsanitize={os.environ['SANITIZE']}")
    run("cc", *flags, tmp_path / "page.c", f"-L{BUILD}/client", "-lmoe", "-o", tmp_path / "page")
    assert 0 < abs(float(run(tmp_path / "page"))) < 100


if os.environ["SANITIZE"] == "none":  # Python cannot load a library that was built with a sanitizer.

    def test_the_python_page_calls_a_layer(daemon):
        environment = os.environ | {"MOED_BUILD": str(BUILD), "PYTHONPATH": str(ROOT / "client/python/src")}
        output = run(sys.executable, "-B", "-c", block("docs/python.md", "import moed, numpy"), env=environment)
        assert output.startswith("(4, 64) ")
