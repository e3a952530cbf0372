"""Attaches moed to transformers and vLLM in a process that runs under `moectl exec`.

Python imports this as it starts, through moed.pth or moectl's sitecustomize.py. So it stands outside the package and
imports next to nothing: a program may have to set its environment before NumPy or torch is loaded.
"""

from __future__ import annotations

import functools
import os
import sys

TYPE_CHECKING = False  # typing is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCH = "MOED_EXEC"


def hook_transformers(modeling_utils: ModuleType) -> None:
    """The Auto classes, pipelines and every model class end up in this one method."""
    stock = modeling_utils.PreTrainedModel.from_pretrained.__func__
    if hasattr(stock, "_through_moed"):
        return

    @functools.wraps(stock)
    def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *arguments: Any, **keywords: Any) -> Any:
        from moed.transformers import _hook

        return _hook.load_any(stock, cls, pretrained_model_name_or_path, arguments, keywords)

    vars(from_pretrained)["_through_moed"] = True
    modeling_utils.PreTrainedModel.from_pretrained = classmethod(from_pretrained)


def vllm_plugin() -> None:
    """The entry point. vLLM calls it in every program, and only logs an import error that it meets on the way here."""
    if os.environ.get(SWITCH):
        import moed.vllm

        moed.vllm.register()


def _insist_on_the_plugin(plugins: ModuleType) -> None:
    from importlib.metadata import entry_points

    if not entry_points(group=plugins.DEFAULT_PLUGINS_GROUP, name="moed"):
        raise SystemExit(f"moed: vLLM finds plugins only in installed packages; install moed for {sys.executable}")
    if "moed" not in os.environ.get("VLLM_PLUGINS", "moed").split(","):
        os.environ["VLLM_PLUGINS"] += ",moed"


class _Watcher:
    """An import hook that calls a function once a module has been imported."""

    def __init__(self, actions: dict[str, Callable[[ModuleType], None]]) -> None:
        self._actions = actions

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve several modules
                    self._actions[name](module)

            vars(spec.loader)["exec_module"] = execute_and_act
        return spec


if os.environ.get(SWITCH):
    sys.meta_path.insert(
        0, _Watcher({"transformers.modeling_utils": hook_transformers, "vllm.plugins": _insist_on_the_plugin})
    )
