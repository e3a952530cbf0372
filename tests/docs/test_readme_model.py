"""The README's commands, on the published model that they name. This downloads 3 GB unless the model is cached."""

import os
from pathlib import Path

from pages import RUN_PROGRAMS, START_THE_DAEMON, block, paste


def test_the_readme_generates_text_through_the_daemon(tmp_path):
    (tmp_path / "your_script.py").write_text(block("docs/python.md", "import transformers"))
    run_the_script = block("README.md", RUN_PROGRAMS).splitlines()[-1]
    output = paste(
        block("README.md", START_THE_DAEMON) + f"{run_the_script}\nmoectl stats\n",
        tmp_path,
        PATH=f"{Path(os.environ['TORCH_PYTHON']).parent}:{os.environ['PATH']}",
        XDG_CACHE_HOME=os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
    )
    assert "The capital of Japan is Tokyo" in output
    assert " 0 completed" not in output and " completed, 0 failed" in output
