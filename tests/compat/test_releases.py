"""This build against the fixtures of every release, which record.py made with that release's programs."""

import json
import os
import re
from pathlib import Path

import pytest

import wire
from surface import SURFACES, Build, run

HERE = Path(__file__).resolve().parent
BUILD = Build(*(Path(os.environ[name]) for name in ("MOED", "MOECTL", "LIBMOE")), HERE.parents[1])
RELEASES = sorted(path.parent for path in HERE.glob("*/wire.txt"))
assert RELEASES

# These may differ from run to run, or from release to release, but must be there.
FREE_FIELDS = {"queue_ns", "compute_ns", "daemon_version", "message", "json", "weight_bytes"}


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.mark.parametrize("name", SURFACES)
def test_nothing_released_is_lost(release, name):
    released = set((release / f"{name}.txt").read_text().splitlines())
    assert len(released) > 30
    assert sorted(released - set(SURFACES[name](BUILD))) == []


def test_a_released_symbol_node_gains_nothing(release):
    released = set((release / "symbols.txt").read_text().splitlines())
    nodes = {symbol.partition("@")[2] for symbol in released}
    assert {symbol for symbol in SURFACES["symbols"](BUILD) if symbol.partition("@")[2] in nodes} == released


def without_free_fields(message):
    if not isinstance(message, dict):
        return message
    return {name: None if name in FREE_FIELDS else [*map(without_free_fields, v)] for name, v in message.items()}


def test_released_commands_get_the_released_replies(release):
    schema = wire.read_schema(release / "schema.txt")

    def meaning(frames):
        replies = [
            (without_free_fields(wire.decode(schema, "Reply", frame[wire.HEADER.size :])), frame[4:8])
            for frame in frames
        ]
        return sorted(replies, key=lambda reply: reply[0]["id"])

    with BUILD.serving() as path:
        for frames in wire.read_recording(release / "wire.txt"):
            got = []
            with wire.connect(Path(f"{path}.admin")) as daemon:
                for way, frame in frames:
                    wire.send(daemon, frame) if way == ">" else got.append(wire.receive(daemon))
            assert meaning(got) == meaning(frame for way, frame in frames if way == "<")


def test_moectl_understands_a_released_daemon(release, tmp_path):
    with wire.recorded_daemon(tmp_path / "sock", release):
        moectl = BUILD.moectl, "--socket", tmp_path / "sock"
        assert json.loads(run(*moectl, "features", "--json"))["version"] == release.name
        assert "m (qwen2_moe)" in run(*moectl, "models")


@pytest.mark.parametrize("name", ["moed.conf", "ranks.conf"])
def test_released_config_and_placement_files_are_accepted(release, name):
    assert "no problem found" in BUILD.check_config(release / name)


def test_the_version_is_the_same_everywhere():
    version = run(BUILD.moed, "--version").split()[1]
    major, minor, patch = map(int, version.split("."))
    assert run(BUILD.moectl, "--version").split()[1] == version
    assert re.findall(r"^## (\S+)", (BUILD.source / "CHANGELOG.md").read_text(), re.MULTILINE)[0] == version

    check = f"""#include <moe.h>
    #if MOE_VERSION_MAJOR == {major} && MOE_VERSION_MINOR == {minor} && MOE_VERSION_PATCH == {patch}
    #if MOE_VERSION_AT_LEAST({major}, {minor}, {patch}) && !MOE_VERSION_AT_LEAST({major}, {minor}, {patch + 1})
    MOE_VERSION
    #endif
    #endif"""
    assert run("cc", "-E", "-P", "-I", BUILD.source / "client/include", "-", input=check).split()[-1] == f'"{version}"'

    with BUILD.serving() as path:
        moectl = BUILD.moectl, "--socket", path, "features"
        assert json.loads(run(*moectl, "--json")) == {
            "version": version,
            "features": ["reasons", "identity", "experts_info", "mailbox", "uploads", "expert_counts"],
        }
        assert re.search(r"^cuda_ipc +no .*^identity +yes ", run(*moectl), re.MULTILINE | re.DOTALL)
