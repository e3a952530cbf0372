"""Run Mixture-of-Experts layers in the moed daemon.

The base package needs NumPy alone. `moed.torch` and `moed.transformers` are imported when they are first used.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from . import _lib
from ._client import Client, connect, connect_admin
from ._errors import (
    CancelledError,
    DeadlineError,
    DisconnectedError,
    Error,
    InvalidError,
    NoAnswerError,
    NotFoundError,
    OverloadedError,
    Reason,
    UnsupportedError,
    WrongWeightsError,
)
from ._future import Future
from ._model import Adapter, Model, UploadedAdapter
from ._values import DaemonInfo, Feature, LayerInfo, Options, Outcome, Priority, RoutingReport, SubmitOptions

__all__ = [
    "Adapter",
    "CancelledError",
    "Client",
    "DaemonInfo",
    "DeadlineError",
    "DisconnectedError",
    "Error",
    "Feature",
    "Future",
    "InvalidError",
    "LayerInfo",
    "Model",
    "NoAnswerError",
    "NotFoundError",
    "Options",
    "Outcome",
    "OverloadedError",
    "Priority",
    "Reason",
    "RoutingReport",
    "SubmitOptions",
    "UnsupportedError",
    "UploadedAdapter",
    "WrongWeightsError",
    "connect",
    "connect_admin",
]

__version__: str = _lib.version().decode()

if TYPE_CHECKING:
    from . import torch as torch
    from . import transformers as transformers
else:

    def __getattr__(name: str) -> ModuleType:
        if name in ("torch", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
