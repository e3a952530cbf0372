"""How a frontend reaches the daemon. A program that is not to be changed gets these from its environment."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from ._client import Client, connect
from ._errors import invalid
from ._values import Priority

_PRIORITIES = {spelling: each for each in Priority for spelling in (each.name.lower(), str(each.value))}


def _priority(value: object) -> Priority:
    return _PRIORITIES[str(int(value) if isinstance(value, int) else value).lower()]


def _timeout(value: Any) -> float:
    if not float(value) >= 0:
        raise ValueError
    return float(value)


def _deadline(value: Any) -> float:
    if not float(value) > 0:
        raise ValueError
    return float(value)


# Each setting's variable, its parser, and the values that it takes.
_SOURCES: dict[str, tuple[str, Callable[[Any], Any], str]] = {
    "socket": ("MOED_SOCKET", os.path.abspath, "a path"),
    "name": ("MOED_MODEL", str, "a name"),
    "priority": ("MOED_PRIORITY", _priority, "low, normal or high"),
    "deadline": ("MOED_DEADLINE", _deadline, "a positive number of seconds"),
    "reconnect_timeout": ("MOED_RECONNECT_TIMEOUT", _timeout, "a number of seconds"),
}


@dataclasses.dataclass(frozen=True)
class Settings:
    socket: str | None = None
    name: str | None = None
    priority: Priority = Priority.NORMAL
    deadline: float | None = None
    reconnect_timeout: float = 30.0

    def connect(self) -> Client:
        return connect(self.socket, reconnect_timeout=self.reconnect_timeout, deadline=self.deadline)


def read(**given: object) -> Settings:
    """A setting that is not given, or is None, comes from its variable."""
    values = {}
    for key, (variable, parse, expected) in _SOURCES.items():
        source, value = (variable, os.environ.get(variable) or None) if given.get(key) is None else (key, given[key])
        if value is not None:
            try:
                values[key] = parse(value)
            except (KeyError, TypeError, ValueError):
                raise invalid(f"{source} is {value!r}, and must be {expected}") from None
    return Settings(**values)


def export(**given: object) -> None:
    """Puts the given settings into the environment, for this process and those that it starts."""
    settings = read(**given)
    for key in (key for key, value in given.items() if value is not None):
        value = getattr(settings, key)
        os.environ[_SOURCES[key][0]] = value.name.lower() if isinstance(value, Priority) else str(value)
