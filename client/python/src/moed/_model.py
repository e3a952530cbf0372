"""Models and adapters. Each names one set of weights, on whatever connection its client has.

A restart of the daemon, or a load, may end a handle. The owner then opens another, and checks that it names the same.
"""

from __future__ import annotations

import errno
import types
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from . import _lib
from ._connection import Connection
from ._errors import NotFoundError, Reason, WrongWeightsError, error, wrong_weights
from ._future import Future, Request, run
from ._layout import Sizes
from ._values import LayerInfo, Options, SubmitOptions, from_struct

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

    from ._client import Client

Array = TypeVar("Array")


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

    def _open_adapter(self, connection: Connection, name: str) -> _lib.Handle:
        handle = self._handle(connection)
        while True:
            try:
                return _open(_lib.adapter_open, _lib.adapter_close, handle, name)
            except WrongWeightsError as failure:
                if failure.reason != Reason.STALE_MODEL:
                    raise
            handle = self._replace_handle(connection)


class Adapter(_Weights):
    """A LoRA adapter in the daemon. Get one from `Model.adapter()`, and pass it as a call's `adapter`."""

    _TITLE = "the adapter "
    _STALE = Reason.STALE_ADAPTER

    def __init__(self, model: Model, connection: Connection, name: str) -> None:
        handle = model._open_adapter(connection, name)
        info = _lib.adapter_describe(handle).contents
        self.model = model
        self.name: str = info.name.decode()
        self.rank: int = info.rank
        self.weight_bytes: int = info.weight_bytes
        self.fingerprint: int = info.fingerprint
        self.identity: int | None = _lib.adapter_identity(handle) or None
        connection.handles[self] = handle

    def __repr__(self) -> str:
        return f"<moed.Adapter {self.name!r} of {self.model.name!r}>"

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
