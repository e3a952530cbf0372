"""What `meson install` gives an operator: units, the example config, manual pages and completion."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

from programs import BUILD, MOECTL, MOED, ROOT, run, serving


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    run("meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", folder)
    return folder


def installed(stage, pattern):
    (path,) = stage.rglob(pattern)
    return path


def options_in(text):
    return set(re.findall(r"^  (--[a-z-]+)", text, re.MULTILINE))


@pytest.fixture
def units(stage, tmp_path):
    """They name the programs where they are."""
    folder = shutil.copytree(installed(stage, "moed.service").parent, tmp_path / "units")
    for path in folder.glob("*.service"):
        path.write_text(re.sub(r"^(Exec(?:Start|Reload)=)", rf"\1{stage}", path.read_text(), flags=re.MULTILINE))
    return folder


@pytest.mark.parametrize("instance", ["", "@3"])
def test_systemd_accepts_the_units_and_rates_them_well(units, instance):
    names = [
        units / name for name in (f"moed{instance}.service", f"moed{instance}.socket", f"moed-admin{instance}.socket")
    ]
    assert run("sh", "-c", 'systemd-analyze verify --man=no "$@" 2>&1', "sh", *names) == ""
    rating = run("systemd-analyze", "security", "--offline=true", names[0])
    assert float(re.search(r"Overall exposure level for \S+ ([\d.]+)", rating)[1]) <= 3.0
    assert "Service potentially has access to hardware devices" in rating and "char-nvidia*:rw" in rating


def test_the_debian_source_declares_what_the_build_needs():
    (declared,) = re.findall(r"^Build-Depends:(.*(?:\n .*)*)", (ROOT / "packaging/debian/control").read_text(), re.M)
    needed = run("bash", "-c", '. scripts/setup.sh; need_packages() { echo "$@"; }; need_build_packages', cwd=ROOT)
    assert set(needed.split()) - set(re.split(r"[\s,]+", declared)) == {"build-essential"}  # Debian implies it


def test_the_example_config_has_every_option_with_a_valid_value(stage, model, tmp_path):
    example = installed(stage, "share/moed/moed.conf")
    assert "no model" in run(MOED, "--check-config", "--config", example)
    lines = dict(re.findall(r"^#?([a-z-]+) = (.*)", example.read_text(), re.MULTILINE))
    for_files = run(MOED, "--help").split("Only on the command line")[0]
    assert {f"--{key}" for key in lines} == options_in(for_files)
    for key, default in re.findall(r"--([a-z-]+) .*\(default ([\w.]+)\)", for_files):
        assert lines[key] == ("cpu" if key == "direct" else default)

    del lines["adapter"], lines["socket-group"]
    (tmp_path / "placement").write_text('{"version": 1, "groups": 1, "layers": []}')
    lines |= {"model": model, "layers": 0, "placement": tmp_path / "placement"}
    for parallel, unfit in [("none", ("tensor-ranks", "placement")), ("expert", ("place", "gpu-memory"))]:
        chosen = {key: value for key, value in (lines | {"parallel": parallel}).items() if key not in unfit}
        (tmp_path / "all.conf").write_text("".join(f"{key} = {value}\n" for key, value in chosen.items()))
        run(MOED, "--check-config", "--config", tmp_path / "all.conf")


@pytest.mark.parametrize(("page", "words"), [("moed.8", [MOED, "--help"]), ("moectl.1", [MOECTL, "--help-all"])])
def test_the_manual_pages_have_every_option(stage, page, words):
    text = installed(stage, page).read_text().replace("\\-", "-")
    options = options_in(run(*words))
    assert len(options) > 20
    assert {option for option in options if f"\\fB{option}\\fR" not in text} == set()


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("moed --check", ["--check-config"]),
        ("moed --device c", ["cpu", "cuda"]),
        ("moed --model ''", []),
        ("moectl ''", None),
        ("moectl --socket s un", ["unload"]),
        ("moectl load --ad", ["--adapter", "--admin-socket"]),
        ("moectl unload ''", ["tiny", "\\$\\(x\\)"]),
        ("moectl run --buffers cuda", ["cuda-ipc", "cuda-vmm"]),
    ],
)
def test_completion(stage, socket, model, line, choices):
    name, *words = shlex.split(line)
    script = f"""
        . "$0"; COMP_WORDS=("$@"); COMP_CWORD=$(($# - 1))
        _{name} "$1" "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"; printf '%s\\n' "${{COMPREPLY[@]}}"
    """
    program = Path(MOED if name == "moed" else MOECTL)
    with serving(socket, "--model", model, "--model", f"$(x)={model}"):
        offered = run("bash", "-c", script, installed(stage, f"completions/{name}"), program, *words).split()
    assert offered == choices if choices is not None else {"doctor", "load", "top"} < set(offered)
