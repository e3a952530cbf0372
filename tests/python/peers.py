"""The engines that bench_peers.py times. Each runs the routed experts of one GGUF file on given routing."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import gguf
import torch
from transformers import GptOssConfig, Qwen3MoeConfig
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

import moed
from moed import _lib
from moed._future import Request

F32, I32 = int(gguf.GGMLQuantizationType.F32), int(gguf.GGMLQuantizationType.I32)
ROLES = ("gate", "up", "down")


class Problem(NamedTuple):
    layer: int
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor


# An engine prepares a problem, and returns what is to be timed, which gives y.
Engine = Callable[[Problem], Callable[[], torch.Tensor]]


class Stacks(NamedTuple):
    """A layer's tensors in the order of ROLES. Only gpt-oss has biases."""

    matrices: list[Any]
    biases: list[Any]


def make_codes_symmetric(path: Path) -> None:
    """Random Q8_0 has the code -128, which no quantizer writes and ik_llama.cpp misreads."""
    for tensor in gguf.GGUFReader(path, "r+").tensors:
        if tensor.tensor_type == gguf.GGMLQuantizationType.Q8_0:
            codes = tensor.data.view("int8").reshape(-1, 34)[:, 2:]
            codes.clip(-127, None, out=codes)


def read_layers(path: Path, count: int) -> list[Stacks]:
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}

    def find(layer: int, part: str) -> list[Any]:
        return [tensors[name] for role in ROLES if (name := f"blk.{layer}.ffn_{role}_exps.{part}") in tensors]

    return [Stacks(find(layer, "weight"), find(layer, "bias")) for layer in range(count)]


# ---- moed ----


class Moed:
    """Times libmoe as ggml is timed, so without the Python package's copies. Direct calls run on torch's threads."""

    def __init__(self, socket: Path, direct: bool) -> None:
        policy = "always" if direct else "never"
        with mock.patch.dict(os.environ, MOED_DIRECT=policy):
            self.client = moed.connect(socket)
        self.model = self.client.model()

    def __call__(self, problem: Problem) -> Callable[[], torch.Tensor]:
        inputs = {"x": problem.x, "ids": problem.ids, "weights": problem.weights}
        request = PreparedRequest(self.model, _lib.OP_EXPERTS, problem.layer, inputs, {}, blocking=True)
        arguments = request.connection.client, ctypes.byref(request.binding.call), None
        y = torch.zeros_like(problem.x)

        def run() -> torch.Tensor:
            assert moe_run(*arguments) == 0
            ctypes.memmove(y.data_ptr(), request.binding.outputs[0].data_ptr(), y.nbytes)
            return y

        return run

    def close(self) -> None:
        self.client.close()


class PreparedRequest(Request):
    """Has its inputs in shared memory, and is not submitted."""

    def _submit(self, connection: Any, slot: Any, call: _lib.Call, model: _lib.Handle) -> None:
        call.model = model.pointer


moe_run = _lib._function("run", c_int, c_void_p, c_void_p, c_void_p)


# ---- transformers ----


def transformers_module(stacks: Stacks) -> Any:
    gate, up, down = (torch.tensor(tensor.data).view(torch.bfloat16) for tensor in stacks.matrices)
    count, width, hidden = gate.shape
    experts: Any
    with torch.device("meta"):
        if stacks.biases:
            experts = GptOssExperts(GptOssConfig(hidden_size=hidden, intermediate_size=width, num_local_experts=count))
        else:
            experts = Qwen3MoeExperts(
                Qwen3MoeConfig(hidden_size=hidden, moe_intermediate_size=width, num_experts=count)
            )
    if stacks.biases:
        gate_bias, up_bias, down_bias = (torch.tensor(tensor.data).bfloat16() for tensor in stacks.biases)
        state = {
            "gate_up_proj": torch.stack([gate.mT, up.mT], dim=3).flatten(2),
            "gate_up_proj_bias": torch.stack([gate_bias, up_bias], dim=2).flatten(1),
            "down_proj": down.mT.contiguous(),
            "down_proj_bias": down_bias,
        }
    else:
        state = {"gate_up_proj": torch.cat([gate, up], dim=1), "down_proj": down}
    experts.load_state_dict(state, assign=True)
    experts.config._experts_implementation = "grouped_mm"
    return experts


def transformers_engine(layers: list[Stacks]) -> Engine:
    """The layers must be in BF16."""
    modules = [transformers_module(stacks) for stacks in layers]

    def prepare(problem: Problem) -> Callable[[], torch.Tensor]:
        arguments = problem.x.bfloat16(), problem.ids.long(), problem.weights.bfloat16()
        return lambda: modules[problem.layer](*arguments)

    return prepare


# ---- ggml, and ik_llama.cpp's fork of it ----


