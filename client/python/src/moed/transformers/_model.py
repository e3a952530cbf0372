"""What a transformers model does differently once its experts are in the daemon."""

from __future__ import annotations

import copyreg
import dataclasses
import os
import re
from pathlib import Path
from typing import Any, ClassVar, NoReturn

from torch import nn

from .._errors import invalid, unsupported, wrong_weights
from .._model import Adapter, Model
from ..torch import Experts
from . import _checkpoint, _lora, _split
from ._weights import is_expert


@dataclasses.dataclass(frozen=True)
class _LoadedAdapter:
    local: dict[str, _lora.Update]
    remote: Adapter | None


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
        self._matrix_shapes = {
            f"{path}.weight": weight.shape
            for path, module in self.named_modules()
            if (weight := module._parameters.get("weight")) is not None and weight.dim() == 2
            if not isinstance(module, nn.Embedding)
        }
        self._adapters: dict[str, _LoadedAdapter] = {}
        self._chosen_adapter: str | None = None
        self._applied_adapter: str | None = None
        self.register_load_state_dict_pre_hook(_refuse_expert_tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        """pickle finds a class by its name, and this one has the name of its base."""
        for module in self.modules():
            if type(module).__name__ == "Llama4TextMoe":  # so has the class that _split gives these blocks
                copyreg.pickle(type(module), _reduce_llama4_block)
        return _blank_model, (type(self).__bases__[1], self.moed, self._folder, self._needless_tensors), vars(self)

    def load_adapter(self, path_or_hub_id: str | os.PathLike[str], adapter_name: str | None = None) -> str:
        """Loads a PEFT LoRA folder, switches to it, and returns its name.

        If it changes routed experts, the daemon must hold it too. The name defaults to the daemon's name for it, or
        else to "default".
        """
        folder = _checkpoint.locate(path_or_hub_id, "adapter_config.json")
        description = _checkpoint.inspect(self._folder, "--adapter", folder)
        local, changes_experts = _lora.read(folder, self, self._matrix_shapes)
        remote = _open_same_adapter(self.moed, adapter_name, folder, description) if changes_experts else None
        name = adapter_name or (remote.name if remote else "default")
        if name in self._adapters:
            raise invalid(f"an adapter named {name} is loaded already")
        self._adapters[name] = _LoadedAdapter(local, remote)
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
        """Forgets adapters in this process. The daemon keeps its part."""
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

    def _apply_adapter(self, name: str | None) -> None:
        if self._applied_adapter:
            _lora.remove(self, self._adapters[self._applied_adapter].local)
        adapter = self._adapters[name] if name else _LoadedAdapter({}, None)
        _lora.apply(self, adapter.local)
        for module in self.modules():
            if isinstance(module, Experts):
                module.adapter = adapter.remote
        self._applied_adapter = name


def served_class(base: type[Any], remote: Model, folder: Path, needless_tensors: set[str]) -> Any:
    """transformers finds a model's conversions and attention by its class's name and module, so those are kept."""
    members = {"__module__": base.__module__, "moed": remote, "_folder": folder, "_needless_tensors": needless_tensors}
    return type(base.__name__, (ServedModel, base), members)


def _blank_model(*class_arguments: Any) -> Any:
    return object.__new__(served_class(*class_arguments))


def _reduce_llama4_block(block: nn.Module) -> tuple[Any, ...]:
    return _blank_llama4_block, type(block).__bases__, vars(block)


def _blank_llama4_block(dense: Any) -> nn.Module:
    return object.__new__(_split._sparse_llama4(dense))


def _refuse_expert_tensors(_model: nn.Module, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """PEFT loads an adapter through load_state_dict(), and only warns of the tensors that find no module."""
    for name in tensors:
        if name.startswith(prefix) and is_expert(name):
            raise unsupported(
                f"{name} belongs to the experts, which are in moed, and would be dropped. For an adapter, start moed "
                "with --adapter NAME=DIR and call model.load_adapter(DIR)"
            )


def _open_same_adapter(model: Model, name: str | None, folder: Path, description: _checkpoint.Json) -> Adapter:
    ours = description["adapter"]
    fingerprint, identity = ours["fingerprint"], ours["identity"]
    held = next(entry for entry in model.client.models()["models"] if entry["name"] == model.name)["adapters"]
    matches = [
        entry["name"]
        for entry in held
        if (entry["fingerprint"], entry.get("identity", identity)) == (fingerprint, identity)
    ]
    if matches:
        adapter = model.adapter(name if name and name in matches else matches[0])
        if adapter.fingerprint == int(fingerprint, 16) and adapter.identity in (None, int(identity, 16)):
            adapter.identity = int(identity, 16)  # for a later daemon, if this one gives none
            return adapter
    others = ", ".join(entry["name"] for entry in held) or "none"
    raise wrong_weights(
        f"the daemon does not hold the adapter {folder} (for {model.name} it has {others}); start it with "
        f"--adapter {name or 'NAME'}={folder}"
    )
