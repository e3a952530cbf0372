"""Puts a call's keywords into its struct. ctypes would wrap a number that does not fit, so ranges are checked here."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _lib
from ._connection import Connection
from ._errors import invalid
from ._values import Options, Priority, SubmitOptions

if TYPE_CHECKING:
    from ._model import Adapter, Model


def check_names(options: Mapping[str, Any], blocking: bool) -> None:
    for name in options.keys() - (Options if blocking else SubmitOptions).__optional_keys__:
        if name in SubmitOptions.__optional_keys__:
            raise TypeError(f"only a future can give a report, so {name!r} needs one of the submit methods")
        raise TypeError(f"unexpected keyword argument {name!r}")


def with_options(plain: _lib.Call, options: Mapping[str, Any], model: Model, connection: Connection) -> _lib.Call:
    call = _lib.Call.from_buffer_copy(plain)
    call.priority = Priority(options.get("priority", Priority.NORMAL))
    if (deadline := options.get("deadline")) is not None:
        if not deadline > 0:
            raise invalid(f"the deadline is {deadline}, and must be a positive number of seconds")
        call.deadline_us = math.ceil(min(deadline * 1e6, 2**53))
    if "x_scale" in options:
        call.x.scale = options["x_scale"]
    if "y_scale" in options:
        call.y.scale = options["y_scale"]
    if options.get("report"):
        call.flags |= _lib.CALL_REPORT
    if (alpha := options.get("load_balance_alpha")) is not None:
        call.flags |= _lib.CALL_ALPHA
        call.load_balance_alpha = alpha

    adapter = options.get("adapter")
    call.handles = []  # keeps them alive, since another thread may replace the connection's
    if isinstance(adapter, list):
        adapter = _divide_rows(call.rows, adapter)
    if isinstance(adapter, Mapping):
        ranges = [_adapter_range(call, rows, adapter[rows], model, connection) for rows in adapter]
        ranges = sorted((r for r in ranges if r.rows), key=lambda r: r.first_row)
        call.adapter_ranges = (_lib.AdapterRange * len(ranges))(*ranges)
        call.n_adapter_ranges = len(ranges)
    else:
        call.adapter = _pointer(call, adapter, model, connection)
    return call


def adapters_in(options: Mapping[str, Any]) -> set[Adapter]:
    given = options.get("adapter")
    if isinstance(given, Mapping):
        given = list(given.values())
    return {adapter for adapter in (given if isinstance(given, list) else [given]) if adapter}


def _divide_rows(rows: int, adapters: Sequence[Adapter | None]) -> dict[range, Adapter | None]:
    """Neighbours with one adapter share a range, since a call has only so many."""
    if not adapters or rows % len(adapters):
        raise invalid(f"the {rows} rows of x cannot be divided evenly among {len(adapters)} adapters")
    ranges, start = {}, 0
    for adapter, run in itertools.groupby(adapters):
        stop = start + len(list(run)) * rows // len(adapters)
        ranges[range(start, stop)], start = adapter, stop
    return ranges


def _adapter_range(
    call: _lib.Call, rows: range, adapter: Adapter | None, model: Model, connection: Connection
) -> _lib.AdapterRange:
    if not (isinstance(rows, range) and rows.step == 1 and 0 <= rows.start <= rows.stop <= call.rows):
        raise invalid(f"{rows!r} is not a range of consecutive rows within the {call.rows} of x")
    return _lib.AdapterRange(_pointer(call, adapter, model, connection), rows.start, len(rows))


def _pointer(call: _lib.Call, adapter: Adapter | None, model: Model, connection: Connection) -> int | None:
    if adapter is None:
        return None
    owner = getattr(adapter, "model", None)
    if not isinstance(owner, type(model)):
        raise TypeError(f"an adapter comes from Model.adapter() or upload_adapter(), and {adapter!r} does not")
    if owner.client is not model.client or owner.name != model.name:
        raise invalid(f"the adapter {adapter.name} was opened for another model, or by another client")
    handle = adapter._handle(connection)
    call.handles.append(handle)
    return handle.pointer
