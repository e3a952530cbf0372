"""A client outlives its connections: it makes a new one after a fork, and after the daemon has restarted."""

from __future__ import annotations

import ctypes
import errno
import functools
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from . import _lib
from ._connection import Connection
from ._errors import DisconnectedError, NoAnswerError, error, invalid
from ._model import Model
from ._streams import Streams
from ._values import DaemonInfo, Feature

if TYPE_CHECKING:
    from typing_extensions import Self

T = TypeVar("T")
Topic = Literal["stats", "models", "clients"]

_TOPICS = {"stats": _lib.TOPIC_STATS, "models": _lib.TOPIC_MODELS, "clients": _lib.TOPIC_CLIENTS}
_RETRY_SECONDS = 0.05
_CLIENT_FOLDER, _ADMIN_FOLDER = "/run/moed/", "/run/moed-admin/"


def connect(
    socket: str | os.PathLike[str] | None = None,
    *,
    name: str | None = None,
    timeout: float = 30.0,
    reconnect_timeout: float = 30.0,
    deadline: float | None = None,
) -> Client:
    """Connects to a daemon, or raises DisconnectedError if none is there.

    `socket` defaults to $MOED_SOCKET, or else /run/moed/moed.sock. `name` is what the daemon's logs call this client.
    `timeout` bounds connecting and every exchange but a request. For `reconnect_timeout` seconds after the daemon
    is found to be gone, calls wait for it to come back; later ones try once. `deadline` is that of every call
    which gives none.
    """
    return Client(socket, name=name, timeout=timeout, reconnect_timeout=reconnect_timeout, deadline=deadline)


def connect_admin(socket: str | os.PathLike[str] | None = None, **options: Any) -> Client:
    """Connects to the admin socket, on which a client can load and unload models. The options are those of connect().

    `socket` defaults to $MOED_ADMIN_SOCKET, or else the one that goes with $MOED_SOCKET, as in moectl.
    """
    clients = os.environ.get("MOED_SOCKET") or _CLIENT_FOLDER + "moed.sock"
    default = clients + ".admin"
    if clients.startswith(_CLIENT_FOLDER) and not os.path.exists(default):
        default = _ADMIN_FOLDER + clients.removeprefix(_CLIENT_FOLDER)
    return connect(socket or os.environ.get("MOED_ADMIN_SOCKET") or default, **options)


