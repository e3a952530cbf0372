"""What a transformers model does differently once its experts are in the daemon."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import torch
from torch import nn

from .. import _adapter_files
from .._errors import invalid, unsupported
from .._model import Model
from . import _adapters, _checkpoint, _lora, _lora_names, _routing, _row_adapters, _split
from ._adapters import NO_ADAPTER, LoadedAdapter
from ._weights import is_expert

_BASE = "__base__"  # PEFT's name for no adapter


class ServedModel(nn.Module):
    """Mixed into the model's class. The adapter methods replace transformers' own, and do not need PEFT."""

    moed: ClassVar[Model]
    """The daemon's side of this model."""

    _folder: ClassVar[Path]
    _needless_tensors: ClassVar[set[str]]

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        _split.split(self, self.moed)
        ignored = getattr(self, "_keys_to_ignore_on_load_unexpected", None) or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored, *(f"^{re.escape(n)}$" for n in self._needless_tensors)}
        self._weight_shapes = _lora_names.weight_shapes(self)
        self._adapters: dict[str, LoadedAdapter] = {}
        self._chosen_adapter: str | None = None
        self._applied_adapter: str | None = None
        self.register_load_state_dict_pre_hook(_refuse_expert_tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one has the name of its base."""
        return _blank_model, (type(self).__bases__[1], self.moed, self._folder, self._needless_tensors), vars(self)

    def __call__(self, *arguments: Any, adapter_names: Sequence[str] | None = None, **keywords: Any) -> Any:
        """As in PEFT, `adapter_names` has an adapter's name or "__base__" for each row of the batch."""
        if adapter_names is None:
            output = super().__call__(*arguments, **keywords)
        else:
            with self._adapters_by_row(adapter_names, arguments, keywords):
                output = super().__call__(*arguments, **keywords)
        if not torch.compiler.is_compiling():
            self.moed.client._streams.finish()  # On a GPU, a failure must not leave the model as NaN logits.
        return output

    def generate(self, *arguments: Any, adapter_names: Sequence[str] | None = None, **keywords: Any) -> Any:
        """As transformers' own, with `adapter_names` as in a call of the model."""
        generate = super().generate  # type: ignore[misc]
        if adapter_names is None:
            return generate(*arguments, **keywords)
        with self._adapters_by_row(adapter_names, arguments, keywords):
            return generate(*arguments, **keywords)

    def record_routing(self) -> contextlib.AbstractContextManager[_routing.RoutingRecord]:
        """Records which experts each token chooses in this thread, until the `with` block ends."""
        return _routing.recording(self)

    def load_adapter(
        self,
        path_or_hub_id: str | os.PathLike[str] | None = None,
        adapter_name: str | None = None,
        *,
        adapter_state_dict: Mapping[str, Any] | None = None,
        peft_config: Any = None,
        hotswap: bool = False,
    ) -> str:
        """Loads a LoRA adapter from a PEFT folder, or from a state dict and its config, and returns its name.

        The experts' part is uploaded, unless the daemon holds the same folder. The name defaults to the daemon's name
        for that, or else to "default". The model switches to a new adapter. With `hotswap`, the weights replace those
        of a loaded adapter instead, wholly or not at all.
        """
        if (path_or_hub_id is None) == (adapter_state_dict is None):
            raise invalid("give either a folder or adapter_state_dict")
        name = adapter_name or "default"
        source: Any = adapter_state_dict
        if path_or_hub_id is not None:
            source = _checkpoint.locate(path_or_hub_id)
        if hotswap:
            self._swap_adapter(self._known(name)[0], _adapter_files.read(source, peft_config))
            return name

        if isinstance(source, Path) and peft_config is None:
            adapter = _adapters.from_folder(self, source, adapter_name)
        else:
            adapter = _adapters.from_files(self, _adapter_files.read(source, peft_config), name)
        name = adapter_name or (adapter.remote.name if adapter.remote else name)
        if name in self._adapters:
            raise invalid(f"an adapter named {name} is loaded already; hotswap=True would replace its weights")
        self._adapters[name] = adapter
        self.set_adapter(name)
        return name

    def set_adapter(self, adapter_name: str | list[str]) -> None:
        """Switches to a loaded adapter. This holds for every thread that uses the model."""
        names = self._known(adapter_name)
        if len(names) != 1:
            raise unsupported(f"moed applies one adapter at a time, not {len(names)}")
        self._chosen_adapter = names[0]
        self.enable_adapters()

    def disable_adapters(self) -> None:
        self._apply_adapter(None)

    def enable_adapters(self) -> None:
        """Goes back to the adapter that was last loaded or set."""
        self._apply_adapter(self._chosen_adapter)

    def active_adapters(self) -> list[str]:
        return [self._applied_adapter] if self._applied_adapter else []

    def delete_adapter(self, adapter_names: str | list[str]) -> None:
        """Forgets adapters. The daemon frees what was uploaded, and keeps what the operator has loaded."""
        for name in set(self._known(adapter_names)):
            if name == self._chosen_adapter:
                self._chosen_adapter = None
                self.disable_adapters()
            del self._adapters[name]

    def add_adapter(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported("moed serves inference only, so a new adapter could not be trained; use load_adapter()")

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise unsupported(f"this model's experts are in moed, so it would be saved without them; copy {self._folder}")

    push_to_hub = save_pretrained

    def _known(self, adapter_names: str | list[str]) -> list[str]:
        names = [adapter_names] if isinstance(adapter_names, str) else adapter_names
        for name in names:
            if name not in self._adapters:
                raise invalid(f"no adapter named {name} is loaded; there is {', '.join(self._adapters) or 'none'}")
        return names

    def _swap_adapter(self, name: str, files: _adapter_files.AdapterFiles) -> None:
        with self._without_adapter():
            self._adapters[name] = _adapters.from_files(self, files, name, self._adapters[name])

    @contextlib.contextmanager
    def _without_adapter(self) -> Iterator[None]:
        applied = self._applied_adapter
        self._apply_adapter(None)
        try:
            yield
        finally:
            self._apply_adapter(applied)

    @contextlib.contextmanager
    def _adapters_by_row(self, names: Sequence[str], arguments: Any, keywords: dict[str, Any]) -> Iterator[None]:
        self._known([name for name in names if name != _BASE])
        _row_adapters.check_batch(len(names), arguments, keywords)
        adapters = [self._adapters.get(name, NO_ADAPTER) for name in names]
        with self._without_adapter(), _row_adapters.applied(self, adapters):
            yield

    def _apply_adapter(self, name: str | None) -> None:
        if self._applied_adapter:
            _lora.remove(self, self._adapters[self._applied_adapter].local)
        adapter = self._adapters[name] if name else NO_ADAPTER
        _lora.apply(self, adapter.local)
        for experts in _split.adapted_experts(self):
            experts.adapter = adapter.remote
        self._applied_adapter = name


def served_class(base: type[Any], remote: Model, folder: Path, needless_tensors: set[str]) -> Any:
    """transformers finds a model's conversions and attention by its class's name and module, so those are kept."""
    members = {"__module__": base.__module__, "moed": remote, "_folder": folder, "_needless_tensors": needless_tensors}
    return type(base.__name__, (ServedModel, base), members)


def _blank_model(*class_arguments: Any) -> Any:
    return object.__new__(served_class(*class_arguments))


def _refuse_expert_tensors(_model: nn.Module, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """PEFT loads an adapter through load_state_dict(), and only warns of the tensors that find no module."""
    for name in tensors:
        if name.startswith(prefix) and is_expert(name):
            raise unsupported(
                f"{name} belongs to the experts, which are in moed, and would be dropped. For an adapter, call "
                "model.load_adapter(DIR)"
            )
