"""The README's two commands, on the published model that they name. This downloads 3 GB unless the model is cached."""

import os
from pathlib import Path

from pages import LOAD_THE_MODEL, START_THE_DAEMON, block, paste


def test_the_readme_generates_text_through_the_daemon(tmp_path):
    (tmp_path / "pasted.py").write_text(block("README.md", LOAD_THE_MODEL))
    output = paste(
        block("README.md", START_THE_DAEMON) + "python pasted.py\nmoectl stats\n",
        tmp_path,
        PATH=f"{Path(os.environ['TORCH_PYTHON']).parent}:{os.environ['PATH']}",
        XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    )
    assert "The capital of Japan is Tokyo" in output
    assert " 0 completed" not in output and " completed, 0 failed" in output
