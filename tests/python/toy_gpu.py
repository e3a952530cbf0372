"""A toy array library on the stand-in driver, which PyTorch cannot use.

The stand-in puts off a queued copy for as long as it may, so a missing wait gives wrong output.
"""

import contextlib
import ctypes
import re
from ctypes import byref, c_size_t, c_uint64, c_void_p

import numpy as np

from moed import _cuda, _numpy, _places
from support import ROOT

VERSIONS = dict(re.findall(r"X\((\w+), (\d+)\)", (ROOT / "common/cuda_driver.h").read_text()))
DRIVER = ctypes.CDLL("libcuda.so.1")


def cu(name, *arguments):
    function = c_void_p()
    assert (
        DRIVER.cuGetProcAddress_v2(f"cu{name}".encode(), byref(function), int(VERSIONS[name]), c_uint64(0), None) == 0
    )
    assert ctypes.CFUNCTYPE(ctypes.c_int)(function.value)(*arguments) == 0, name


class Array:
    """Memory that is touched only in the order of a stream."""

    is_cuda = True

    def __init__(self, address, shape, dtype):
        self.address, self.shape, self.dtype = address, shape, np.dtype(dtype)
        self.size = c_size_t(self.dtype.itemsize * int(np.prod(shape)))

    def host(self):
        return np.ndarray(self.shape, self.dtype, (ctypes.c_char * self.size.value).from_address(self.address))


class Gpu(_numpy._NumpyPlace):
    def __init__(self):
        context = c_void_p()
        cu("Init", 0)
        cu("DevicePrimaryCtxRetain", byref(context), 0)
        cu("CtxSetCurrent", context)
        self.streams, self.pinned, self.waits, self.capturing = [], set(), 0, False
        self.gpu = self
        self.new_stream()

    def new_stream(self):
        self.streams.append(c_void_p())
        cu("StreamCreate", byref(self.streams[-1]), 1)

    def empty(self, shape, dtype):
        array, address = Array(0, shape, dtype), c_void_p()
        cu("MemHostAlloc", byref(address), c_size_t(array.size.value or 1), 0)
        array.address = address.value
        array.on_device = False
        return array

    def produce(self, values):
        """An array that is complete only once the current stream gets there."""
        source, array = self.empty(values.shape, values.dtype), self.empty(values.shape, values.dtype)
        source.host()[...] = values
        if values.size:
            self.copy_in(array, source)
        return array

    def consume(self, array):
        cu("CtxSynchronize")
        return array.host().copy()

    def copy_in(self, view, array):
        device, stream = c_uint64(view.address), self.streams[-1]
        if not view.on_device or array.on_device:
            cu("MemAlloc", byref(device), view.size)
        if array.on_device:
            array = self.copy_out(array)
        cu(
            "MemcpyHtoDAsync",
            c_uint64(view.address) if view.on_device else device,
            c_void_p(array.address),
            view.size,
            stream,
        )
        if not view.on_device:
            cu("MemcpyDtoHAsync", c_void_p(view.address), device, view.size, stream)

    def copy_out(self, view):
        array = self.empty(view.shape, view.dtype)
        if view.on_device:
            cu("MemcpyDtoHAsync", c_void_p(array.address), c_uint64(view.address), view.size, self.streams[-1])
        else:
            self.copy_in(array, view)
        return array

    def view(self, slot, region):
        array = Array(slot.address + region.offset, region.shape, region.dtype)
        array.on_device = slot.on_device
        return array

    def current_stream(self):
        return self.streams[-1].value

    def current(self):
        return contextlib.nullcontext()

    def follow(self, stream):
        event = c_void_p()
        cu("EventCreate", byref(event), 2)
        cu("EventRecord", event, c_void_p(stream))
        cu("StreamWaitEvent", self.streams[-1], event, 0)

    def dense(self, array):
        return array

    def empty_like(self, array):
        return self.empty(array.shape, array.dtype)

    def address(self, array):
        return array.address

    @contextlib.contextmanager
    def capture(self):
        """Yields a function that replays the graph. As in torch, the capture has a stream of its own."""
        graph, executable = c_void_p(), c_void_p()
        cu("CtxSynchronize")
        self.new_stream()
        cu("StreamBeginCapture", self.streams[-1], 0)
        self.capturing = True
        try:
            yield lambda: cu("GraphLaunch", executable, self.streams[-1])
        finally:
            self.capturing = False
            cu("StreamEndCapture", self.streams.pop(), byref(graph))
        cu("GraphInstantiateWithFlags", byref(executable), graph, c_uint64(0))

    @contextlib.contextmanager
    def held(self):
        """The current stream stands still meanwhile."""
        flag = self.empty((1,), "uint32")
        flag.host()[0] = 0
        cu("StreamWaitValue32", self.streams[-1], c_uint64(flag.address), 1, 0)
        try:
            yield
        finally:
            flag.host()[0] = 1

    def is_capturing(self):
        return self.capturing

    def synchronize(self, stream):
        self.waits += 1
        cu("CtxSynchronize") if stream is None else cu("StreamSynchronize", c_void_p(stream))

    def pin(self, address, size):
        cu("MemHostRegister", c_void_p(address), c_size_t(size), 0)
        self.pinned.add(address)

    def unpin(self, address):
        cu("MemHostUnregister", c_void_p(address))
        self.pinned.remove(address)

    def new_slot(self, client, size):
        return _cuda.new_slot(self, self.shares_gpu, client, size)


def install(monkeypatch):
    gpu = Gpu()

    def find(_array, uuid):
        gpu.shares_gpu = uuid is not None
        return gpu

    monkeypatch.setitem(_places.FINDERS, Array, find)
    return gpu
