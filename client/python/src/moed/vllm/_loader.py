"""Builds a vLLM model without its routed experts, keeps their tensors from it, and checks that none stayed behind."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, cast

import torch
from vllm.logger import init_logger
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models.utils import extract_layer_index

from .. import __version__, _settings
from .._errors import unsupported, wrong_weights
from .._model import Model
from ..torch import Experts
from ..transformers import _checkpoint, _load
from ..transformers._weights import is_expert
from . import _steps
from ._experts import MoedMethod, take_over

Weights = Iterable[tuple[str, torch.Tensor]]

_logger = init_logger("vllm.moed")  # vLLM shows only the loggers below its own

_LOAD_FORMATS = ("auto", "hf", "safetensors")

# The subclasses here differ only in how they load weights. Others renumber the experts, or add arithmetic.
_PLAIN_LAYERS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")


class Loader(BaseModelLoader):  # type: ignore[misc]
    """Mixed into each of vLLM's loaders."""

    _takeover: _Takeover | None = None  # while it loads a model

    def load_model(self, vllm_config: Any, model_config: Any, *arguments: Any, **keywords: Any) -> Any:
        if not _is_prediction_head(vllm_config, model_config):
            self._takeover = _Takeover(vllm_config, model_config, self.load_config.load_format)
        token = take_over.set(self._takeover.take if self._takeover else lambda _: None)
        try:
            return super().load_model(vllm_config, model_config, *arguments, **keywords)
        finally:
            take_over.reset(token)
            self._takeover = None

    def create_model(self, vllm_config: Any, model_config: Any, *arguments: Any, **keywords: Any) -> Any:
        model = super().create_model(vllm_config, model_config, *arguments, **keywords)
        if self._takeover:
            self._takeover.finish(model)
        return model

    def get_all_weights(self, model_config: Any, model: Any) -> Weights:
        """vLLM also calls this to reload a model, perhaps from another checkpoint."""
        if not (takeover := getattr(model, "_moed_takeover", None)):
            return cast(Weights, super().get_all_weights(model_config, model))
        checked = copy.copy(model_config)
        checked.model = str(takeover.check_folder(model_config))
        return ((name, tensor) for name, tensor in super().get_all_weights(checked, model) if not is_expert(name))


class _Takeover:
    """The experts of one model. It does nothing until vLLM builds an MoE layer, so a dense model needs no daemon."""

    def __init__(self, vllm_config: Any, model_config: Any, load_format: str) -> None:
        self._vllm_config, self._model_config, self._load_format = vllm_config, model_config, load_format
        self._settings = _settings.read()
        self._layers: dict[int, _checkpoint.Json] = {}  # as the checkpoint describes them
        self._remote: Model | None = None  # only the first tensor-parallel rank has one
        self._taken: set[int] = set()

    def take(self, layer: Any) -> MoedMethod:
        moe = layer.moe_config
        if not self._layers:
            self._open(is_first_rank=moe.tp_rank == moe.ep_rank == 0)
        if type(layer).__name__ not in _PLAIN_LAYERS:
            raise unsupported(f"moed cannot take over {layer.layer_name}, which is a {type(layer).__name__}")
        number = extract_layer_index(layer.layer_name)
        if number not in self._layers or number in self._taken:
            raise unsupported(f"vLLM has experts in {layer.layer_name}, which moed does not find in the checkpoint")
        count = moe.num_experts + layer.expert_map_manager.num_fused_shared_experts
        stored = self._layers[number]["experts"] - self._layers[number]["identity_experts"]
        if count != stored:
            raise wrong_weights(f"vLLM has {count} experts in {layer.layer_name}, and the checkpoint {stored}")
        self._taken.add(number)

        if not self._remote:
            return MoedMethod(moe, None)
        experts = Experts(self._remote, number)
        experts.priority = self._settings.priority
        return MoedMethod(moe, experts)

    def finish(self, model: Any) -> None:
        """A model may have experts of a class of its own, which take() never sees."""
        for name, parameter in model.named_parameters():
            if re.search(r"expert|moe" if parameter.dim() > 2 else r"\.experts\.\d", name):
                raise unsupported(f"moed could not take over the experts of {type(model).__name__}: vLLM keeps {name}")
        if not self._taken:
            return
        stage = range(*self._model_config.get_layers_start_end_indices(self._vllm_config.parallel_config))
        if missed := (self._layers.keys() & stage) - self._taken:
            raise unsupported(f"moed could not take over the experts in layer {min(missed)} of {type(model).__name__}")

        for module in model.modules():
            if isinstance(module, MoERunner):
                module.routed_experts.quant_method.watch(module.router)
        load_weights = model.load_weights
        model.load_weights = lambda weights: load_weights(_refuse_experts(weights))
        model._moed_takeover = self
        self._vllm_config.additional_config["moed"] = __version__  # a part of the key of vLLM's compile cache
        if self._remote:
            _steps.watch(self._remote)
            _logger.info("moed runs the experts of %d layers, as its model %s", len(self._taken), self._remote.name)

    def check_folder(self, model_config: Any) -> Path:
        folder = _locate(model_config)
        if folder != self._folder:
            if _identities(_checkpoint.inspect(folder)["layers"]) != _identities(self._layers.values()):
                raise wrong_weights(f"{folder} has other experts than {self._folder}, whose experts moed runs")
        return folder

    def _open(self, is_first_rank: bool) -> None:
        _refuse_options(self._vllm_config, self._load_format)
        self._folder = _locate(self._model_config)
        description = _checkpoint.inspect(self._folder)
        config = self._model_config.hf_config
        _load.refuse_other_arithmetic(config, type(config).from_pretrained(self._folder))
        if is_first_rank:
            self._remote = _load.open_model(self._settings.connect(), self._settings.name, self._folder, description)
        self._layers = {layer["layer"]: layer for layer in description["layers"]}


def _locate(model_config: Any) -> Path:
    return _load.locate_model(model_config.model_weights or model_config.model, model_config.revision)


def _identities(layers: Iterable[_checkpoint.Json]) -> dict[int, str]:
    return {layer["layer"]: layer["identity"] for layer in layers}


def _is_prediction_head(vllm_config: Any, model_config: Any) -> bool:
    """The daemon does not serve the extra layers that draft tokens, as for MTP or EAGLE, so vLLM keeps those."""
    drafts = vllm_config.speculative_config
    if not drafts or drafts.method == "draft_model":
        return False
    return model_config is drafts.draft_model_config and model_config is not drafts.target_model_config


def _refuse_options(vllm_config: Any, load_format: str) -> None:
    parallel = vllm_config.parallel_config
    refusals = {
        f"--load-format {load_format}": load_format not in _LOAD_FORMATS,
        "--enable-lora": vllm_config.lora_config is not None,
        "--enable-eplb": parallel.enable_eplb,
        "--data-parallel-size": parallel.data_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
    }
    for option, is_set in refusals.items():
        if is_set:
            raise unsupported(f"vLLM's {option} cannot be used when moed holds the experts; see docs/vllm.md")


def _refuse_experts(weights: Weights) -> Iterator[tuple[str, torch.Tensor]]:
    """A trainer may send new weights to a running model, and some models skip the names that they do not know."""
    for name, tensor in weights:
        if is_expert(name):
            raise unsupported(f"{name} belongs to the experts, which are in moed, so vLLM cannot update it")
        yield name, tensor
