"""Models and adapters. Each names one set of weights, on whatever connection its client has.

A restart of the daemon, or a load, may end a handle. The owner then opens another, and checks that it names the same.
"""

from __future__ import annotations

import errno
import types
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import numpy as np
from numpy.typing import NDArray

from . import _adapter_files, _lib
from ._adapter_files import AdapterFiles, AdapterSource
from ._connection import Connection
from ._errors import NotFoundError, Reason, WrongWeightsError, error, invalid, wrong_weights
from ._future import Future, Request, run
from ._layout import Sizes
from ._values import LayerInfo, Options, SubmitOptions, from_struct

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._client import Client

Array = TypeVar("Array")
T = TypeVar("T")


def _open(function: Any, close: Any, parent: _lib.Handle, name: str | None) -> _lib.Handle:
    return _lib.interruptibly(lambda: _lib.Handle(_lib.fetch(function, parent, _lib.c_string(name)), close, parent))


def _layers_of(handle: _lib.Handle) -> dict[int, LayerInfo]:
    info = _lib.model_describe(handle).contents
    layers = {}
    for number in info.layer_numbers[: info.n_layers]:
        identity = _lib.model_layer_identity(handle, number) or None
        layers[number] = from_struct(LayerInfo, _lib.model_layer(handle, number).contents, identity=identity)
    return layers


def _conflict(known: int | None, found: int | None) -> bool:
    """Whether two identities differ. A daemon of version 0.1 gives none, and then the fingerprint has to do."""
    return known is not None and found is not None and known != found


class _Weights(ABC):
    """Weights in the daemon, to which each connection has a handle of its own."""

    name: str
    _TITLE: ClassVar[str]  # Messages put this before the name.
    _STALE: ClassVar[Reason]

    def __deepcopy__(self, _memo: object) -> Self:
        return self

    @abstractmethod
    def _open_again(self, connection: Connection) -> _lib.Handle:
        """Opens a new handle, and raises WrongWeightsError unless it leads to the same weights."""

    def _handle(self, connection: Connection) -> _lib.Handle:
        return connection.handles.get(self) or self._open_again(connection)

    def _replace_handle(self, connection: Connection) -> _lib.Handle:
        """Replaces a handle that the daemon has called stale."""
        try:
            return self._open_again(connection)
        except NotFoundError as failure:
            raise wrong_weights(f"{self._TITLE}{self.name} was unloaded: {failure}", self._STALE) from None


