"""The pages' links resolve, and the reference lists what the programs offer."""

import re

import pytest

from pages import FENCED
from programs import MOECTL, MOED, ROOT, run

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("tests/*/*.md")])
REFERENCE = (ROOT / "docs/reference.md").read_text()


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """GitHub lowers a heading's case, drops its punctuation, and joins its words with hyphens."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!https?://)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_every_page_that_the_sources_name_exists():
    folders = [path.parent for path in ROOT.glob("*/meson.build")] + [ROOT / "scripts"]
    named = run("grep", "-rIhoE", r"\b(docs|doc/moed)/[a-z/-]+\.md", *folders).replace("doc/moed", "docs").split()
    assert {name for name in named if not (ROOT / name).exists()} == set()


def test_the_reference_has_every_option_of_moed_with_its_default():
    usage = run(MOED, "--help")
    listed = dict(re.findall(r"^\| `(--[a-z-]+)[^`]*` \|(.*?)\|", REFERENCE, re.MULTILINE))
    assert set(listed) == set(re.findall(r"^  (--[a-z-]+)", usage, re.MULTILINE)) != set()
    for option, default in re.findall(r"(--[a-z-]+) .*\(default ([\w.]+)\)", usage):
        assert listed[option].strip(" `") == default


def test_the_reference_has_every_command_of_moectl():
    commands = set(re.findall(r"^  ([a-z]+) ", run(MOECTL, "help"), re.MULTILINE))
    assert set(re.findall(r"^\| `moectl ([a-z]+)", REFERENCE, re.MULTILINE)) == commands != set()
