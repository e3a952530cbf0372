"""One connection to one run of the daemon, and its pool of slots.

There are no locks, which a fork or a KeyboardInterrupt could leave held. Whoever pops a slot from a list or a dict,
which is atomic, owns it.
"""

from __future__ import annotations

import collections
import ctypes
import errno
import math
import os
import time
import weakref
from typing import Any

from . import _lib
from ._errors import DisconnectedError, NotFoundError
from ._slot import Place, Slot

_MIN_SLOT_SIZE = 1 << 16

Lease = weakref.ref[Any]


class Connection:
    def __init__(self, path: bytes | None, name: bytes | None, timeout: float) -> None:
        timeout_ms = math.ceil(timeout * 1000) if timeout < 2**31 // 1000 else _lib.FOREVER
        options = _lib.ConnectOptions(ctypes.sizeof(_lib.ConnectOptions), timeout_ms, name)
        try:
            self.client = _lib.Handle(_lib.fetch(_lib.connect, path, ctypes.byref(options)), _lib.disconnect)
        except NotFoundError as failure:
            absent = DisconnectedError(errno.ENOENT, str(failure))
            absent.reason = failure.reason
            raise absent from None
        self.lost_at: float | None = None
        self._pid = os.getpid()
        self._threads: tuple[int, int | None] | None = None
        self.handles: weakref.WeakKeyDictionary[Any, _lib.Handle] = weakref.WeakKeyDictionary()  # of models, adapters
        self._idle: dict[Place, list[Slot]] = collections.defaultdict(list)
        self._leased: dict[Lease, tuple[Place, Slot]] = {}

    def is_usable(self) -> bool:
        return self.lost_at is None and self._pid == os.getpid()

    def mark_lost(self) -> float:
        """Returns when the loss was first noticed."""
        self.lost_at = self.lost_at or time.monotonic()
        return self.lost_at

    def lend_threads(self, place: Place) -> None:
        """Has direct calls run on the threads of the arrays' library, which spin while they wait for its next work."""
        threads = place.threads()
        if threads and threads != self._threads:
            options = _lib.DirectOptions(ctypes.sizeof(_lib.DirectOptions), 0, *threads)
            _lib.check(_lib.direct_configure, self.client, ctypes.byref(options))
            self._threads = threads

    def take(self, place: Place, size: int, lease: Lease) -> Slot:
        """Lends a slot until give_back(), or until the lease's owner is garbage and its request has ended."""
        idle = self._idle[place]
        if not idle:
            self._reclaim()
        try:
            slot = idle.pop()
        except IndexError:
            slot = None
        if slot and slot.size < size:
            slot.release()
            slot = None
        if not slot:
            slot = place.new_slot(self.client, max(_MIN_SLOT_SIZE, 1 << (size - 1).bit_length()))
        self._leased[lease] = place, slot
        return slot

    def give_back(self, lease: Lease) -> None:
        place, slot = self._leased.pop(lease)
        self._idle[place].append(slot)

    def _reclaim(self) -> None:
        abandoned = [lease for lease in self._leased.copy() if lease() is None]
        if abandoned:
            _lib.check(_lib.dispatch, self.client)
        for lease in abandoned:
            if entry := self._leased.pop(lease, None):
                place, slot = entry
                if slot.is_quiet():
                    self._idle[place].append(slot)
                else:
                    self._leased[lease] = entry
