"""Finds the compiled variants that this CPU can run. ctypes releases the GIL around each call."""

import os
from ctypes import CDLL, POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from engine_bridge.native.runtime.cpu.structs import CBatch, CMatrix, CModel, OpenMP
from engine_bridge.native.runtime.cpu.variants import VARIANT_FLAGS, library_stem, source_checksum
from engine_bridge.protocol.errors import Unavailable

FOLDER = Path(__file__).parent
_OVERRIDE = "_STEPDECK_CPU_VARIANT"

_SIGNATURES = {
    "cpu_runs": (c_bool, [c_char_p]),
    "packed_columns": (c_int, [POINTER(CMatrix)]),
    "pack": (None, [POINTER(CMatrix), c_void_p]),
    "pack_bias": (None, [POINTER(CMatrix), c_void_p]),
    "quantize": (None, [POINTER(CMatrix), c_void_p, POINTER(OpenMP), c_int]),
    "workspace_bytes": (c_size_t, [POINTER(CModel), c_int]),
    "forward": (None, [POINTER(CModel), POINTER(CBatch), POINTER(OpenMP), c_int]),
}


def path_of(variant: str) -> Path:
    return FOLDER / (library_stem(variant) + EXTENSION_SUFFIXES[0])


@cache
def load(variant: str) -> CDLL:
    path = path_of(variant)
    if not path.exists():
        raise Unavailable(
            "the CPU kernels were not compiled at install: "
            "install a C compiler (gcc or clang), then reinstall stepdeck"
        )
    try:
        library = CDLL(str(path))
    except OSError as error:
        raise Unavailable(f"the CPU kernels do not load ({error}): reinstall stepdeck") from None
    library.source_checksum.restype = c_uint32
    if library.source_checksum() != source_checksum():
        raise Unavailable("the CPU kernels were built from other sources: reinstall stepdeck")
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def runnable_variants() -> list[str]:
    """The variants that were built and that this CPU runs, fastest first. Raises Unavailable."""
    cpu_runs = load("portable").cpu_runs
    return [name for name in VARIANT_FLAGS if path_of(name).exists() and cpu_runs(name.encode())]


def chosen_variant() -> str:
    """The fastest variant, unless a benchmark names another in the environment."""
    runnable = runnable_variants()
    variant = os.environ.get(_OVERRIDE, runnable[0])
    if variant not in runnable:
        raise Unavailable(f"{_OVERRIDE} is {variant!r}, but this CPU runs {', '.join(runnable)}")
    return variant
