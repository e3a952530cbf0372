"""One request, from its submission to its result."""

from __future__ import annotations

import errno
import math
import os
import threading
import time
import weakref
from collections.abc import Generator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from . import _lib, _options, _places
from ._connection import Connection
from ._errors import DisconnectedError, Error, NoAnswerError, Reason, error, invalid
from ._layout import lay_out
from ._slot import Binding, Slot
from ._values import Outcome, outcome_of

if TYPE_CHECKING:
    from ._model import Model

T = TypeVar("T")


class Operands:
    """The arrays and keywords of one call, once their shapes and names have been checked."""

    def __init__(
        self,
        model: Model,
        op: int,
        layer: int,
        inputs: dict[str, Any],
        options: Mapping[str, Any],
        routing: bool = False,
        blocking: bool = False,
    ) -> None:
        y_dtype = None
        if model.client._deadline is not None:
            options = {"deadline": model.client._deadline, **options}
        if options:
            _options.check_names(options, blocking)
            inputs.setdefault("logits", options.get("logits"))
            y_dtype = options.get("dtype")
        if layer not in model._layers:
            raise model._no_such_layer(layer)
        if op == _lib.OP_EXPERTS and inputs["ids"] is None:
            raise TypeError("ids must be an array, not None")
        x = inputs["x"]
        find_place = _places.FINDERS.get(type(x)) or _places.learn(type(x))
        self.place = find_place(x, model._layers[layer].gpu_uuid)

        self.arrays, specs = [], []
        for name, array in inputs.items():
            if array is not None:
                self.arrays.append(array)
                try:
                    specs.append((name, array.shape, array.dtype))
                except AttributeError:
                    raise TypeError(f"{name} must be an array like x, not {type(array).__name__}") from None
        self.tracks_gradients = self.place.check_derivatives(self.arrays)
        routing = routing or op == _lib.OP_ROUTE
        self.layout = lay_out(self.place, op, model._sizes[layer], tuple(specs), y_dtype, routing)
        self.model, self.layer, self.options, self.blocking = model, layer, options, blocking

    def replace_handles(self, connection: Connection) -> _lib.Handle:
        """Returns the model's new handle."""
        model = self.model._replace_handle(connection)
        for adapter in _options.adapters_in(self.options):
            adapter._replace_handle(connection)
        return model


class Request(Operands):
    """Holds a slot while it is in flight. Used by one thread at a time.

    Every operation is a pure function, and the slot keeps a copy of the inputs. So a request that was in flight when
    the daemon died is sent once more, to its successor; but not twice, in case the request is what kills it. A request
    that meets a stale handle has not started, and is sent again if the daemon has loaded the same weights anew.
    """

    binding: Binding
    connection: Connection
    slot: Slot

    def __init__(self, *operands: Any, **keywords: Any) -> None:
        super().__init__(*operands, **keywords)
        self.cancelled = self.resent = False
        self.lease = weakref.ref(self)
        self.model.client._persist(self._send)

    def _send(self, connection: Connection, arrays: Sequence[Any] | None = None) -> None:
        model = self.model._handle(connection)
        slot = connection.take(self.place, self.layout.size, self.lease)
        binding = slot.bindings.get(self.layout) or slot.bind(self.layout)
        binding.call.layer = self.layer
        binding.call.flags = _lib.CALL_BLOCKING if self.blocking else 0
        connection.lend_threads(self.place)
        binding.call.ready = slot.write(binding.inputs, arrays or self.arrays, self.blocking or self.resent)
        self._submit(connection, slot, binding.call, model)
        self.connection, self.slot, self.binding = connection, slot, binding

    def _submit(self, connection: Connection, slot: Slot, call: _lib.Call, model: _lib.Handle) -> None:
        call.model = model.pointer
        slot.submit(_options.with_options(call, self.options, self.model, connection) if self.options else call)

    def _submit_with_new_handles(self) -> None:
        self._submit(self.connection, self.slot, self.binding.call, self.replace_handles(self.connection))

    def _resend(self, until: float) -> None:
        if self.cancelled:
            raise error(errno.ECANCELED, "the request was cancelled")
        self.slot.settle()
        self.resent = True
        try:
            self.model.client._persist(lambda connection: self._send(connection, self.binding.inputs), until)
        except (NoAnswerError, KeyboardInterrupt):
            self.resent = False
            raise

    def wait(self, timeout_ms: int, until: float = math.inf) -> bool:
        """Returns whether the request has succeeded, or raises its failure."""
        slot = self.slot
        code = _lib.wait(slot.request, timeout_ms, slot.err_pointer)
        if code == 0:
            return True
        if code in _lib.STILL_WAITING:
            return False
        try:
            if slot.err.exception().reason not in (Reason.STALE_MODEL, Reason.STALE_ADAPTER):
                raise slot.err.exception()
            self._submit_with_new_handles()
            return False
        except DisconnectedError:
            if self.resent:
                raise
        self.connection.mark_lost()
        self._resend(until)
        return False

    def cancel(self) -> None:
        _lib.cancel(self.slot.request, None)

    def finish(self) -> list[Any]:
        """Copies the outputs out of the slot, and gives that back."""
        outputs = [*map(self.slot.read, self.binding.outputs)]
        if self.tracks_gradients:
            outputs = [self.place.track_gradients(output, self.arrays) for output in outputs]
        self.connection.give_back(self.lease)
        return outputs


