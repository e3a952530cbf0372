"""`moectl exec` puts this file's folder on PYTHONPATH, so every Python that it starts runs this first.

The package has its own way in, moed.pth, which survives a new PYTHONPATH. This file is for a Python where the package
is not installed: there, transformers and vLLM would run their own experts, and nothing would say so.
"""

import importlib.machinery
import importlib.util
import os
import sys


class _Refusal:
    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in ("transformers.modeling_utils", "vllm.plugins"):
            raise SystemExit(
                f"moed: {name.partition('.')[0]} cannot use the daemon, because {sys.executable} lacks the package "
                "moed, 0.2 or newer; install it there, as docs/python.md explains"
            )


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the system or the user may have another."""
    names, ours = [os.path.basename(folder) for folder in sys.path], os.path.basename(os.path.dirname(__file__))
    later = sys.path[names.index(ours) :]
    others = [folder for folder in later if os.path.basename(folder) != ours]  # a nested moectl exec adds one again
    spec = importlib.machinery.PathFinder.find_spec(__name__, others)
    if spec and spec.loader:
        sys.modules[__name__] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[__name__])


if os.environ.get("MOED_EXEC"):
    try:
        importlib.import_module("_moed_startup")
    except ModuleNotFoundError:
        sys.meta_path.insert(0, _Refusal())
_run_the_hidden_sitecustomize()