class Client:
    """A session with a daemon. Any thread may use it, and so may a forked child. Unpickling one connects anew."""

    def __init__(
        self,
        socket: str | os.PathLike[str] | None,
        *,
        name: str | None,
        timeout: float,
        reconnect_timeout: float,
        deadline: float | None = None,
    ) -> None:
        if not (timeout > 0 and reconnect_timeout >= 0):
            raise invalid("timeout must be positive, and reconnect_timeout must not be negative")
        # A later connection must reach the same socket, whatever happens to the environment and the working folder.
        socket = os.environ.get("MOED_SOCKET") or None if socket is None else socket
        socket = socket and os.path.abspath(socket)
        self._connect_again = functools.partial(
            connect, socket, name=name, timeout=timeout, reconnect_timeout=reconnect_timeout, deadline=deadline
        )
        name = name or os.path.basename(sys.argv[0] if sys.argv else "").lstrip("-") or "python"
        self._open = functools.partial(Connection, _lib.c_string(socket), _lib.c_string(name), timeout)
        self._reconnect_timeout = reconnect_timeout
        self._deadline = deadline
        self._closed = False
        self._streams = Streams()
        self._connection: Connection | None = _lib.interruptibly(self._open)

    def close(self) -> None:
        """Refuses new calls. The connection ends once the calls and futures in flight have."""
        self._closed = True
        self._connection = None
        self._streams = Streams()

    def __reduce__(self) -> tuple[Callable[[], Client], tuple[()]]:
        return self._connect_again, ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def model(self, name: str | None = None) -> Model:
        """Opens a model. The name may be left out if the daemon has only one."""
        return self._persist(lambda connection: Model(self, connection, name))

    def daemon(self) -> DaemonInfo:
        """The daemon's version and what it supports. Both may change when it restarts."""

        def describe(connection: Connection) -> DaemonInfo:
            client = connection.client
            _lib.check(_lib.dispatch, client)  # raises if this daemon has gone
            return DaemonInfo(_lib.daemon_version(client).decode(), Feature(_lib.daemon_features(client)))

        return self._persist(describe)

    def stats(self) -> dict[str, Any]:
        """Counters and expert load, as `moectl stats --json` prints them."""
        return self._ask(_lib.query, _lib.TOPIC_STATS)

    def models(self) -> dict[str, Any]:
        """As `moectl models --json`."""
        return self._ask(_lib.query, _lib.TOPIC_MODELS)

    def clients(self) -> dict[str, Any]:
        """As `moectl clients --json`: only this client, unless on the admin socket."""
        return self._ask(_lib.query, _lib.TOPIC_CLIENTS)

    def subscribe(self, topic: Topic = "stats", interval: float = 1.0) -> Iterator[dict[str, Any]]:
        """Yields a topic at once, and then every `interval` seconds. A slow reader gets only the newest sample."""
        if topic not in _TOPICS:
            raise invalid(f"the topics are {', '.join(_TOPICS)}, not {topic!r}")
        if not 0 < interval < 2**32 // 1000:
            raise invalid(f"{interval} seconds is not an interval")
        return self._samples(_TOPICS[topic], math.ceil(interval * 1000))

    def load(
        self, path: str | os.PathLike[str], *, model: str | None = None, adapter: str | None = None
    ) -> dict[str, Any]:
        """Adds or replaces a model, which is named `model` or else after its folder; or, with `adapter`, the adapter of
        that name. `path` may be a hub id.

        This and the next two need `connect_admin()`, and return what `moectl load --json` prints.
        """
        folder = os.path.abspath(path) if os.path.exists(path) else path  # the daemon has another working folder
        return self._ask(_lib.load, _source(model, adapter, folder))

    def unload(self, model: str | None = None, *, adapter: str | None = None) -> dict[str, Any]:
        """Removes a model, or with `adapter` one of its adapters, and returns once the memory is free."""
        return self._ask(_lib.unload, _source(model, adapter, None))

    def reload(self) -> dict[str, Any]:
        """Has the daemon read its options again."""
        return self._ask(_lib.reload)

    def _samples(self, topic: int, interval_ms: int) -> Iterator[dict[str, Any]]:
        current: tuple[Connection, _lib.Handle] | None = None

        def next_sample(connection: Connection) -> bytes | None:
            nonlocal current
            client = connection.client
            if current is None or current[0] is not connection:
                pointer = _lib.interruptibly(lambda: _lib.fetch(_lib.subscribe, client, topic, interval_ms))
                current = connection, _lib.Handle(pointer, _lib.unsubscribe, client)
            try:
                return _lib.fetch_text(_lib.subscription_next, current[1], _lib.SLICE_MS)
            except OSError as failure:
                if -(failure.errno or 0) not in _lib.STILL_WAITING:
                    raise
                return None

        while not self._closed:
            if sample := self._persist(next_sample):
                yield json.loads(sample)

    def _ask(self, function: Any, *arguments: Any) -> dict[str, Any]:
        def ask(connection: Connection) -> bytes:
            return _lib.interruptibly(lambda: _lib.fetch_text(function, connection.client, *arguments))

        document: dict[str, Any] = json.loads(self._persist(ask))
        return document

    def _persist(self, work: Callable[[Connection], T], until: float = math.inf) -> T:
        """Does the work, and does it again on a new connection if this one turns out to be lost."""
        connection = self._connection
        if connection and connection.is_usable():
            try:
                return work(connection)
            except DisconnectedError:
                connection.mark_lost()
        return work(self._reconnect(until))

    def _reconnect(self, until: float) -> Connection:
        while (current := self._connection) and not self._closed:
            if current.is_usable():
                return current
            give_up = current.mark_lost() + self._reconnect_timeout
            try:
                connection = _lib.interruptibly(self._open)
            except (DisconnectedError, NoAnswerError) as failure:
                if time.monotonic() >= give_up:
                    raise DisconnectedError(failure.errno, f"lost the daemon, and {failure}") from None
                if time.monotonic() >= until:
                    raise error(errno.ETIMEDOUT, f"lost the daemon, which is not back yet: {failure}") from None
                time.sleep(_RETRY_SECONDS)
            else:
                if self._connection is current:  # or else another thread was faster
                    self._connection = connection
        self._connection = None
        raise invalid("the client is closed")


def _source(*names: str | os.PathLike[str] | None) -> Any:
    return ctypes.byref(_lib.Source(ctypes.sizeof(_lib.Source), 0, *map(_lib.c_string, names)))