def run(model: Model, op: int, layer: int, inputs: dict[str, Any], options: Mapping[str, Any]) -> Any:
    """A blocking call, which has no need of a future's lock."""
    request = Request(model, op, layer, inputs, options, False, True)
    try:
        while not request.wait(_lib.SLICE_MS):
            pass
    except BaseException:
        request.cancel()
        raise
    outputs = request.finish()
    return outputs if op == _lib.OP_ROUTE else outputs[0]


class Future(Generic[T]):
    """A request in flight, which any thread may wait for and a coroutine may await. It is safe to drop one."""

    def __init__(self, request: Request) -> None:
        self._op = request.layout.op
        self._pid = os.getpid()
        self._lock = threading.Lock()
        self._outputs: list[Any] = []
        self._end: Outcome | Error | None = None
        self._request: Request | None = request

    def result(self, timeout: float | None = None) -> T:
        """Waits for the result, or raises the request's failure. After NoAnswerError, it can be called again."""
        self.outcome(timeout)
        outputs = self._collect()
        result: Any = tuple(outputs) if self._op == _lib.OP_ROUTE else outputs[0]
        return result  # type: ignore[no-any-return]

    def routing(self, timeout: float | None = None) -> tuple[T, T]:
        """The ids and weights of a `submit_layer(..., routing=True)`."""
        self.outcome(timeout)
        if len(self._collect()) != 3:
            raise invalid("routing() needs a future from submit_layer(..., routing=True)")
        return self._outputs[1], self._outputs[2]

    def outcome(self, timeout: float | None = None) -> Outcome:
        """Waits as `result` does, and tells how the request ran."""
        until = math.inf if timeout is None else time.monotonic() + timeout
        while not self._advance(until):
            if time.monotonic() >= until:
                raise error(errno.ETIMEDOUT, "the daemon has not answered in time")
        if not isinstance(self._end, Outcome):
            assert self._end is not None
            raise self._end
        return self._end

    def done(self) -> bool:
        """Whether `result` would return or raise at once."""
        return self._advance(0)

    def cancel(self) -> None:
        """Asks the daemon to drop the rows that have not started. Unless it is too late, `result` then raises."""
        if request := self._request:
            request.cancelled = True
            self._advance(0)

    def __await__(self) -> Generator[Any, None, T]:
        return self._in_thread().__await__()

    async def _in_thread(self) -> T:
        import asyncio

        try:
            while not self.done():
                await asyncio.to_thread(self._advance, math.inf)
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.result()

    def _advance(self, until: float) -> bool:
        """Waits for one slice of time at most, and returns whether the request has ended."""
        if self._end is not None:
            return True
        if self._pid != os.getpid():
            raise error(errno.ECHILD, "this future belongs to the process that this one was forked from")
        seconds = max(0.0, min(until - time.monotonic(), _lib.SLICE_MS / 1000))
        if self._lock.locked():  # another thread is taking in the reply
            time.sleep(min(seconds, 0.001))
            return self._end is not None
        with self._lock:
            if self._end is None and self._request:
                self._wait(self._request, math.ceil(seconds * 1000), until)
        return self._end is not None

    def _wait(self, request: Request, timeout_ms: int, until: float) -> None:
        if request.cancelled:
            request.cancel()
        try:
            if request.wait(timeout_ms, until):
                self._end = outcome_of(_lib.request_result(request.slot.request).contents)
        except NoAnswerError:
            pass
        except Error as failure:
            self._end, self._request = failure.with_traceback(None), None

    def _collect(self) -> list[Any]:
        """Outputs are copied when they are first asked for, and so in the order of that caller's stream."""
        with self._lock:
            if request := self._request:
                self._request = None
                self._outputs = request.finish()
        return self._outputs
