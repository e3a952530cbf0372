"""The commands that the README and the manual give for llama.cpp."""

import os

import pytest

from hosting import LLAMA_BIN
from pages import RUN_LLAMA_CPP, block, paste

# llama-server warms up with a few tokens, and `kill -0` ends the script if it has exited.
UNTIL_SERVED = """until moectl stats --json | grep '"requests_completed": *[1-9]'; do kill -0 $!; sleep 0.1; done"""


@pytest.mark.parametrize("page", ["README.md", "docs/llama-cpp.md"])
def test_three_commands_start_a_server_that_uses_the_daemon(model, tmp_path, page):
    (tmp_path / "model.gguf").symlink_to(model)
    script = f"{block(page, RUN_LLAMA_CPP).rstrip()} 2>log &\n{UNTIL_SERVED}"
    paste(script, tmp_path, PATH=f"{LLAMA_BIN}:{os.environ['PATH']}", LLAMA_ARG_HOST=str(tmp_path / "http.sock"))
    assert "moed runs the experts of 2 layers, as its model model" in (tmp_path / "log").read_text()
