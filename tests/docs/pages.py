"""Reads the Markdown pages, and runs their examples as a reader would."""

import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from programs import BUILD, MOECTL, MOED, ROOT

FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)

# test_readme_model.py runs the README's blocks that start with these words.
START_THE_DAEMON = "export MOED_SOCKET=~/moed.sock\nMODEL="
RUN_PROGRAMS = "moectl exec -- vllm"  # Of this one it runs the last line. tests/vllm has the other programs.
RUN_LLAMA_CPP = "export MOED_SOCKET=~/moed.sock\nmoed "  # tests/llama/test_manual.py runs this one.


class Block(NamedTuple):
    language: str
    text: str


def blocks(page: str) -> list[Block]:
    return [Block(*found) for found in FENCED.findall((ROOT / page).read_text())]


def block(page: str, start: str) -> str:
    (text,) = (each.text for each in blocks(page) if each.text.startswith(start))
    return text


def paste(script: str, home: Path, **variables: str) -> str:
    """Runs a script in a shell that has this build's programs and package. Any daemon that it starts ends with it."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MOED_")} | variables
    environment |= {
        "HOME": str(home),
        "PATH": f"{Path(MOED).parent}:{Path(MOECTL).parent}:{environment['PATH']}",
        "MOED_BUILD": str(BUILD),
        "PYTHONPATH": str(ROOT / "client/python/src"),
        "PYTHONDONTWRITEBYTECODE": "1",
    }
    clean_up = "trap 'jobs -pr | xargs -r kill 2>/dev/null || true; wait' EXIT\n"
    done = subprocess.run(
        ["bash", "-e", "-c", clean_up + script], cwd=home, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout
