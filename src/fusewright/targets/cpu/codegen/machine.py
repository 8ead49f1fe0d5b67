"""From LLVM text to object code, and from object code to addresses that can be called."""

from __future__ import annotations

import ctypes
import functools
import itertools
import mmap
import os
import struct
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

import llvmlite.binding as llvm
from llvmlite.utils import get_library_name

from fusewright.errors import UnsupportedError
from fusewright.support.interpreter import quick_thread_switches
from fusewright.support.locks import HELD_ACROSS_FORK
from fusewright.support.threads import HelperThreads
from fusewright.targets.cpu.codegen.processors import Processor

_LIBRARIES_PER_LINKER = 32
_library_numbers = itertools.count()
_Mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

# Any thread takes llvmlite's lock when it drops a function's code. The lock is private, so a release may lack it.
if hasattr(llvm.ffi.lib, "_lock"):
    HELD_ACROSS_FORK.append(llvm.ffi.lib._lock)

_ELF_MAGIC, _ELF_SYMBOL_TABLE = b"\x7fELF", 2
_MACH_O_SYMBOL_TABLE, _MACH_O_UNDEFINED_EXTERNAL = 2, 1

# Generated code calls the system by the names of POSIX.
_WINDOWS_NAMES = {"timespec_get": "_timespec64_get", "sched_yield": "SwitchToThread"}


@functools.lru_cache(maxsize=16)
def _machine(target: Processor, optimize: bool = True) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return _new_machine(target, optimize)


def _new_machine(target: Processor, optimize: bool = True) -> llvm.TargetMachine:
    # The linker that serves Windows may put code and its constants more than 2 GiB apart.
    relocation, model = ("static", "large") if target.is_windows else ("pic", "small")
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=2 * optimize, reloc=relocation, codemodel=model, jit=True
    )


@functools.lru_cache(maxsize=1)
def _linker(generation: int) -> llvm.LLJIT:
    """A linker keeps 9 kB for each library that it ever had. So each serves only a few, and goes with the last."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32", suppress_errors=True)


@contextmanager
def _parsed(text: str, target: Processor) -> Iterator[llvm.ModuleRef]:
    """In a context of its own, since the global one would keep every constant for good.

    Both are closed here. If an exception left them to the garbage collector, it might take the context first.
    """
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple, module.data_layout = target.triple, str(_machine(target).target_data)
        module.verify()
        yield module


def identity(target: Processor) -> str:
    """All that decides what code a text becomes."""
    return f"LLVM {llvm.llvm_version_info} for {target}"


def object_code(text: str, target: Processor, optimize: bool = True) -> bytes:
    """Relocatable machine code that names what it imports and holds no address."""
    with _parsed(text, target) as module:
        return bytes(_machine(target, optimize).emit_object(module))


def optimized_object_code(text: str, target: Processor) -> bytes:
    """With LLVM's mid-level passes first, which branchy scalar code needs. Vectors are still our own to choose."""
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = False
    with _parsed(text, target) as module, llvm.create_pass_builder(_machine(target), options) as builder:
        with builder.getModulePassManager() as passes:
            passes.run(module, builder)
        return bytes(_machine(target).emit_object(module))


class ObjectQueue:
    """Generates object code on helper threads, while its owner writes more text.

    A helper makes just one call for a module, since after each it would have to wait for the GIL.
    """

    def __init__(self, target: Processor, helpers: HelperThreads, open_modules: ExitStack) -> None:
        self._target, self._helpers, self._open_modules = target, helpers, open_modules
        self.has_helpers = bool(helpers.most and _unlocked_emitter())
        self._results: list[tuple[llvm.ffi.OutputString, list[int | None]]] = []

    def add(self, text: str) -> None:
        emit, module = _unlocked_emitter(), self._open_modules.enter_context(_parsed(text, self._target))
        assert emit
        machine, error, buffers = _new_machine(self._target), llvm.ffi.OutputString(), list[int | None]()
        self._open_modules.enter_context(error)
        self._open_modules.callback(lambda: [*map(llvm.ffi.lib.LLVMPY_DisposeMemoryBuffer, filter(None, buffers))])
        self._results.append((error, buffers))
        self._helpers.add(lambda: buffers.append(emit(machine, module, 1, error)))

    def finish(self, last: str | None) -> list[bytes]:
        """The code of each text in order, with this one at the end."""
        own = [] if last is None else [object_code(last, self._target)]
        self._helpers.finish()
        codes, library = [], llvm.ffi.lib
        for error, (buffer,) in self._results:
            if not buffer:
                raise RuntimeError(str(error))
            codes.append(ctypes.string_at(library.LLVMPY_GetBufferStart(buffer), library.LLVMPY_GetBufferSize(buffer)))
        return codes + own


