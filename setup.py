"""Compiles the CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import runpy
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "engine_bridge.native.runtime.cpu"
FOLDER = Path(*PACKAGE.split("."))
variants = runpy.run_path(str(FOLDER / "variants.py"))


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        # The variants share their object files' names, and a file's age says nothing of its flags.
        self.parallel, self.force = None, True


def library(variant: str) -> Extension:
    """Optional: with no compiler the install goes on, and the engine says that it is slow."""
    return Extension(
        f"{PACKAGE}.{variants['library_stem'](variant)}",
        sources=sorted(path.as_posix() for path in FOLDER.glob("csrc/*.c")),
        extra_compile_args=variants["compiler_flags"](variant),
        libraries=["m"],
        optional=True,
    )


names = variants["VARIANT_FLAGS"] if sysconfig.get_platform().endswith("x86_64") else ["portable"]
setup(ext_modules=[library(name) for name in names], cmdclass={"build_ext": BuildKernels})