class ContextOptions(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class GgmlLibrary:
    """Calls ggml_NAME as NAME. Arguments are pointers, sizes or floats, and results pointers, unless `returns`."""

    def __init__(self, path: Path) -> None:
        self.library = ctypes.CDLL(str(path))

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


def ask_for_huge_pages(address: int, size: int) -> None:
    """moed's weights are in huge pages, so its peers get them too."""
    skipped = -address % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(c_void_p(address + skipped), c_size_t(max(size - skipped, 0)), mmap.MADV_HUGEPAGE)


class Ggml:
    """The graph that llama.cpp builds for the experts, with the weights repacked wherever it would repack them."""

    LIBRARY = "libggml-cpu.so"

    def __init__(self, folder: Path, layers: list[Stacks], threads: int) -> None:
        self.g = g = GgmlLibrary(folder / self.LIBRARY)
        self.context, self.weights = g.context(), g.context()
        self.backend = g.backend_cpu_init()
        g.backend_cpu_set_n_threads(self.backend, threads)
        self.plain = g.backend_cpu_buffer_type()
        self.allocator = g.gallocr_new(self.plain)
        self.buffers: list[int] = []
        self.layers = [
            Stacks([self.place_matrix(m) for m in layer.matrices], [self.place(b, self.plain) for b in layer.biases])
            for layer in layers
        ]

    def allocate(self, source: Any, buffer_type: int) -> int:
        g, context = self.g, self.weights
        tensor = g.new_tensor_3d(context, int(source.tensor_type), *[*map(int, source.shape), 1][:3])
        self.buffers.append(g.backend_alloc_ctx_tensors_from_buft(context, buffer_type))
        return int(tensor)

    def place(self, source: Any, buffer_type: int) -> int:
        tensor, size = self.allocate(source, buffer_type), int(source.n_bytes)
        ask_for_huge_pages(self.g.get_data(tensor), size)
        self.g.backend_tensor_set(tensor, source.data.ctypes.data, 0, size)
        return tensor

    def takes(self, buffer_type: int, source: Any) -> bool:
        g, context = self.g, self.context
        x, ids = g.new_tensor_3d(context, F32, int(source.shape[0]), 1, 1), g.new_tensor_2d(context, I32, 1, 1)
        product = g.mul_mat_id(context, self.allocate(source, buffer_type), x, ids)
        return bool(g.backend_supports_op(self.backend, product, returns=c_bool))

    def place_matrix(self, source: Any) -> int:
        g = self.g
        address = g.backend_reg_get_proc_address(g.backend_cpu_reg(), c_char_p(b"ggml_backend_dev_get_extra_bufts"))
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(g.backend_get_device(self.backend))
        repacking = (kind for kind in iter(iter(listed).__next__, None) if self.takes(kind, source))
        return self.place(source, next(repacking, self.plain))

    def project(self, layer: Stacks, role: int, x: int, ids: int) -> int:
        product = self.g.mul_mat_id(self.context, layer.matrices[role], x, ids)
        return int(self.g.add_id(self.context, product, layer.biases[role], ids) if layer.biases else product)

    def middle(self, layer: Stacks, x: int, ids: int) -> int:
        g, both = self.g, (self.context, self.project(layer, 0, x, ids), self.project(layer, 1, x, ids))
        return int(g.swiglu_oai(*both, 1.702, 7.0) if layer.biases else g.swiglu_split(*both))

    def weighted_sum(self, slots: int, weights: int, problem: Problem) -> int:
        g, (rows, hidden), top_k = self.g, problem.x.shape, problem.ids.shape[1]
        weighted = g.mul(self.context, slots, weights)
        total, *rest = (
            g.view_2d(self.context, weighted, hidden, rows, 4 * hidden * top_k, 4 * hidden * k) for k in range(top_k)
        )
        for view in rest:
            total = g.add(self.context, total, view)
        return int(total)

    def __call__(self, problem: Problem) -> Callable[[], torch.Tensor]:
        """Building the graph and copying its inputs are not timed."""
        g, (rows, hidden), top_k = self.g, problem.x.shape, problem.ids.shape[1]
        g.free(self.context)
        self.context = context = g.context()
        x, ids, weights = inputs = (
            g.new_tensor_3d(context, F32, hidden, 1, rows),
            g.new_tensor_2d(context, I32, top_k, rows),
            g.new_tensor_3d(context, F32, 1, top_k, rows),
        )
        for tensor in inputs:
            g.set_input(tensor)
        layer, graph, y = self.layers[problem.layer], g.new_graph(context), torch.zeros_like(problem.x)
        output = self.weighted_sum(self.project(layer, 2, self.middle(layer, x, ids), ids), weights, problem)
        g.set_output(output)
        g.build_forward_expand(graph, output)
        assert g.gallocr_alloc_graph(self.allocator, graph, returns=c_bool)
        for tensor, values in zip(inputs, (problem.x, problem.ids, problem.weights), strict=True):
            g.backend_tensor_set(tensor, values.data_ptr(), 0, values.nbytes)

        def run() -> torch.Tensor:
            assert g.backend_graph_compute(self.backend, graph, returns=c_int) == 0
            g.backend_tensor_get(output, y.data_ptr(), 0, y.nbytes)
            return y

        return run

    def close(self) -> None:
        for buffer in self.buffers:
            self.g.backend_buffer_free(buffer)
        self.g.free(self.context)
        self.g.free(self.weights)
        self.g.gallocr_free(self.allocator)
        self.g.backend_free(self.backend)


class Ik(Ggml):
    """ik_llama.cpp with --run-time-repack, and its default fusions of gate with up and of the weights with the sum."""

    LIBRARY = "libggml.so"
    SILU, SWIGLU_OAI = 10, 14  # of its enum ggml_unary_op

    def place_matrix(self, source: Any) -> int:
        tensor = self.place(source, self.plain)
        self.g.library.iqk_repack_tensor(c_void_p(tensor))
        return tensor

    def middle(self, layer: Stacks, x: int, ids: int) -> int:
        operands = self.context, layer.matrices[1], layer.matrices[0], x, ids
        if layer.biases:
            return int(self.g.moe_up_gate_ext(*operands, layer.biases[1], layer.biases[0], self.SWIGLU_OAI))
        return int(self.g.moe_up_gate(*operands, self.SILU))

    def weighted_sum(self, slots: int, weights: int, problem: Problem) -> int:
        return int(self.g.mul_multi_add(self.context, slots, weights))
