"""Stream-ordered calls: the caller's stream starts each and waits for it, and the CPU never does.

So a call's failure is known only after it has returned. It is raised by a later call, or by `check`.
"""

from __future__ import annotations

import errno
import threading
import weakref
from collections.abc import Callable
from typing import Any

from ._connection import Connection
from ._cuda import Gpu
from ._errors import Error
from ._future import Operands
from ._mailbox import Mailbox, not_prepared
from ._slot import Place

# After these a mailbox is dead or full, and another one on the same connection may work.
_MAILBOX_IS_SPENT = (errno.EBUSY, errno.ENOSPC, errno.ETIMEDOUT)


class Streams:
    """A client's mailboxes, of which each GPU has one in use."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._in_use: dict[Place, Mailbox] = {}
        self._retired: list[Mailbox] = []  # These await a last check, or a graph may still replay their calls.
        self._without: weakref.WeakSet[Connection] = weakref.WeakSet()  # Their daemon or driver has no mailboxes.

    def launch(self, operands: Operands) -> Any:
        """Returns None if the call has to go through the socket."""
        y = self._use_mailbox(operands, Mailbox.launch)
        if y is not None and operands.tracks_gradients:
            y = operands.place.track_gradients(y, operands.arrays)
        return y

    def prepare(self, operands: Operands) -> None:
        self._use_mailbox(operands, Mailbox.prepare)

    def wake(self) -> None:
        with self._lock:
            for mailbox in (*self._retired, *self._in_use.values()):
                mailbox.wake()

    def check(self) -> None:
        with self._lock:
            for mailbox in self._retired.copy():
                if not mailbox.is_in_a_graph:
                    self._retired.remove(mailbox)
                mailbox.check()
            for mailbox in self._in_use.values():
                mailbox.check()

    def finish(self) -> None:
        """Waits for the current streams and then checks, unless a graph is being captured."""
        with self._lock:
            gpus = [mailbox.gpu for mailbox in self._in_use.values()]
        if gpus and not any(gpu.is_capturing() for gpu in gpus):
            for gpu in gpus:
                gpu.synchronize(gpu.current_stream())
            self.check()

    def _use_mailbox(self, operands: Operands, work: Callable[[Mailbox, Operands, bool], Any]) -> Any:
        gpu = operands.place.gpu
        assert gpu is not None
        capturing = gpu.is_capturing()

        def attempt(connection: Connection) -> Any:
            mailbox = self._in_use.get(operands.place)
            if mailbox and mailbox.connection is connection:
                try:
                    return work(mailbox, operands, capturing)
                except Error as failure:
                    if capturing or failure.errno not in _MAILBOX_IS_SPENT:
                        raise
            if connection in self._without:
                return None
            if capturing:
                raise not_prepared(operands)
            mailbox = self._open(connection, operands.place, gpu)
            return mailbox and work(mailbox, operands, False)

        with self._lock:
            result = operands.model.client._persist(attempt)
        if not capturing:
            self.check()
        return result

    def _open(self, connection: Connection, place: Place, gpu: Gpu) -> Mailbox | None:
        slots = []
        if old := self._in_use.get(place):
            gpu.synchronize(None)  # Its check then covers all of its calls.
            self._retired.append(self._in_use.pop(place))
            slots = old.slots if old.connection is connection else []  # They last as long as their connection.
        try:
            self._in_use[place] = Mailbox(connection, gpu, slots)
        except Error as failure:
            if failure.errno not in (errno.ENOTSUP, errno.EIO):
                raise
            self._without.add(connection)
        return self._in_use.get(place)
