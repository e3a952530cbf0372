"""A mailbox, and the calls that have been prepared in it. Knows no array library."""

from __future__ import annotations

import ctypes
import functools
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from . import _lib, _options
from ._connection import Connection
from ._cuda import Gpu
from ._errors import WrongWeightsError, unsupported
from ._future import Operands
from ._layout import lay_out
from ._slot import Slot, call_in

if TYPE_CHECKING:
    from ._model import Model

_MIN_CAPACITY = 64


class _Prepared(NamedTuple):
    id: int
    capacity: int  # It serves any number of rows up to this.
    handles: list[weakref.ref[_lib.Handle]]  # Its key has their addresses, which others may get once they are gone.

    def serves(self, rows: int) -> bool:
        return rows <= self.capacity and all(handle() for handle in self.handles)


def not_prepared(operands: Operands) -> Exception:
    return unsupported(
        f"the stream is capturing a CUDA graph, and layer {operands.layer} has not been prepared for "
        f"{operands.layout.rows} rows with these dtypes and options; call the module or its prepare() before capturing"
    )


class Mailbox:
    """Serves the streams of one GPU over one connection. Used by one thread at a time."""

    def __init__(self, connection: Connection, gpu: Gpu, slots: list[Slot]) -> None:
        self.connection, self.gpu = connection, gpu
        self.slots = slots  # The last is the largest. Earlier calls and graphs may still name the others.
        self.is_in_a_graph = False
        self._calls: dict[tuple[Any, ...], _Prepared] = {}
        self._stream: int | None = None
        self._err = _lib.Error()
        with gpu.current():
            self._pointer = _lib.fetch(_lib.mailbox_open, connection.client)
        _lib.at_collection(self, functools.partial(_close, gpu, self._pointer, os.getpid()), (connection.client, slots))

    def prepare(self, operands: Operands, capturing: bool) -> int:
        try:
            return self._find_or_prepare(operands, capturing)
        except WrongWeightsError:
            operands.replace_handles(self.connection)
            return self._find_or_prepare(operands, capturing)

    def _find_or_prepare(self, operands: Operands, capturing: bool) -> int:
        layout, model = operands.layout, operands.model._handle(self.connection)
        options = self._with_options(_lib.Call(rows=layout.rows), operands.options, operands.model)
        ranges = options.adapter_ranges[: options.n_adapter_ranges] if operands.options else ()
        key = (
            (model.pointer, operands.layer, layout.top_k, *((region.field, region.code) for region in layout.inputs)),
            (options.priority, options.deadline_us, options.adapter, *map(bytes, ranges)),
        )
        prepared = self._calls.get(key)
        if prepared is None or not prepared.serves(layout.rows):
            if capturing:
                raise not_prepared(operands)
            prepared = self._calls[key] = self._prepare(operands, model)
        return prepared.id

    def _with_options(self, call: _lib.Call, options: Mapping[str, Any], model: Model) -> _lib.Call:
        return _options.with_options(call, options, model, self.connection) if options else call

    def _prepare(self, operands: Operands, model: _lib.Handle) -> _Prepared:
        given = operands.layout
        capacity = max(_MIN_CAPACITY, 1 << (given.rows - 1).bit_length())
        specs = tuple((region.field, (capacity, region.shape[-1]), region.dtype) for region in given.inputs)
        layout = lay_out(operands.place, given.op, operands.model._sizes[operands.layer], specs, None, False)
        if not self.slots or self.slots[-1].size < layout.size:
            self.slots.append(operands.place.new_slot(self.connection.client, 1 << (layout.size - 1).bit_length()))

        call = call_in(self.slots[-1], layout)
        call.model, call.layer, call.rows = model.pointer, operands.layer, given.rows
        call = self._with_options(call, operands.options, operands.model)  # which divides the rows that are given
        call.rows = capacity
        number = ctypes.c_uint32()
        _lib.check(_lib.prepare, self._pointer, ctypes.byref(call), ctypes.byref(number))
        return _Prepared(number.value, capacity, [*map(weakref.ref, (model, *getattr(call, "handles", ())))])

    def launch(self, operands: Operands, capturing: bool) -> Any:
        gpu, number = self.gpu, self.prepare(operands, capturing)
        inputs = [*map(gpu.dense, operands.arrays)]
        y = gpu.empty_like(inputs[0])
        arguments = _lib.Arguments(ctypes.sizeof(_lib.Arguments), operands.layout.rows, y=gpu.address(y))
        for region, array in zip(operands.layout.inputs, inputs, strict=True):
            setattr(arguments, region.field, gpu.address(array))

        stream = gpu.current_stream()
        if capturing:
            self.is_in_a_graph = True
        elif stream != self._stream:
            if self._stream is not None:
                gpu.follow(self._stream)  # A mailbox carries one call at a time.
            self._stream = stream
        if _lib.launch(self._pointer, number, ctypes.byref(arguments), stream, ctypes.byref(self._err)) < 0:
            raise self._err.exception()
        return y

    def wake(self) -> None:
        _lib.mailbox_wake(self._pointer)

    def check(self) -> None:
        if _lib.mailbox_check(self._pointer, ctypes.byref(self._err)) < 0:
            failure = self._err.exception()
            if isinstance(failure, WrongWeightsError):
                self._calls.clear()  # Preparing them again finds out whether the same weights are back.
            raise failure


def _close(gpu: Gpu, pointer: int, owner: int, _keep: object) -> None:
    """Closing would fail the calls that are still queued."""
    if owner == os.getpid():
        gpu.synchronize(None)
    _lib.mailbox_close(pointer)
