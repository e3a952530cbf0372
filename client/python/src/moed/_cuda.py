"""How arrays on a GPU reach the daemon, in the order of the caller's stream. Knows no array library.

Arrays are copied to a pooled buffer and never shared where they lie: an allocator may reuse or free their memory at
any time, and some of it cannot be exported at all.
"""

from __future__ import annotations

import errno
import functools
import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from . import _lib
from ._errors import Error, unsupported
from ._layout import Region
from ._slot import Slot


class Gpu(Protocol):
    """What an array library provides for one GPU. Its copies are queued on the current stream."""

    def current(self) -> AbstractContextManager[object]:
        """Makes the GPU's context the calling thread's current one."""

    def current_stream(self) -> int: ...
    def follow(self, stream: int) -> None:
        """Has the current stream wait for what the other has been given so far."""

    def is_capturing(self) -> bool: ...
    def synchronize(self, stream: int | None) -> None:
        """Waits for a stream, or for all of them."""

    def pin(self, address: int, size: int) -> None: ...
    def unpin(self, address: int) -> None: ...
    def view(self, slot: CudaSlot, region: Region) -> Any: ...
    def copy_in(self, view: Any, array: Any) -> None: ...
    def copy_out(self, view: Any) -> Any: ...
    def dense(self, array: Any) -> Any:
        """The array or a copy of it, on this GPU and without gaps."""

    def empty_like(self, array: Any) -> Any: ...
    def address(self, array: Any) -> int: ...


class CudaSlot(Slot):
    def __init__(self, gpu: Gpu, client: _lib.Handle, kind: int, size: int) -> None:
        super().__init__(client, kind, size)
        self.gpu = gpu
        self.on_device = kind != _lib.BUFFER_HOST
        self._stream: int | None = None  # where copies may still be queued
        if not self.on_device:
            gpu.pin(self.address, size)
        pinned = None if self.on_device else self.address
        self._retire = _lib.at_collection(self, functools.partial(_retire, gpu, pinned, os.getpid()), client)

    def view(self, region: Region) -> Any:
        return self.gpu.view(self, region)

    @functools.cached_property
    def _event(self) -> int | None:
        if not self.on_device:
            return None
        try:
            return _lib.interruptibly(lambda: _lib.fetch(_lib.event_create, self.client))
        except Error as failure:
            # Events need CUDA IPC, which may be turned off or fail between containers. Waiting does as well.
            if failure.errno not in (errno.ENOTSUP, errno.EIO, errno.EINVAL):
                raise
            return None

    def _enter_stream(self) -> int:
        if self.gpu.is_capturing():
            raise unsupported(
                "the stream is capturing a CUDA graph, and a replay would not reach the daemon; only "
                "moed.torch.Experts can be captured, and only if the daemon and the driver have mailboxes"
            )
        stream = self.gpu.current_stream()
        if stream != self._stream:
            self.settle()
        self._stream = stream
        return stream

    def write(self, views: Sequence[Any], arrays: Sequence[Any], may_block: bool) -> int | None:
        # The daemon starts after these copies, and so also after the last request's output has been copied out.
        stream = self._enter_stream()
        for view, array in zip(views, arrays, strict=True):
            self.gpu.copy_in(view, array)
        if may_block or self._event is None:
            self.settle()
            return None
        _lib.check(_lib.event_record, self._event, stream)
        return self._event

    def read(self, view: Any) -> Any:
        self._enter_stream()
        return self.gpu.copy_out(view)

    def settle(self) -> None:
        if self._stream is not None:
            self.gpu.synchronize(self._stream)
            self._stream = None

    def release(self) -> None:
        self._retire()
        super().release()
        if event := vars(self).get("_event"):
            _lib.interruptibly(lambda: _lib.check(_lib.event_release, event))


def _retire(gpu: Gpu, pinned: int | None, owner: int, _client: _lib.Handle) -> None:
    """Runs before the buffer is unmapped."""
    if owner != os.getpid():
        return
    gpu.synchronize(None)
    if pinned:
        gpu.unpin(pinned)


def new_slot(gpu: Gpu, shares_gpu: bool, client: _lib.Handle, size: int) -> Slot:
    """Prefers memory that the daemon makes, which is safe whichever side dies first."""
    for kind in (_lib.BUFFER_CUDA_VMM, _lib.BUFFER_CUDA_IPC) if shares_gpu else ():
        try:
            return CudaSlot(gpu, client, kind, size)
        except Error as failure:
            if failure.errno not in (errno.ENOTSUP, errno.EIO):
                raise
    return CudaSlot(gpu, client, _lib.BUFFER_HOST, size)
