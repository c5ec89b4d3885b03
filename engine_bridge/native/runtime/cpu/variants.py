"""The builds of the C library. setup.py runs this file too, so it imports nothing of ours."""

import zlib
from pathlib import Path

SOURCES = Path(__file__).parent / "csrc"

_AVX2 = ("-mavx2", "-mfma")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl")

# Fastest first. All but the last are for x86-64.
VARIANT_FLAGS: dict[str, tuple[str, ...]] = {
    "avx512bf16": (*_AVX512, "-mavx512vnni", "-mavx512bf16"),
    "avx512vnni": (*_AVX512, "-mavx512vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "portable": (),
}


def library_stem(variant: str) -> str:
    """A library's file name. The hyphen keeps tools from taking it for a Python module."""
    return f"kernels-{variant}"


def source_checksum() -> int:
    return zlib.crc32(b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))))


def compiler_flags(variant: str) -> list[str]:
    return [
        "-std=gnu11",
        "-O3",
        "-g0",
        "-ffp-contract=fast",
        "-fno-math-errno",
        "-fno-wrapv",  # Python's own flags turn it on, which slows indexing
        "-fvisibility=hidden",
        f"-DVARIANT_{variant.upper()}",
        f"-DSOURCE_CHECKSUM={source_checksum()}u",
        *VARIANT_FLAGS[variant],
    ]