class Model(_Weights):
    """The MoE layers of one model. Get one from `Client.model()`.

    x is [..., hidden]: a NumPy array, or a torch tensor on the CPU or on CUDA. The other arrays come from the same
    library and have the same leading dimensions. Results are new arrays, on the device of x. Inputs are copied when a
    request is submitted, so they may be changed at once.
    """

    _TITLE = ""
    _STALE = Reason.STALE_MODEL

    def __init__(self, client: Client, connection: Connection, name: str | None) -> None:
        handle = _open(_lib.model_open, _lib.model_close, connection.client, name)
        info = _lib.model_describe(handle).contents
        self.client = client
        self.name: str = info.name.decode()
        self.family: str = info.family.decode()
        self._layers = _layers_of(handle)
        self._identities = {number: layer.identity for number, layer in self._layers.items()}  # to be expected
        self._sizes = {
            number: Sizes(layer.hidden, layer.expert_hidden, layer.experts, layer.top_k)
            for number, layer in self._layers.items()
        }
        connection.handles[self] = handle

    def __repr__(self) -> str:
        return f"<moed.Model {self.name!r}: {len(self._layers)} layers of {self.family}>"

    @property
    def layers(self) -> Mapping[int, LayerInfo]:
        """By the model's own numbers: dense layers leave gaps."""
        return types.MappingProxyType(self._layers)

    def adapter(self, name: str) -> Adapter:
        """Opens one of the LoRA adapters that the daemon holds for this model."""
        return self.client._persist(lambda connection: Adapter(self, connection, name))

    def upload_adapter(self, source: AdapterSource, config: Any = None, *, name: str = "uploaded") -> UploadedAdapter:
        """Sends the daemon a LoRA adapter that only this client can use.

        `source` is a PEFT folder. With a `config`, which is a LoraConfig, a dict or the bytes of adapter_config.json,
        it is instead a state dict or the bytes of a safetensors file. `name` is for messages.
        """
        files = _adapter_files.read(source, config)
        return self.client._persist(lambda connection: UploadedAdapter(self, connection, name, files))

    def expert_counts(self, *, reset: bool = False) -> NDArray[np.int64]:
        """How often this client's rows have gone to each expert, as [layers, experts] in the order of `layers`.

        With `reset`, counting then starts again from zero. It also does on each new connection.
        """

        def read(handle: _lib.Handle) -> NDArray[np.int64]:
            served = list(_layers_of(handle).values())  # a later daemon may serve more of them
            counts = np.empty((len(served), served[0].experts), np.int64)
            _lib.check(_lib.model_expert_counts, handle, reset * _lib.COUNTS_RESET, counts.ctypes.data, counts.size)
            return counts[[layer.number in self._layers for layer in served]]

        return self.client._persist(
            lambda connection: self._with_handle(connection, lambda handle: _lib.interruptibly(lambda: read(handle)))
        )

    def experts(
        self, layer: int, x: Array, ids: Any, weights: Any = None, *, logits: Any = None, **options: Unpack[Options]
    ) -> Array:
        """The sum of the experts `ids` [..., K], each times its weight. An id of -1 adds nothing.

        The router's `logits` [..., experts] change no result. They give the daemon's statistics their losses.
        """
        inputs = {"x": x, "ids": ids, "weights": weights, "logits": logits}
        y: Array = run(self, _lib.OP_EXPERTS, layer, inputs, options)
        return y

    def layer(self, layer: int, x: Array, token_ids: Any = None, **options: Unpack[Options]) -> Array:
        """The whole block: router, routed experts and shared experts. A hash-routed layer needs `token_ids`."""
        y: Array = run(self, _lib.OP_LAYER, layer, {"x": x, "token_ids": token_ids}, options)
        return y

    def route(self, layer: int, x: Array, token_ids: Any = None, **options: Unpack[Options]) -> tuple[Array, Array]:
        """The router's choice, best first: int64 ids and float32 weights, both [..., top_k]."""
        ids, weights = run(self, _lib.OP_ROUTE, layer, {"x": x, "token_ids": token_ids}, options)
        return ids, weights

    def submit_experts(
        self, layer: int, x: Array, ids: Any, weights: Any = None, **options: Unpack[SubmitOptions]
    ) -> Future[Array]:
        """As `experts`, without waiting."""
        return Future(Request(self, _lib.OP_EXPERTS, layer, {"x": x, "ids": ids, "weights": weights}, options))

    def submit_layer(
        self, layer: int, x: Array, token_ids: Any = None, *, routing: bool = False, **options: Unpack[SubmitOptions]
    ) -> Future[Array]:
        """As `layer`, without waiting. With `routing`, the future's `routing()` gives what `route` would."""
        return Future(Request(self, _lib.OP_LAYER, layer, {"x": x, "token_ids": token_ids}, options, routing))

    def submit_route(
        self, layer: int, x: Array, token_ids: Any = None, **options: Unpack[SubmitOptions]
    ) -> Future[tuple[Array, Array]]:
        """As `route`, without waiting."""
        return Future(Request(self, _lib.OP_ROUTE, layer, {"x": x, "token_ids": token_ids}, options))

    def _no_such_layer(self, number: object) -> Exception:
        served = ", ".join(map(str, self._layers))
        return error(
            errno.ENOENT, f"{self.name} has no MoE layer {number!r}; the daemon serves {served}", Reason.NO_LAYER
        )

    def _open_again(self, connection: Connection) -> _lib.Handle:
        handle = _open(_lib.model_open, _lib.model_close, connection.client, self.name)
        layers = _layers_of(handle)
        for number, known in self._layers.items():
            layer = layers.get(number)
            if (
                layer is None
                or (layer.fingerprint, layer.top_k) != (known.fingerprint, known.top_k)
                or _conflict(self._identities[number], layer.identity)
            ):
                raise wrong_weights(
                    f"the daemon no longer has layer {number} of {self.name} with the same weights and arithmetic; to "
                    "use what it has now, open the model again",
                    Reason.STALE_MODEL,
                )
        self._layers = {number: layers[number] for number in self._layers}  # they may be on another device
        self._identities = {number: known or layers[number].identity for number, known in self._identities.items()}
        connection.handles[self] = handle
        return handle

    def _with_handle(self, connection: Connection, work: Callable[[_lib.Handle], T]) -> T:
        """Does the work, and does it again with a new handle if this one is stale."""
        handle = self._handle(connection)
        while True:
            try:
                return work(handle)
            except WrongWeightsError as failure:
                if failure.reason != Reason.STALE_MODEL:
                    raise
            handle = self._replace_handle(connection)

    def _open_adapter(self, connection: Connection, name: str) -> _lib.Handle:
        return self._with_handle(connection, lambda handle: _open(_lib.adapter_open, _lib.adapter_close, handle, name))


