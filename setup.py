"""Compiles the CPU kernels, once for each instruction set. The rest is in pyproject.toml."""

import runpy
import sysconfig
from copy import copy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

PACKAGE = "engine_bridge.native.runtime.cpu"
FOLDER = Path(*PACKAGE.split("."))
variants = runpy.run_path(str(FOLDER / "variants.py"))


class BuildKernels(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel, self.force = True, True  # a file's age says nothing of its flags

    def build_extension(self, extension: Extension) -> None:
        """Each variant compiles in a folder of its own, since their object files share names."""
        apart = copy(self)
        apart.build_temp = str(Path(self.build_temp, extension.name))
        build_ext.build_extension(apart, extension)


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
