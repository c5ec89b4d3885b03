import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from console.cli import COMMANDS, application, main
from console.session.settings import load_settings
from engine_bridge.client.engine import EngineClient
from engine_bridge.protocol.other_names import RETIRED


@pytest.fixture
def stepdeck(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "stepdeck.toml").touch()

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main(arguments)
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("srve", "did you mean 'serve'"),
        ("serve --prefill-compute-share 1", "prefill_compute_share: must be strictly between"),
        ("serve --prefill_compute_share=true", "prefill_compute_share: must be strictly between"),
        (
            "serve --prefill-compute-share 0.5 --prefill-schedule-interval 2",
            "prefill_compute_share and prefill_schedule_interval cannot be on together",
        ),
        ("serve --simulate rtx5090-qwen35 --dtype float32", "dtype does not apply with simulate"),
        ("policy set chunk=1 chunk=2", "chunk is given twice"),
        ("ab max-num-seqs=1 max_num_seqs=2", "max_num_seqs is given twice"),
        ("serve --max_num_seqs 1 --max-num-seqs=2", "--max-num-seqs is given 2 times"),
        ("serve --overlap on --overlap off", "give --overlap or --no-overlap"),
        ("export 1 -fcsv --format jsonl", "--format is given 2 times"),
        ("prune --older-than=", "--older-than is empty"),
        ("policy show --url=", "--url is empty"),
        ("doctor --vllm vllm --model m", "--model does not apply"),
        ("policy set chunks=1", "did you mean 'chunk'"),
        *((f"serve --{key.replace('_', '-')} 1", "is retired; use --") for key in RETIRED),
        ("ab chunk=8 --live --duration 1h --minutes 60", "--duration or --minutes, not both"),
        ("ab chunk=8 --duration 1h", "--duration applies only with --live"),
        ("tune --no-prove --duration 1h", "--repeats and --duration are for the A/B run"),
        ("query x -f parquet", "unknown format 'parquet'"),
        ("serve some/model", "with --model some/model"),
        ("run quickstart --simulate h100 --api-key k", "--api-key applies only to a running"),
        ("ab chunk=8 --replay last --admin-key k", "--admin-key does not apply with --replay"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_code_2(stepdeck, arguments, message):
    code, out, err = stepdeck(*arguments.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("name", [None, *COMMANDS])
def test_no_option_of_any_command_drops_a_value(stepdeck, name):
    top = typer.main.get_command(application(name))
    tried = 0
    for words, command in [([], top), *(([n], c) for n, c in getattr(top, "commands", {}).items())]:
        for option in command.params:
            if (flag := option.opts[0]).startswith("-") and not (option.is_flag or option.multiple):
                _, _, err = stepdeck(*filter(None, [name]), *words, flag, "1", flag, "2")
                assert f"{max(option.opts, key=len)} is given 2 times" in err
                tried += 1
    assert tried or name == "recipes"


def test_keys_reach_a_recipes_server_that_a_flag_names_too(stepdeck, start_engine):
    url = start_engine(api_key="user", admin_key="admin")
    cell = 'kind = "closed"\nprompt_tokens = 8\noutput_tokens = 2\ncount = 1'
    Path("r.toml").write_text(f'[arms.a]\nurl = "{url}"\n[[cells]]\n{cell}')
    keys = "--api-key", "user", "--admin-key", "admin"
    assert stepdeck("run", "r.toml", "--db", "h.db", *keys)[0] == 2
    assert stepdeck("run", "r.toml", "--db", "h.db", "--url", url, *keys)[0] == 0
    assert "serves" in stepdeck("doctor", "--url", url, "--vllm", "./absent", *keys)[1]


def test_policy_is_shown_switched_and_saved(stepdeck, start_engine):
    url = start_engine(prefill_schedule_interval=4)
    code, out, _ = stepdeck("policy", "set", "decode_priority=paced", "--url", url, "--save")
    assert code == 0
    assert "was 4" in out
    assert load_settings().policy.decode_priority == "paced"
    code, _, err = stepdeck("policy", "set", "max_num_seqs=9999", "--url", url)
    assert (code, "largest that fits is 4096" in err) == (2, True)
    reply = json.loads(stepdeck("policy", "show", "--url", url, "--json")[1])
    assert (reply["policy_version"], reply["config"]["prefill_schedule_interval"]) == (1, 1)


def test_a_dead_runners_policy_is_noticed_and_restored(stepdeck, start_engine):
    url = start_engine(chunk=64)
    assert stepdeck("policy", "restore", "--url", url)[0] == 2
    runner = (
        "import os, sys; from engine_bridge.client.engine import EngineClient\n"
        "with (client := EngineClient(sys.argv[1])).lease('runner', ttl_s=2):\n"
        "    client.set_policy({'chunk': 8}); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", runner, url], check=True)
    with EngineClient(url) as client:
        while not client.status().lease.expired:
            client.telemetry(after=client.status().last_seq, wait=0.2)
        assert "policy restore" in stepdeck("policy", "show", "--url", url)[2]
        assert stepdeck("policy", "restore", "--url", url)[0] == 0
        assert client.policy().config["chunk"] == 64


def test_an_engine_that_is_gone_gives_exit_code_4(stepdeck, launch_engine):
    engine = launch_engine()
    engine.stop()
    code, _, err = stepdeck("policy", "show", "--url", engine.url)
    assert (code, "stepdeck serve" in err) == (4, True)


@pytest.mark.parametrize("arguments", [["runs"], ["serve", "--help"], ["recipes"]])
def test_light_commands_load_neither_torch_nor_textual(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "console", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in imports.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"torch", "textual", "transformers"}


def test_a_report_is_whole_under_an_ascii_locale(tmp_path):
    recipe = tmp_path / "r.toml"
    cell = 'kind = "closed"\nprompt_tokens = 8\noutput_tokens = 2\ncount = 1'
    recipe.write_text(f'name = "Größe"\n[[cells]]\n{cell}', encoding="utf-8")
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "console", "run", recipe, "--simulate", "rtx5090-qwen35"]
    report = subprocess.check_output(
        [*command, "--db", tmp_path / "h.db"], env=os.environ | ascii_only
    )
    assert "Größe" in report.decode()


def test_output_that_cannot_be_written_is_one_message():
    with Path("/dev/full").open("w") as full:
        command = [sys.executable, "-m", "console", "recipes", "--json"]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert done.stderr == "stepdeck: cannot write the output: No space left on device\n"
    assert done.returncode == 4


@pytest.mark.parametrize("form", ["--csv", "--json", "-fcsv"])
def test_data_is_exact_in_a_pipe_and_inert_on_a_terminal(form, tmp_path, capsys, monkeypatch):
    def printed():
        with pytest.raises(SystemExit):
            main(["query", "SELECT 'a' || char(27, 155, 13) || '2J'", form, f"--db={tmp_path}/h"])
        return capsys.readouterr().out

    assert "\x9b" in printed()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    shown = printed()
    assert "\\x9b" in shown and not set(shown) & set("\x1b\x9b\r")
