"""The plugin that gives vLLM's routed experts to the daemon. vLLM loads it in each of its processes."""

import warnings

import vllm
from vllm.model_executor import model_loader
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

from . import _experts, _loader

_TESTED_VERSION = "0.35.0"


def register() -> None:
    if vllm.__version__.partition("+")[0] != _TESTED_VERSION:
        warnings.warn(f"moed's plugin is made for vLLM {_TESTED_VERSION}, and this is {vllm.__version__}", stacklevel=1)

    # vLLM's register_oot() replaces a class by its name, and would miss the subclasses that models define.
    RoutedExperts._get_quant_method = _experts.method_chooser(RoutedExperts._get_quant_method)
    loaders = model_loader._LOAD_FORMAT_TO_MODEL_LOADER
    loaders |= {name: type(stock.__name__, (_loader.Loader, stock), {}) for name, stock in loaders.items()}
