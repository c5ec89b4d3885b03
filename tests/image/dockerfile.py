"""Runs the Dockerfile's build stage without Docker, with its absolute paths under one folder."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).parents[2]
PREFIX = "/opt/stepdeck"  # what the final stage takes from the build stage


def stages():
    """Each stage's instructions, as pairs of a keyword and its arguments."""
    found = []
    for line in (SOURCE / "Dockerfile").read_text().replace("\\\n", "").splitlines():
        if line and not line.startswith("#"):
            keyword, arguments = line.split(maxsplit=1)
            if keyword == "FROM":
                found.append([])
            found[-1].append((keyword, arguments))
    return found


def build(root):
    """The folder of the installed programs."""
    prefix, workdir = root / "installed", root
    # The slim base image has these programs and no compiler.
    (tools := root / "tools").mkdir()
    (tools / "python").symlink_to(Path(sys.executable).resolve())
    (tools / "grep").symlink_to(shutil.which("grep"))
    # Compiling every module of every dependency would double the time.
    env = os.environ | {"PATH": str(tools), "PYTHONPATH": "", "PIP_COMPILE": "0"}
    for keyword, arguments in stages()[0][1:]:
        if keyword == "WORKDIR":
            (workdir := root / arguments.lstrip("/")).mkdir()
        elif keyword == "COPY":
            *names, target = arguments.split()
            for name in names:
                _copy(name, workdir / target)
        else:
            assert keyword == "RUN", f"teach this test {keyword}"
            command = arguments.replace(PREFIX, str(prefix))
            subprocess.run(command, shell=True, cwd=workdir, env=env, check=True)
    return prefix / "bin"


def _copy(name, target):
    patterns = (SOURCE / ".dockerignore").read_text().splitlines()
    assert f"!{name}" in patterns, f".dockerignore leaves {name} out"
    if (SOURCE / name).is_dir():
        anywhere = [each.removeprefix("**/") for each in patterns if each.startswith("**/")]
        shutil.copytree(SOURCE / name, target, ignore=shutil.ignore_patterns(*anywhere))
    else:
        shutil.copy(SOURCE / name, target)
