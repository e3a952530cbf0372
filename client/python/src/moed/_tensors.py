"""torch tensors, on the CPU and on CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from . import _cuda, _derivatives, _lib
from ._errors import unsupported
from ._layout import Region
from ._slot import Place, Slot

_FORKED_WITHOUT_EXEC = 0x40  # Linux's flag


@functools.cache
def _find_openmp(pid: int) -> int | None:
    """A process may have several runtimes, and torch's is among the dependencies of its own library. After a fork,
    GNU's would wait for ever for the parent's threads."""
    flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return ctypes.cast(parallel, ctypes.c_void_p).value if parallel and not flags & _FORKED_WITHOUT_EXEC else None


def _typed_view(memory: torch.Tensor, region: Region) -> torch.Tensor:
    return memory[region.offset : region.offset + region.size].view(region.dtype).view(region.shape)


# Views outlive the call, and one that was made in inference mode could not be written outside it.
@torch.inference_mode(False)
def _host_view(slot: Slot, region: Region) -> torch.Tensor:
    return _typed_view(torch.frombuffer(slot.host_memory(), dtype=torch.uint8), region)


class _CpuSlot(Slot):
    def view(self, region: Region) -> Any:
        return _host_view(self, region)

    def write(self, views: Sequence[Any], arrays: Sequence[Any], may_block: bool) -> None:
        for view, array in zip(views, arrays, strict=True):
            view.copy_(array.detach() if array.requires_grad else array)

    def read(self, view: Any) -> Any:
        return view.clone()


class _DeviceMemory:
    def __init__(self, slot: Slot) -> None:
        self.__cuda_array_interface__ = {
            "version": 2,
            "typestr": "|u1",
            "shape": (slot.size,),
            "data": (slot.address, False),
        }


class _Gpu:
    """A `_cuda.Gpu`."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._streams: dict[int, torch.cuda.Stream] = {}  # torch has a small, fixed pool of them

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with torch.cuda.device(self.device):
            torch.cuda.current_stream().query()  # A new thread has no context before it calls the runtime.
            yield

    def follow(self, stream: int) -> None:
        torch.cuda.current_stream(self.device).wait_stream(self._streams[stream])

    def current_stream(self) -> int:
        stream = torch.cuda.current_stream(self.device)
        self._streams[stream.cuda_stream] = stream
        return int(stream.cuda_stream)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return torch.cuda.is_current_stream_capturing()

    def synchronize(self, stream: int | None) -> None:
        if stream is None:
            torch.cuda.synchronize(self.device)
        else:
            self._streams[stream].synchronize()

    def pin(self, address: int, size: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, size, 0))

    def unpin(self, address: int) -> None:
        with torch.cuda.device(self.device):
            torch.cuda.check_error(torch.cuda.cudart().cudaHostUnregister(address))

    @torch.inference_mode(False)
    def view(self, slot: _cuda.CudaSlot, region: Region) -> Any:
        if not slot.on_device:
            return _host_view(slot, region)
        return _typed_view(torch.as_tensor(_DeviceMemory(slot), device=self.device), region)

    def copy_in(self, view: Any, array: Any) -> None:
        # A copy from any other device would not be in the order of this one's stream.
        view.copy_(array.detach().to(self.device), non_blocking=True)

    def copy_out(self, view: Any) -> Any:
        return view.to(self.device, non_blocking=True, copy=True)

    def dense(self, array: Any) -> Any:
        return (array if array.device == self.device else array.to(self.device)).contiguous()

    def empty_like(self, array: Any) -> Any:
        return array.new_empty(array.shape)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())


class _CpuPlace(Place):
    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def dtype_name(self, dtype: Any) -> str:
        if not isinstance(dtype, torch.dtype):
            raise TypeError(f"x is a torch tensor, so {dtype!r} cannot be used with it")
        return str(dtype).removeprefix("torch.")

    def new_slot(self, client: _lib.Handle, size: int) -> Slot:
        return _CpuSlot(client, _lib.BUFFER_HOST, size)

    def threads(self) -> tuple[int, int | None]:
        return torch.get_num_threads(), _find_openmp(os.getpid())

    def check_derivatives(self, inputs: Sequence[Any]) -> bool:
        _derivatives.refuse_tangents(inputs)
        return torch.is_grad_enabled() and any(getattr(array, "requires_grad", False) for array in inputs)

    def track_gradients(self, output: Any, inputs: Sequence[Any]) -> Any:
        return _derivatives.without_backward(output, inputs) if output.is_floating_point() else output


class _CudaPlace(_CpuPlace):
    gpu: _Gpu

    def __init__(self, device: torch.device, daemon_uuid: str | None) -> None:
        self.gpu = _Gpu(device)
        self._shares_gpu = daemon_uuid == f"GPU-{torch.cuda.get_device_properties(device).uuid}"

    def new_slot(self, client: _lib.Handle, size: int) -> Slot:
        return _cuda.new_slot(self.gpu, self._shares_gpu, client, size)


_CPU = _CpuPlace()
_cuda_place = functools.cache(_CudaPlace)


def place_of(x: torch.Tensor, daemon_uuid: str | None) -> Place:
    if x.is_cpu:
        return _CPU
    if x.is_cuda:
        return _cuda_place(x.device, daemon_uuid)
    raise unsupported(f"x is on the device {x.device}, and moed takes tensors on the CPU or on CUDA")
