"""moe.h, for ctypes. A test compares the layouts and constants here with the C compiler's."""

import ctypes
import errno
import os
import threading
import weakref
from collections.abc import Callable
from ctypes import POINTER, c_char, c_char_p, c_double, c_float, c_int, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, TypeVar

from . import _errors, _native

T = TypeVar("T")

FOREVER, NO_WAIT = -1, 0
TOPIC_STATS, TOPIC_MODELS, TOPIC_CLIENTS = 1, 2, 3
F32, BF16, F16, I32, I64, F8_E4M3 = 1, 2, 3, 4, 5, 6
BUFFER_HOST, BUFFER_CUDA_IPC, BUFFER_CUDA_VMM = 1, 2, 3
OP_EXPERTS, OP_LAYER, OP_ROUTE = 1, 2, 3
CALL_REPORT, CALL_ALPHA, CALL_BLOCKING = 1, 2, 4
COUNTS_RESET = 1


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Error(ctypes.Structure):
    _fields_ = [("code", c_int), ("message", c_char * 508)]

    def exception(self) -> _errors.Error:
        reason = _errors.Reason(error_reason(ctypes.addressof(self)))
        return _errors.error(-self.code, self.message.decode(errors="replace"), reason)


class ConnectOptions(ctypes.Structure):
    _fields_ = [("size", c_uint32), ("timeout_ms", c_int32), ("name", c_char_p)]


class DirectOptions(ctypes.Structure):
    _fields_ = [*_fields(c_uint32, "size policy threads"), ("parallel", c_void_p)]


class LayerInfo(ctypes.Structure):
    _fields_ = [
        *_fields(c_uint32, "number hidden width experts top_k shared_width max_top_k chunk_rows"),
        *_fields(c_uint64, "weight_bytes fingerprint"),
        *_fields(c_char_p, "device format gpu_uuid"),
        *_fields(c_uint32, "expert_hidden vocabulary"),
    ]


class ModelInfo(ctypes.Structure):
    _fields_ = [*_fields(c_char_p, "name family"), ("n_layers", c_uint32), ("layer_numbers", POINTER(c_uint32))]


class AdapterInfo(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("rank", c_uint32), *_fields(c_uint64, "weight_bytes fingerprint")]


class AdapterFiles(ctypes.Structure):
    _fields_ = [
        *_fields(c_uint32, "size flags"),
        ("config", c_char_p),
        ("config_size", c_size_t),
        ("weights", c_char_p),
        ("weights_size", c_size_t),
    ]


class Source(ctypes.Structure):
    _fields_ = [*_fields(c_uint32, "size flags"), *_fields(c_char_p, "model adapter folder")]


class Tensor(ctypes.Structure):
    _fields_ = [("buffer", c_void_p), *_fields(c_uint64, "offset row_stride"), ("dtype", c_uint32), ("scale", c_float)]


class AdapterRange(ctypes.Structure):
    _fields_ = [("adapter", c_void_p), *_fields(c_uint32, "first_row rows")]


class Call(ctypes.Structure):
    _fields_ = [
        *_fields(c_uint32, "size op"),
        ("model", c_void_p),
        *_fields(c_uint32, "layer rows top_k flags"),
        *_fields(Tensor, "x y ids weights"),
        ("ready", c_void_p),
        *_fields(Tensor, "token_ids logits"),
        ("adapter", c_void_p),
        ("adapter_ranges", POINTER(AdapterRange)),
        ("n_adapter_ranges", c_uint32),
        ("priority", c_int32),
        ("deadline_us", c_uint64),
        ("load_balance_alpha", c_double),
    ]


class Arguments(ctypes.Structure):
    _fields_ = [*_fields(c_uint32, "size rows"), *_fields(c_void_p, "x y ids weights token_ids logits")]


class RoutingReport(ctypes.Structure):
    _fields_ = [
        *_fields(c_uint32, "n_experts most_loaded least_loaded"),
        ("expert_counts", POINTER(c_uint64)),
        ("imbalance", c_double),
        ("imbalance_level", c_char_p),
        *_fields(c_double, "load_balance_loss z_loss chance_imbalance"),
    ]


class Result(ctypes.Structure):
    _fields_ = [
        *_fields(c_uint64, "queue_ns compute_ns"),
        *_fields(c_uint32, "batches batch_rows batch_clients"),
        ("report", POINTER(RoutingReport)),
    ]


try:
    _library = ctypes.CDLL(str(_native.path_of("libmoe")))
except OSError as cause:
    raise ImportError(f"cannot load libmoe, which needs the system's libprotobuf-c: {cause}") from cause


def _function(name: str, result: Any, *arguments: Any, quick: bool = False) -> Any:
    """Only a function that never waits is `quick`. It keeps the GIL, which another thread would be slow to return."""
    prototype = ctypes.PYFUNCTYPE if quick else ctypes.CFUNCTYPE
    return prototype(result, *arguments)((f"moe_{name}", _library))


