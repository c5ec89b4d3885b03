import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
import typer

import console.commands
from console.cli import COMMANDS, application, main
from console.session.settings import _SECTION_OF
from engine_bridge.protocol.other_names import VLLM_NAMES


@pytest.fixture
def stepdeck(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, "".join(capsys.readouterr())

    return run


def test_the_overview_fits_one_screen_names_every_command_and_loads_none():
    command = [sys.executable, "-X", "importtime", "-m", "console", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    lines = done.stdout.splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 80  # the prompt takes a line too
    modules = Path(console.commands.__file__).parent.glob("[a-z]*.py")
    commands = {path.stem.rstrip("_").replace("_", "-") for path in modules} - {"home"}
    assert commands == set(COMMANDS) <= set(re.findall(r"  (\S+)  ", done.stdout))
    assert not re.search(r"console\.commands|typer|pydantic", done.stderr)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_whole_and_explained_at_80_columns(stepdeck, name):
    top = typer.main.get_command(application(name))
    for words, command in [([], top), *(([n], c) for n, c in getattr(top, "commands", {}).items())]:
        code, page = stepdeck(name, *words, "--help")
        assert code == 0 and max(map(len, page.splitlines())) <= 80
        assert stepdeck(name, *words, "-h") == (0, page)
        entries = " ".join(line for line in page.splitlines() if line.startswith("  -"))
        for parameter in command.params:
            assert parameter.help, parameter.name
            for flag in parameter.opts + parameter.secondary_opts:
                assert not flag.startswith("-") or flag in re.split("[ ,]+", entries)


def test_serve_explains_every_flag_of_the_bare_command():
    bare, serve = (typer.main.get_command(application(name)).params for name in (None, "serve"))
    assert {parameter.name for parameter in bare} <= {parameter.name for parameter in serve}


def test_vllms_names_lead_to_keys_that_we_have():
    assert {ours for ours, _ in VLLM_NAMES.values()} <= _SECTION_OF.keys()
    assert not VLLM_NAMES.keys() & _SECTION_OF.keys()


def test_a_vllm_name_is_answered_wherever_a_key_is_taken(stepdeck, start_engine, monkeypatch):
    key = "max_num_batched_tokens"
    answer = f"{key} is vLLM's name; use chunk, which counts only a step's prompt tokens"
    cell = '[[cells]]\nkind = "closed"\nprompt_tokens = 8\noutput_tokens = 2\ncount = 1'
    for table in ("policy", "arms.a", "arms.a.engine"):
        Path("r.toml").write_text(f"[{table}]\n{key} = 512\n{cell}")
        assert answer in stepdeck("run", "r.toml", "--simulate", "rtx5090-qwen35")[1]
    for words in ("policy set {}=512", "ab {}=512", "ab {}=512 --replay last"):
        assert answer in stepdeck(*words.format(key).split())[1]
    assert "use --overlap, which means the same" in stepdeck("serve", "--no-async-scheduling")[1]
    assert "use --replicas" in stepdeck("--data-parallel-size=2")[1]
    refusal = httpx.post(f"{start_engine()}/policy", json={key: 512})
    assert refusal.status_code == 422 and answer in refusal.text
    Path("stepdeck.toml").write_text(f"{key} = 512")
    assert answer in stepdeck("runs")[1]
    Path("stepdeck.toml").unlink()
    monkeypatch.setenv(f"STEPDECK_{key.upper()}", "512")
    assert answer in stepdeck("runs")[1]


@pytest.mark.parametrize("passing", ["--", "--vllm-args"])
def test_flags_for_vllm_pass_untouched(stepdeck, passing):
    _, message = stepdeck("serve", "--vllm", "./absent", passing, "--async-scheduling")
    assert "absent" in message and "vLLM's name" not in message