@contextmanager
def object_queue(target: Processor, helpers: int) -> Iterator[ObjectQueue]:
    with ExitStack() as open_modules, quick_thread_switches(), HelperThreads(helpers) as threads:
        yield ObjectQueue(target, threads, open_modules)


@functools.cache
def _unlocked_emitter() -> Callable[..., int | None] | None:
    """llvmlite lets one thread into LLVM at a time. LLVM asks only that threads share no context and no target machine,
    so the long call is bound again, from the same library and without that lock. None if it is not to be found."""
    name, path = "LLVMPY_TargetMachineEmitToMemory", os.path.join(os.path.dirname(llvm.__file__), get_library_name())
    try:
        locked, emit = getattr(llvm.ffi.lib, name), ctypes.CDLL(path)[name]
    except (OSError, AttributeError):
        return None
    emit.argtypes, emit.restype = locked.argtypes, locked.restype
    return emit


def assembly(text: str, target: Processor) -> str:
    with _parsed(text, target) as module:
        return str(_machine(target).emit_assembly(module))


class Library:
    """Object code linked into this process. It is unloaded when this object is dropped.

    What `imports` lacks comes from the system. If the code cannot be linked, an `UnsupportedError` says why.
    """

    def __init__(self, code: bytes, exports: Iterable[str], imports: Mapping[str, int] | None = None) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code)
        for name in imported_by(code):
            builder.import_symbol(name, (imports or {}).get(name) or system_address(name))
        for name in exports:
            builder.export_symbol(name)
        _require_executable_memory()
        number = next(_library_numbers)
        try:
            linker = _linker(number // _LIBRARIES_PER_LINKER)
            self._tracker = builder.link(linker, f"fusewright{number}")
        except RuntimeError as error:
            raise UnsupportedError(f"cannot link machine code on this system: {error}") from None
        weakref.finalize(self, _unload, self._tracker, linker).atexit = False  # other threads may be running it then

    def address(self, name: str) -> int:
        return int(self._tracker[name])


def _require_executable_memory() -> None:
    """JITLink aborts the process if it is refused, as under systemd's `MemoryDenyWriteExecute` or SELinux."""
    if sys.platform != "win32":
        with mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE) as page:
            address = ctypes.addressof(ctypes.c_char.from_buffer(page))
            if _Mprotect(system_address("mprotect"))(address, len(page), mmap.PROT_READ | mmap.PROT_EXEC):
                raise UnsupportedError("cannot run machine code: the system forbids this process executable memory")


def _unload(tracker: llvm.ResourceTracker, linker: llvm.LLJIT) -> None:
    """The linker is held until now, since the garbage collector might otherwise close it first."""
    tracker.close()


def imported_by(code: bytes) -> list[str]:
    """The undefined symbols of a 64-bit ELF or Mach-O object file, by their names in C."""
    return list(_undefined_in_elf(code) if code.startswith(_ELF_MAGIC) else _undefined_in_mach_o(code))


@functools.cache
def system_address(name: str) -> int:
    """Of a function of the C library or the operating system."""
    if sys.platform == "win32":  # where many libraries may export one name, and some of them may be unloaded
        libraries = [ctypes.CDLL(each) for each in ("ucrtbase", "kernel32", "ntdll")]
        name = _WINDOWS_NAMES.get(name, name)
    else:
        libraries = [ctypes.CDLL(None)]
    for library in libraries:
        if function := getattr(library, name, None):
            return ctypes.cast(function, ctypes.c_void_p).value or 0
    raise UnsupportedError(f"cannot link machine code: this system has no symbol {name!r}")


def _undefined_in_elf(code: bytes) -> Iterator[str]:
    first_header, header_size, count = struct.unpack_from("<40xQ10xHH", code)
    sections = [struct.unpack_from("<4xI16xQQI", code, first_header + each * header_size) for each in range(count)]
    for kind, start, size, section_of_names in sections:
        if kind == _ELF_SYMBOL_TABLE:
            names = sections[section_of_names][1]
            for name, section in struct.iter_unpack("<I2xH16x", code[start : start + size]):
                if name and not section:
                    yield _string_at(code, names + name)


def _undefined_in_mach_o(code: bytes) -> Iterator[str]:
    (commands,), place = struct.unpack_from("<16xI", code), 32
    for _ in range(commands):
        kind, size = struct.unpack_from("<II", code, place)
        if kind == _MACH_O_SYMBOL_TABLE:
            start, count, names = struct.unpack_from("<8xIII", code, place)
            for name, flags in struct.iter_unpack("<IB11x", code[start : start + 16 * count]):
                if flags == _MACH_O_UNDEFINED_EXTERNAL:
                    yield _string_at(code, names + name).removeprefix("_")
        place += size


def _string_at(code: bytes, start: int) -> str:
    return code[start : code.index(0, start)].decode()
