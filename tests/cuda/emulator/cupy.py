"""Stands in for CuPy, with NumPy doing the arithmetic. Like CuPy, it lets no NumPy array meet its own.

Each block of its memory ends at a page that may not be touched, and starts out as rubbish.
"""

import ctypes
import functools
import mmap
import threading
from types import ModuleType, SimpleNamespace

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.mixins import NDArrayOperatorsMixin

_LIBC = ctypes.CDLL(None)
_current = threading.local()

counts = {"waits": 0, "operations": 0}
"""Of the times that the host needed an array's elements, and of the functions that were given arrays."""
memory_limit = 1 << 40


class OutOfMemoryError(MemoryError):
    pass


class MemoryPointer:
    def __init__(self, block, ptr, device_id):
        self.block, self.ptr, self.device_id = block, ptr, device_id

    def __add__(self, distance):
        return MemoryPointer(self.block, self.ptr + distance, self.device_id)


def alloc(byte_count):
    if byte_count > memory_limit:
        raise OutOfMemoryError(f"Out of memory allocating {byte_count:,} bytes")
    if not byte_count:
        return MemoryPointer(None, 0, getDevice())
    pages = -(-byte_count // mmap.PAGESIZE)
    block = np.frombuffer(mmap.mmap(-1, (pages + 2) * mmap.PAGESIZE), np.uint8)
    block[:] = 0xF5
    for page in (0, pages + 1):
        _LIBC.mprotect(ctypes.c_void_p(block.ctypes.data + page * mmap.PAGESIZE), mmap.PAGESIZE, 0)
    block = block[mmap.PAGESIZE : -mmap.PAGESIZE]
    return MemoryPointer(block, (block.ctypes.data + block.size - byte_count) & -16, getDevice())


class _Current:
    """Something that a `with` makes this thread's current one."""

    def __enter__(self):
        vars(_current).setdefault(type(self), []).append(self)
        return self

    def __exit__(self, *error):
        vars(_current)[type(self)].pop()

    @classmethod
    def current(cls, default):
        return (vars(_current).get(cls) or [default])[-1]


class Device(_Current):
    def __init__(self, device=0):
        self.id = device


class Stream(_Current):
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def synchronize(self):
        counts["waits"] += 1


def getDevice():
    return Device.current(Device()).id


def _function(original):
    @functools.wraps(original, assigned=("__name__",), updated=())
    def function(*arguments, **keywords):
        return _apply(original, arguments, keywords)

    return function


def _method(name):
    return lambda self, *given, **keywords: _apply(getattr(np.ndarray, name), (self, *given), keywords)


def _reading(name):
    def read(self, *arguments):
        counts["waits"] += 1
        return getattr(self._host, name)(*arguments)

    return read


class ndarray(NDArrayOperatorsMixin):
    __array_priority__ = 100

    def __init__(self, shape, dtype=float, memptr=None, strides=None):
        self.data = memptr or alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        block, self.base = self.data.block, None
        is_empty = not np.prod(shape)
        self._host = (
            np.empty(shape, dtype)
            if is_empty
            else np.ndarray(shape, dtype, block, self.data.ptr - block.ctypes.data, strides)
        )

    dtype, shape, strides, ndim, size, itemsize, nbytes = (
        property(lambda self, name=name: getattr(self._host, name))
        for name in ("dtype", "shape", "strides", "ndim", "size", "itemsize", "nbytes")
    )
    T, mT, real, imag = (property(_function(each)) for each in (np.transpose, np.matrix_transpose, np.real, np.imag))
    __bool__, __int__, __float__, __complex__, __format__, __repr__, item, tolist, tobytes = map(
        _reading,
        ["__bool__", "__int__", "__float__", "__complex__", "__format__", "__repr__", "item", "tolist", "tobytes"],
    )
    __hash__ = None

    @property
    def flags(self):
        flags = {name: getattr(self._host.flags, name) for name in ("c_contiguous", "f_contiguous", "forc", "fnc")}
        return type("Flags", (), flags)

    @property
    def device(self):
        return Device(self.data.device_id)

    @property
    def __cuda_array_interface__(self):
        return {"array": self}

    def get(self):
        counts["waits"] += 1
        return self._host.copy("C")

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, key):
        return _apply(np.ndarray.__getitem__, (self, key), {}, takes_host_arrays=True)

    def __setitem__(self, key, value):
        _apply(lambda value: self._host.__setitem__(_unwrapped(key, [], True), value), (value,), {})

    def dot(self, other):
        if type(other) is not ndarray:
            raise TypeError(f"Cannot convert {type(other).__name__} to _ndarray_base")
        return np.dot(self, other)

    def __matmul__(self, other):
        return np.matmul(self, other) if type(other) is ndarray or not isinstance(other, ndarray) else self.dot(other)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed")

    def __array_ufunc__(self, ufunc, method, *arguments, **keywords):
        return _apply(getattr(ufunc, method), arguments, keywords)

    def __array_function__(self, function, types, arguments, keywords):
        return _apply(function, arguments, keywords)


