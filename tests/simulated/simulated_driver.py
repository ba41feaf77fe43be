"""A libcuda.so.1 for csrc/launch.cpp. It is as strict as NVIDIA's, and runs each kernel's PTX on ptxsim."""

import ctypes
import functools
import re
import subprocess
import tempfile
import threading
from ctypes import c_int, c_uint, c_void_p
from dataclasses import dataclass

import numpy as np
import pytest

from tools.ptxsim.launch import Block, Memory, _load

_CALLS = {
    "cuGetErrorString": (c_int, c_void_p),
    "cuCtxGetDevice": (c_void_p,),
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuModuleLoadData": (c_void_p, c_void_p),
    "cuModuleGetFunction": (c_void_p, c_void_p, c_void_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuStreamIsCapturing": (c_void_p, c_void_p),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p),
}
_C_TYPES = {c_int: "int", c_uint: "unsigned", c_void_p: "void*"}
_REACH = 2**30  # a launch gives no sizes, so bounds are checked only where Triton's own launcher runs


@dataclass
class Function:
    ptx: str
    device: int
    most_shared: int = 48 * 1024


class Driver(threading.local):
    """Each method is the driver's call of that name. A context is its device's number plus one."""

    context = None  # a new thread has none

    def __init__(self, functions, launched):
        self.functions, self.launched = functions, launched  # all threads share these

    def cuGetErrorString(self, _, text):
        ctypes.c_char_p.from_address(text).value = self.error

    def cuCtxGetDevice(self, device):
        assert self.context, "no context"
        c_int.from_address(device).value = self.context - 1

    def cuCtxGetCurrent(self, context):
        c_void_p.from_address(context).value = self.context

    def cuCtxSetCurrent(self, context):
        self.context = context

    def cuDevicePrimaryCtxRetain(self, context, device):
        c_void_p.from_address(context).value = device + 1

    def cuModuleLoadData(self, module, image):
        """`loading` must be set to the compiled kernel, because a cubin does not hold its PTX."""
        cubin = self.loading.asm["cubin"]
        assert self.context and ctypes.string_at(image, len(cubin)) == cubin
        self.functions.append(Function(self.loading.asm["ptx"], self.context - 1))
        c_void_p.from_address(module).value = len(self.functions)

    def cuModuleGetFunction(self, function, module, name):
        assert f".entry {ctypes.string_at(name).decode()}(" in self.functions[module - 1].ptx
        c_void_p.from_address(function).value = module

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8  # CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        self.functions[function - 1].most_shared = value

    def cuStreamIsCapturing(self, _, status):
        c_int.from_address(status).value = 0

    def cuLaunchKernel(self, handle, blocks, grid_y, grid_z, threads, block_y, block_z, shared, _, parameters, extra):
        function = self.functions[handle - 1]
        assert self.context == function.device + 1, "the function belongs to another context"
        assert blocks > 0 and (grid_y, grid_z, block_y, block_z, extra) == (1, 1, 1, 1, None)
        assert threads == int(re.search(r"\.reqntid (\d+)", function.ptx)[1]) and shared <= function.most_shared
        self.launched.append((_run(function.ptx, blocks, threads, shared, parameters), blocks, shared))


def declarations(ptx):
    """The bits of each parameter, and whether it is a pointer."""
    found = re.findall(r"\.param \.[usfb](\d+)( \.ptr)?", re.search(r"\.entry[^)]*", ptx)[0])
    return [(int(bits), bool(pointer)) for bits, pointer in found]


def _run(ptx, blocks, threads, shared, parameters):
    (kernel, definitions), memory, values = _load(ptx), Memory("global"), []
    for index, (bits, is_pointer) in enumerate(declarations(ptx)):
        word = ctypes.c_int64.from_address(c_void_p.from_address(parameters + 8 * index).value).value
        assert -(2 ** (bits - 1)) <= word < 2**bits, f"parameter {index} does not fit in {bits} bits"
        if is_pointer and word:
            data = np.frombuffer((ctypes.c_uint8 * _REACH).from_address(word), np.uint8)
            word = memory.map(data, index + 1, word % 4096)
        values.append(word % 2**bits)
    names = dict(zip(kernel.parameters, values, strict=True))
    names |= {"%ntid.x": threads, "%nctaid.x": blocks, "%nctaid.y": 1, "%nctaid.z": 1, "%ctaid.y": 0, "%ctaid.z": 0}
    with np.errstate(all="ignore"):
        for block in range(blocks):
            Block(kernel, threads, shared, memory, names | {"%ctaid.x": block}).run(definitions)
    return kernel.name


def _source():
    """Each call goes on to a pointer that Python sets."""
    for name, types in _CALLS.items():
        declared = ", ".join(f"{_C_TYPES[kind]} a{i}" for i, kind in enumerate(types))
        passed = ", ".join(f"a{i}" for i in range(len(types)))
        yield f"int (*to_{name})({declared}); int {name}({declared}) {{ return to_{name}({passed}); }}"


_callbacks = []


@functools.cache
def install():
    with open("/proc/self/maps") as maps:
        if "libcuda.so" in maps.read():
            pytest.skip("NVIDIA's own driver is loaded")
    with tempfile.NamedTemporaryFile() as file:
        command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-x", "c", "-", "-o", file.name]
        subprocess.run(command, input="\n".join(_source()), text=True, check=True)
        library, driver = ctypes.CDLL(file.name), Driver([], [])

    def serve(name, *arguments):
        try:
            getattr(driver, name)(*arguments)
        except Exception as error:  # it comes back through cuGetErrorString
            driver.error = repr(error).encode()
            return 1
        return 0

    for name, types in _CALLS.items():
        _callbacks.append(ctypes.CFUNCTYPE(c_int, *types)(functools.partial(serve, name)))
        c_void_p.in_dll(library, f"to_{name}").value = ctypes.cast(_callbacks[-1], c_void_p).value
    return driver