_p = c_void_p
version = _function("version", c_char_p, quick=True)
error_reason = _function("error_reason", c_int, _p, quick=True)
connect = _function("connect", c_int, c_char_p, _p, _p, _p)
disconnect = _function("disconnect", None, _p)
daemon_version = _function("daemon_version", c_char_p, _p, quick=True)
daemon_features = _function("daemon_features", c_uint64, _p, quick=True)
direct_configure = _function("direct_configure", c_int, _p, _p, _p)
dispatch = _function("dispatch", c_int, _p, _p, quick=True)
query = _function("query", c_int, _p, c_int, _p, _p)
subscribe = _function("subscribe", c_int, _p, c_int, c_uint32, _p, _p)
unsubscribe = _function("unsubscribe", None, _p)
subscription_next = _function("subscription_next", c_int, _p, c_int32, _p, _p)
model_open = _function("model_open", c_int, _p, c_char_p, _p, _p)
model_close = _function("model_close", None, _p)
model_describe = _function("model_describe", POINTER(ModelInfo), _p, quick=True)
model_layer = _function("model_layer", POINTER(LayerInfo), _p, c_uint32, quick=True)
model_layer_identity = _function("model_layer_identity", c_uint64, _p, c_uint32, quick=True)
model_expert_counts = _function("model_expert_counts", c_int, _p, c_uint32, _p, c_size_t, _p)
adapter_open = _function("adapter_open", c_int, _p, c_char_p, _p, _p)
adapter_close = _function("adapter_close", None, _p)
adapter_describe = _function("adapter_describe", POINTER(AdapterInfo), _p, quick=True)
adapter_identity = _function("adapter_identity", c_uint64, _p, quick=True)
adapter_upload = _function("adapter_upload", c_int, _p, c_char_p, _p, _p, _p)
adapter_replace = _function("adapter_replace", c_int, _p, _p, _p)
load = _function("load", c_int, _p, _p, _p, _p)
unload = _function("unload", c_int, _p, _p, _p, _p)
reload = _function("reload", c_int, _p, _p, _p)
buffer_create = _function("buffer_create", c_int, _p, c_int, c_size_t, _p, _p)
buffer_release = _function("buffer_release", c_int, _p, _p)
buffer_data = _function("buffer_data", _p, _p, quick=True)
event_create = _function("event_create", c_int, _p, _p, _p)
event_record = _function("event_record", c_int, _p, _p, _p)
event_release = _function("event_release", c_int, _p, _p)
request_create = _function("request_create", c_int, _p, _p, _p, _p, quick=True)
request_free = _function("request_free", None, _p, quick=True)
request_done = _function("request_done", c_int, _p, quick=True)
request_result = _function("request_result", POINTER(Result), _p, quick=True)
submit = _function("submit", c_int, _p, _p)
cancel = _function("cancel", c_int, _p, _p)
wait = _function("wait", c_int, _p, c_int32, _p)
mailbox_open = _function("mailbox_open", c_int, _p, _p, _p)
mailbox_close = _function("mailbox_close", None, _p)
mailbox_wake = _function("mailbox_wake", None, _p, quick=True)
mailbox_check = _function("mailbox_check", c_int, _p, _p)
prepare = _function("prepare", c_int, _p, _p, _p, _p)
launch = _function("launch", c_int, _p, c_uint32, _p, _p, _p)
free = ctypes.CFUNCTYPE(None, _p)(("free", ctypes.CDLL(None)))

# A wait goes in slices of this length, because a signal wakes only one of the threads that wait in libmoe.
SLICE_MS = 100
STILL_WAITING = (-errno.EINTR, -errno.ETIMEDOUT)


class Handle:
    """Owns one of libmoe's handles, and frees it with the last reference.

    A thread that uses a handle refers to it, and so does the finalizer of each handle made from it. That is all the
    locking that libmoe's rule needs: nothing is released while it is in use.
    """

    def __init__(self, pointer: int, release: Callable[[int], None], parent: "Handle | None" = None) -> None:
        self._as_parameter_ = self.pointer = pointer
        self.finalizer = at_collection(self, lambda _parent: release(pointer), parent)


def at_collection(owner: object, action: Callable[[Any], None], keep: object) -> Callable[[], object]:
    """Calls action(keep) once `owner` is garbage; but not at exit, when other threads may still be running."""
    finalizer = weakref.finalize(owner, action, keep)
    finalizer.atexit = False
    return finalizer


def check(function: Any, *arguments: Any) -> None:
    """Calls a function whose last parameter is `err`."""
    err = Error()
    if function(*arguments, ctypes.byref(err)) < 0:
        raise err.exception()


def fetch(function: Any, *arguments: Any) -> int:
    """Calls a function whose last parameters are `ret` and `err`."""
    pointer = c_void_p()
    check(function, *arguments, ctypes.byref(pointer))
    return pointer.value or 0


def fetch_text(function: Any, *arguments: Any) -> bytes:
    pointer = fetch(function, *arguments)
    try:
        return ctypes.string_at(pointer)
    finally:
        free(pointer)


def interruptibly(work: Callable[[], T]) -> T:
    """Lets Ctrl-C end a wait that libmoe would resume, by leaving `work` to a thread. Too slow for requests."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    results: list[T] = []
    failures: list[Exception] = []

    def run() -> None:
        try:
            results.append(work())
        except Exception as failure:
            failures.append(failure)

    thread = threading.Thread(target=run, name="moed", daemon=True)
    thread.start()
    thread.join()
    if failures:
        raise failures.pop()
    return results.pop()


def c_string(text: str | os.PathLike[str] | None) -> bytes | None:
    encoded = None if text is None else os.fsencode(text)
    if encoded and b"\0" in encoded:
        raise _errors.invalid(f"{text!r} holds a NUL character")
    return encoded