for _name in [
    "all",
    "any",
    "argmax",
    "argmin",
    "argsort",
    "astype",
    "clip",
    "conj",
    "conjugate",
    "copy",
    "cumprod",
    "cumsum",
    "diagonal",
    "fill",
    "flatten",
    "max",
    "mean",
    "min",
    "nonzero",
    "prod",
    "ravel",
    "repeat",
    "reshape",
    "round",
    "sort",
    "squeeze",
    "std",
    "sum",
    "swapaxes",
    "take",
    "trace",
    "transpose",
    "var",
    "view",
]:
    setattr(ndarray, _name, _method(_name))


def _unwrapped(value, given, takes_host_arrays):
    if type(value) in (list, tuple):
        return type(value)(_unwrapped(each, given, takes_host_arrays) for each in value)
    if type(value) is np.ndarray and not takes_host_arrays:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if hasattr(value, "__cuda_array_interface__") and not isinstance(value, type):
        given.append(value.__cuda_array_interface__["array"])
        return given[-1]._host
    return value


def _wrapped(value, given):
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", type(value))(_wrapped(each, given) for each in value)
    if not isinstance(value, np.ndarray | np.generic):
        return value
    for each in given:
        if value is each._host:
            return each
        if np.may_share_memory(value, each._host):
            view = ndarray(value.shape, value.dtype, each.data + (value.ctypes.data - each.data.ptr), value.strides)
            view.base = each if each.base is None else each.base
            return view
    dense = np.array(value, order="K")
    made = ndarray(dense.shape, dense.dtype, alloc(byte_bounds(dense)[1] - byte_bounds(dense)[0]), dense.strides)
    made._host[...] = dense
    return made


def _apply(function, arguments, keywords, takes_host_arrays=False):
    given = []
    arguments = _unwrapped(arguments, given, takes_host_arrays)
    keywords = {name: _unwrapped(each, given, takes_host_arrays) for name, each in keywords.items()}
    counts["operations"] += bool(given)
    with np.errstate(all="ignore"):
        return _wrapped(function(*arguments, **keywords), given)


class ufunc:
    def __init__(self, original):
        self.name = original.__name__
        self.reduce, self.outer, self.at, self._call = map(
            _function, (original.reduce, original.outer, original.at, original)
        )

    def __call__(self, *arguments, **keywords):
        return self._call(*arguments, **keywords)


def _module(name, **contents):
    module = ModuleType(f"cupy.{name}")
    vars(module).update(contents)
    for each in contents.values():
        if callable(each):
            each.__module__ = module.__name__
    return module


def _mirrored(module):
    def mirror(value):
        is_function = callable(value) and not isinstance(value, type)
        return ufunc(value) if isinstance(value, np.ufunc) else _function(value) if is_function else value

    public = {name: value for name, value in vars(module).items() if not name.startswith("_")}
    mirrors = {name: mirror(value) for name, value in public.items() if not isinstance(value, ModuleType)}
    for each in mirrors.values():
        if type(each) is type(mirror):
            each.__module__ = "cupy"
    return mirrors


def _conversion(original):
    return lambda *arguments, **keywords: _apply(original, arguments, keywords, takes_host_arrays=True)


class _Generator:
    def __init__(self, seed):
        self._host = np.random.default_rng(seed)

    def __getattr__(self, name):
        return _function(getattr(self._host, name))


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None)


def asnumpy(array):
    return array.get()


def get_array_module(*values):
    import cupy

    return cupy if any(isinstance(each, ndarray) for each in values) else np


array, asarray = _conversion(np.array), _conversion(np.asarray)
linalg, fft = (_module(each.__name__.removeprefix("numpy."), **_mirrored(each)) for each in (np.linalg, np.fft))
lib = _module("lib", stride_tricks=_module("lib.stride_tricks", **_mirrored(np.lib.stride_tricks)))
random = _module("random", rand=_function(np.random.rand), seed=_function(np.random.seed), default_rng=_Generator)
cuda = _module(
    "cuda",
    alloc=alloc,
    Device=Device,
    Stream=Stream,
    get_current_stream=lambda: Stream.current(Stream(null=True)),
    memory=_module("cuda.memory", OutOfMemoryError=OutOfMemoryError),
    runtime=_module("cuda.runtime", getDevice=getDevice),
)


def __getattr__(name):
    """Not among the module's own globals, where `all` and `bool` would hide Python's."""
    if name not in _FUNCTIONS:
        raise AttributeError(name)
    return _FUNCTIONS[name]


def __dir__():
    return list(_FUNCTIONS)


_FUNCTIONS = _mirrored(np)
