"""Where libmoe, moed and moectl are, and the commands that start the last two."""

import os
import signal
import sys
from pathlib import Path
from typing import NoReturn

# Each file's place in the wheel, and in a Meson build folder.
_PLACES = {
    "libmoe": ("lib/libmoe.so.0", "client/libmoe.so"),
    "moectl": ("bin/moectl", "client/moectl"),
    "moed": ("bin/moed", "daemon/moed"),
    "sitecustomize": ("lib/moed-startup/sitecustomize.py", "client/moed-startup/sitecustomize.py"),
}


def path_of(name: str) -> Path:
    installed, built = _PLACES[name]
    build = os.environ.get("MOED_BUILD")
    path = Path(build, built) if build else Path(__file__).parent / "native" / installed
    if not path.exists():
        raise ImportError(f"{path} is missing. Install moed with pip, or set MOED_BUILD to a finished build folder")
    return path


def _become(name: str) -> NoReturn:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execv(path_of(name), [name, *sys.argv[1:]])


def moed() -> NoReturn:
    _become("moed")


def moectl() -> NoReturn:
    _become("moectl")
