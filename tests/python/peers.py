"""The engines that bench_peers.py times. Each runs the routed experts of one layer on given routing."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

# Takes x, the ids and the weights, and gives what is to be timed, which gives y.
Engine = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], Callable[[], torch.Tensor]]

GGML_TYPES = {"F32": 0, "Q4_0": 2, "Q8_0": 8, "I32": 26, "BF16": 30, "MXFP4": 39}


def load_experts(folder: Path) -> Any:
    """transformers' module for the one layer of a BF16 checkpoint from `moectl synth`."""
    settings = json.loads((folder / "config.json").read_text())
    config = AutoConfig.for_model(**settings)
    module, prefix, names = {
        "qwen3_moe": (Qwen3MoeExperts, "mlp", ("gate_proj", "up_proj", "down_proj")),
        "mixtral": (MixtralExperts, "block_sparse_moe", ("w1", "w3", "w2")),
        "gpt_oss": (GptOssExperts, "mlp", ()),
    }[config.model_type]
    with torch.device("meta"):
        experts: Any = module(config)
    experts = experts.bfloat16().to_empty(device="cpu").requires_grad_(False)
    with safe_open(folder / "model.safetensors", "pt") as file:
        stem = f"model.layers.0.{prefix}.experts"
        for name, parameter in experts.named_parameters() if not names else ():
            parameter.copy_(file.get_tensor(f"{stem}.{name}"))
        for e in range(len(experts.down_proj) if names else 0):
            gate, up, down = (file.get_tensor(f"{stem}.{e}.{name}.weight") for name in names)
            experts.gate_up_proj[e], experts.down_proj[e] = torch.cat([gate, up]), down
    return experts


def transformers_engine(experts: Any, implementation: str) -> Engine:
    def prepare(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        experts.config._experts_implementation = implementation
        arguments = x.bfloat16(), ids.long(), weights.bfloat16()
        return lambda: experts(*arguments)

    return prepare


class ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class GgmlLibrary:
    """Calls ggml_NAME as NAME. Arguments are pointers, sizes or floats, and results pointers, unless `returns`."""

    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(folder / "libggml-cpu.so"))

    def __getattr__(self, name: str) -> Any:
        def call(*arguments: Any, returns: Any = c_void_p) -> Any:
            function = getattr(self.library, f"ggml_{name}")
            function.restype = returns
            return function(
                *(c_int64(a) if type(a) is int else c_float(a) if type(a) is float else a for a in arguments)
            )

        return call

    def context(self) -> int:
        return int(self.init(ContextOptions(1 << 20, None, True)))


class Ggml:
    """The graph that llama.cpp builds for the experts, with the weights repacked wherever it would repack them."""

    def __init__(self, library: GgmlLibrary, experts: Any, form: str, threads: int) -> None:
        self.g = g = library
        self.backend = g.backend_cpu_init()
        g.backend_cpu_set_n_threads(self.backend, threads)
        self.plain = g.backend_cpu_buffer_type()
        self.allocator = g.gallocr_new(self.plain)
        self.buffers: list[int] = []
        self.context = self.repacked = 0
        self.biases = None
        if isinstance(experts, GptOssExperts):
            both, bias = experts.gate_up_proj.mT, experts.gate_up_proj_bias
            stacks = both[:, ::2], both[:, 1::2], experts.down_proj.mT
            self.biases = [self._place(b[None], "F32") for b in (bias[:, ::2], bias[:, 1::2], experts.down_proj_bias)]
        else:
            stacks = *experts.gate_up_proj.chunk(2, dim=1), experts.down_proj
        self.matrices = [self._place(stack, form) for stack in stacks]

    def _special_buffer_types(self) -> list[int]:
        g = self.g
        address = g.backend_reg_get_proc_address(g.backend_cpu_reg(), c_char_p(b"ggml_backend_dev_get_extra_bufts"))
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(g.backend_get_device(self.backend))
        return list(iter(iter(listed).__next__, None))

    def _place(self, stack: torch.Tensor, form: str) -> int:
        g, (count, rows, columns) = self.g, stack.shape
        for kind in [*self._special_buffer_types(), self.plain] if form != "F32" else [self.plain]:
            context = g.context()
            tensor = g.new_tensor_3d(context, GGML_TYPES[form], columns, rows, count)
            buffer = g.backend_alloc_ctx_tensors_from_buft(context, kind)
            if kind == self.plain:
                break
            x, ids = g.new_tensor_3d(context, 0, columns, 1, 1), g.new_tensor_2d(context, GGML_TYPES["I32"], 1, 1)
            if g.backend_supports_op(self.backend, g.mul_mat_id(context, tensor, x, ids), returns=c_bool):
                self.repacked = True
                break
            g.backend_buffer_free(buffer)
        self.buffers.append(buffer)
        data = torch.empty(count, g.nbytes(tensor, returns=c_size_t) // count, dtype=torch.uint8)
        for matrix, out in zip(stack, data, strict=True):
            wide = matrix.float().contiguous()
            g.quantize_chunk(GGML_TYPES[form], wide.data_ptr(), out.data_ptr(), 0, rows, columns, None)
        g.backend_tensor_set(tensor, data.data_ptr(), 0, data.nbytes)
        return int(tensor)

    def _build(self, x: int, ids: int, weights: int, hidden: int, top_k: int, rows: int) -> int:
        g, context = self.g, self.context

        def project(role: int, source: int) -> int:
            product = g.mul_mat_id(context, self.matrices[role], source, ids)
            return int(g.add_id(context, product, self.biases[role], ids) if self.biases else product)

        gate, up = project(0, x), project(1, x)
        middle = g.swiglu_oai(context, gate, up, 1.702, 7.0) if self.biases else g.swiglu_split(context, gate, up)
        slots = g.mul(context, project(2, middle), weights)
        total, *rest = (
            g.view_2d(context, slots, hidden, rows, 4 * hidden * top_k, 4 * hidden * k) for k in range(top_k)
        )
        for view in rest:
            total = g.add(context, total, view)
        return int(total)

    def __call__(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Building the graph and copying its inputs are not timed."""
        g, (rows, hidden), top_k = self.g, x.shape, ids.shape[1]
        g.free(self.context)
        self.context = context = g.context()
        inputs = (
            g.new_tensor_3d(context, 0, hidden, 1, rows),
            g.new_tensor_2d(context, GGML_TYPES["I32"], top_k, rows),
            g.new_tensor_3d(context, 0, 1, top_k, rows),
        )
        for tensor in inputs:
            g.set_input(tensor)
        output, graph, y = self._build(*inputs, hidden, top_k, rows), g.new_graph(context), torch.zeros_like(x)
        g.set_output(output)
        g.build_forward_expand(graph, output)
        assert g.gallocr_alloc_graph(self.allocator, graph, returns=c_bool)
        for tensor, values in zip(inputs, (x, ids, weights), strict=True):
            g.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)

        def run() -> torch.Tensor:
            assert g.backend_graph_compute(self.backend, graph, returns=c_int) == 0
            g.backend_tensor_get(output, y.data_ptr(), 0, y.nbytes)
            return y

        return run

    def close(self) -> None:
        for buffer in self.buffers:
            self.g.backend_buffer_free(buffer)
        self.g.gallocr_free(self.allocator)
        self.g.backend_free(self.backend)
