"""Scripts rely on every flag and JSON key in released.txt. Add lines to it; never remove one."""

import json
from pathlib import Path

import pytest
import typer

from console.cli import COMMANDS, application, main

RELEASED = set(Path(__file__).with_name("released.txt").read_text().splitlines())

RECIPE = """
[arms.off]
[arms.paced]
decode_priority = "paced"
[[cells]]
kind = "inject"
background = 2
prompt_tokens = 2048
[[criteria]]
metric = "stall_max_ms"
expect = "better"
"""
GEOMETRY = '{"buckets": [{"layers": 3, "page_bytes": 8, "blocks": 2}]}'
REPORTS = (
    "run recipe.toml --simulate rtx5090-qwen35",
    "runs",
    "stalls last",
    "calibrate last",
    "recipes",
    "plan-memory --geometry geometry.json",
)


def flags():
    for name in (None, *COMMANDS):
        command = typer.main.get_command(application(name))
        for sub, each in [(None, command), *getattr(command, "commands", {}).items()]:
            words = " ".join(filter(None, ("stepdeck", name, sub)))
            names = [flag for p in each.params for flag in p.opts + p.secondary_opts]
            yield " ".join([words + ":", *(flag for flag in names if flag.startswith("-"))])


def keys(value, path):
    """A line for each kind of object: where it is, and its keys."""
    if isinstance(value, list):
        for item in value[:1]:
            yield from keys(item, f"{path}[]")
    elif isinstance(value, dict):
        yield " ".join([path + ":", *value])
        for key, item in value.items():
            yield from keys(item, f"{path}.{key}")


def promises(lines):
    return {(line.split(":")[0], word) for line in lines for word in line.split(":")[1].split()}


@pytest.fixture
def reported(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", "history.db")
    Path("recipe.toml").write_text(RECIPE)
    Path("geometry.json").write_text(GEOMETRY)
    lines = []
    for report in REPORTS:
        with pytest.raises(SystemExit):
            main([*report.split(), "--json"])
        lines += keys(json.loads(capsys.readouterr().out), report.split()[0])
    return lines


def test_every_released_flag_and_json_key_is_still_there(reported):
    present = promises([*flags(), *reported])
    assert promises(RELEASED) - present == set()
    assert present - promises(RELEASED) == set(), "these are new: add them to released.txt"
