"""A plugin that lets vLLM's CUDA wheel run on a CPU, by giving it its missing C++ kernels in plain torch.

vLLM's makers publish no CPU build on PyPI. Its engine, scheduler, loaders, models and routers are all unchanged.
"""

from typing import Any

import torch
from torch import Tensor


def _write_cache(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
    """A cache is [blocks, heads, block size, head size], and a slot of -1 is padding."""
    rows = (slots >= 0).nonzero()[:, 0]
    blocks, places = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[blocks, :, places], values[blocks, :, places] = key[rows], value[rows]


def _attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    scale: float,
    sliding_window: int,
    block_table: Tensor,
    s_aux: Tensor | None,
    **others: Any,
) -> None:
    assert others["causal"] and others["alibi_slopes"] is None and not others["softcap"]
    starts = query_start_loc.tolist()
    for start, end, length, table in zip(starts, starts[1:], seq_lens.tolist(), block_table, strict=False):
        blocks = table[: -(-length // key_cache.shape[2])]
        keys, values = (
            cache[blocks]
            .transpose(0, 1)
            .flatten(1, 2)[:, :length]
            .repeat_interleave(query.shape[1] // cache.shape[1], 0)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,hkd->hqk", query[start:end].float(), keys.float()) * scale
        age = torch.arange(length - (end - start), length)[:, None] - torch.arange(length)
        scores.masked_fill_((age < 0) | (age >= (sliding_window if sliding_window > 0 else length)), -torch.inf)
        if s_aux is not None:  # gpt-oss's attention sinks
            scores = torch.cat([scores, s_aux.float()[:, None, None].expand(-1, end - start, 1)], -1)
        output[start:end] = torch.einsum("hqk,hkd->qhd", scores.softmax(-1)[..., :length], values.float())


def _run_experts(y: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *arguments: Any) -> None:
    """vLLM's own experts, for the runs without moed."""
    gate_up_bias, down_bias, weights, ids, activation, _, weighs_inputs = arguments
    assert (gate_up_bias, down_bias, activation, weighs_inputs) == (None, None, "silu", False)
    y.zero_()
    for expert in ids.unique().tolist():
        rows, choices = (ids == expert).nonzero(as_tuple=True)
        gate, up = (x[rows] @ gate_up[expert].T).chunk(2, -1)
        y[rows] += torch.nn.functional.silu(gate) * up @ down[expert].T * weights[rows, choices, None]


def register() -> None:
    from vllm import _cpu_ops
    from vllm.model_executor.layers import utils
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe
    from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend

    torch.ops._C.init_cpu_memory_env = lambda _: None  # type: ignore[attr-defined]
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = _write_cache
    _cpu_ops.cpu_attention_with_kv_cache = _attend
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda _: [])
    RotaryEmbedding.forward_cpu = RotaryEmbedding.forward_native
    utils.check_cpu_sgl_kernel = lambda *_: False
    cpu_moe.cpu_prepack_moe_weight = lambda weight, _: weight
    cpu_moe.cpu_fused_moe = _run_experts
    registry._run_in_subprocess = lambda inspect: inspect()  # which would import vLLM again for each architecture
