"""A slot is a shared buffer with room for one request. A place is a kind of array, and makes the slots for it."""

from __future__ import annotations

import abc
import ctypes
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _lib
from ._layout import Layout, Region

if TYPE_CHECKING:
    from ._cuda import Gpu

_MAX_BINDINGS = 64


class Binding(NamedTuple):
    """A layout in one slot: arrays over its regions, and the call that names them."""

    inputs: list[Any]
    outputs: list[Any]
    call: _lib.Call


class Slot(abc.ABC):
    """Used by one future at a time. What is not released here goes with the connection."""

    def __init__(self, client: _lib.Handle, kind: int, size: int) -> None:
        self.client = client
        self.size = size
        self.buffer = _lib.interruptibly(lambda: _lib.fetch(_lib.buffer_create, client, kind, size))
        self.address: int = _lib.buffer_data(self.buffer)
        self.bindings: dict[Layout, Binding] = {}
        self.request = ctypes.c_void_p()
        self.err = _lib.Error()
        self.err_pointer = ctypes.addressof(self.err)

    @abc.abstractmethod
    def view(self, region: Region) -> Any:
        """An array over a region of the buffer."""

    @abc.abstractmethod
    def write(self, views: Sequence[Any], arrays: Sequence[Any], may_block: bool) -> int | None:
        """Copies the arrays in. Returns an event if they are complete only once that has fired."""

    @abc.abstractmethod
    def read(self, view: Any) -> Any:
        """A copy that the caller may keep."""

    def settle(self) -> None:  # noqa: B027 (host copies are complete when they return)
        """Waits for this process's own copies to and from the buffer."""

    def host_memory(self) -> Any:
        return (ctypes.c_uint8 * self.size).from_address(self.address)

    def bind(self, layout: Layout) -> Binding:
        call = call_in(self, layout)
        binding = Binding([*map(self.view, layout.inputs)], [*map(self.view, layout.outputs)], call)
        if len(self.bindings) >= _MAX_BINDINGS:
            self.bindings.clear()
        self.bindings[layout] = binding
        return binding

    def submit(self, call: _lib.Call) -> None:
        last, self.request = self.request, ctypes.c_void_p()
        _lib.request_free(last)
        err = self.err_pointer
        if (
            _lib.request_create(self.client.pointer, ctypes.addressof(call), ctypes.addressof(self.request), err) < 0
            or _lib.submit(self.request, err) < 0
        ):
            raise self.err.exception()

    def is_quiet(self) -> bool:
        """Whether the daemon has done with the buffer, as far as its replies have been taken in."""
        return not self.request or bool(_lib.request_done(self.request))

    def release(self) -> None:
        _lib.request_free(self.request)
        _lib.interruptibly(lambda: _lib.check(_lib.buffer_release, self.buffer))


def call_in(slot: Slot, layout: Layout) -> _lib.Call:
    call = _lib.Call(size=ctypes.sizeof(_lib.Call), op=layout.op, rows=layout.rows, top_k=layout.top_k)
    for region in layout.inputs + layout.outputs:
        setattr(call, region.field, _lib.Tensor(buffer=slot.buffer, offset=region.offset, dtype=region.code))
    return call


class Place(abc.ABC):
    gpu: Gpu | None = None

    @abc.abstractmethod
    def dtype(self, name: str) -> Any: ...

    @abc.abstractmethod
    def dtype_name(self, dtype: Any) -> str:
        """Raises TypeError for the dtype of another library."""

    @abc.abstractmethod
    def new_slot(self, client: _lib.Handle, size: int) -> Slot: ...

    def threads(self) -> tuple[int, int | None] | None:
        """How many threads the arrays' library computes on, and the address of a function that lends them."""
        return None

    def check_derivatives(self, inputs: Sequence[Any]) -> bool:
        """Raises if a derivative is being carried forward. Returns whether a backward pass may ask for one later."""
        return False

    def track_gradients(self, output: Any, inputs: Sequence[Any]) -> Any:
        """Ties an output to its inputs, so that a backward pass through it fails."""
        return output