class Adapter(_Weights):
    """A LoRA adapter in the daemon. Get one from `Model.adapter()`, and pass it as a call's `adapter`."""

    _TITLE = "the adapter "
    _STALE = Reason.STALE_ADAPTER

    def __init__(self, model: Model, connection: Connection, name: str) -> None:
        self.model = model
        self._adopt(connection, model._open_adapter(connection, name))

    def _adopt(self, connection: Connection, handle: _lib.Handle) -> None:
        info = _lib.adapter_describe(handle).contents
        self.name: str = info.name.decode()
        self.rank: int = info.rank
        self.weight_bytes: int = info.weight_bytes
        self.fingerprint: int = info.fingerprint
        self.identity: int | None = _lib.adapter_identity(handle) or None
        connection.handles[self] = handle

    def __repr__(self) -> str:
        return f"<moed.{type(self).__name__} {self.name!r} of {self.model.name!r}>"

    def _open_again(self, connection: Connection) -> _lib.Handle:
        handle = self.model._open_adapter(connection, self.name)
        identity = _lib.adapter_identity(handle) or None
        if _lib.adapter_describe(handle).contents.fingerprint != self.fingerprint or _conflict(self.identity, identity):
            raise wrong_weights(
                f"the daemon now has other weights for the adapter {self.name}; to use those, open the adapter again",
                Reason.STALE_ADAPTER,
            )
        self.identity = self.identity or identity
        connection.handles[self] = handle
        return handle


class _UploadHandle(_lib.Handle):
    version: int  # of the files that the daemon has under it


class UploadedAdapter(Adapter):
    """An adapter that belongs to one client. Get one from `Model.upload_adapter()`.

    It keeps a copy of its bytes, and sends them again whenever the daemon lacks them: after a restart, a fork, or a
    load of the model. Versions number the replacements, so that a thread which sends old bytes meanwhile does no harm.
    """

    def __init__(self, model: Model, connection: Connection, name: str, files: AdapterFiles) -> None:
        self.model, self.name = model, name
        self._latest: tuple[int, AdapterFiles] | None = 0, files
        self._open_again(connection)

    def replace(self, source: AdapterSource, config: Any = None) -> None:
        """Gives the adapter other weights, in all layers at once. The arguments are as for `Model.upload_adapter()`.

        Requests in flight finish on the old weights. A failure changes nothing.
        """
        self._replace(_adapter_files.read(source, config))

    def close(self) -> None:
        """Frees the daemon's copy and this one. Dropping the last reference does so too."""
        self._latest = None
        if connection := self.model.client._connection:
            connection.handles.pop(self, None)

    def _replace(self, files: AdapterFiles) -> None:
        def send(connection: Connection) -> None:
            version = self._files()[0] + 1
            handle = self._overwrite(connection, version, files) or self._upload(connection, version, files)
            self._adopt(connection, handle)
            self._latest = version, files

        # All of send() runs on after a KeyboardInterrupt, so the daemon and this object still agree.
        self.model.client._persist(lambda connection: _lib.interruptibly(lambda: send(connection)))

    def _files(self) -> tuple[int, AdapterFiles]:
        if latest := self._latest:
            return latest
        raise invalid(f"the adapter {self.name} is closed")

    def _overwrite(self, connection: Connection, version: int, files: AdapterFiles) -> _UploadHandle | None:
        """Returns None if the daemon has nothing to replace."""
        handle = connection.handles.get(self)
        if not isinstance(handle, _UploadHandle):
            return None
        try:
            _lib.check(_lib.adapter_replace, handle, files.struct())
        except WrongWeightsError:
            return None
        handle.version = version
        return handle

    def _upload(self, connection: Connection, version: int, files: AdapterFiles) -> _UploadHandle:
        def send(model: _lib.Handle) -> _UploadHandle:
            pointer = _lib.fetch(_lib.adapter_upload, model, _lib.c_string(self.name), files.struct())
            handle = _UploadHandle(pointer, _lib.adapter_close, model)
            handle.version = version
            return handle

        return self.model._with_handle(connection, send)

    def _handle(self, connection: Connection) -> _lib.Handle:
        handle = connection.handles.get(self)
        is_current = isinstance(handle, _UploadHandle) and handle.version >= self._files()[0]
        return handle if handle and is_current else self._open_again(connection)

    def _open_again(self, connection: Connection) -> _lib.Handle:
        connection.handles.pop(self, None)  # the quota may not have room for two
        handle = _lib.interruptibly(lambda: self._upload(connection, *self._files()))
        self._adopt(connection, handle)
        return handle
