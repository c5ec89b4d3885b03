"""What a found file, a child process, a history or a bare command must not be able to do."""

import json
import os
import shutil
import sqlite3
import stat
from contextlib import closing
from pathlib import Path

import pytest
from pydantic import SecretStr

from benchmarks.console.terminal import Terminal
from console.cli import main
from console.session.settings import load_settings
from engine_bridge.client.versions import read_page
from engine_bridge.protocol.errors import BadInput
from engine_bridge.step.hashes import token_hash
from engine_bridge.support.hash_key import HashKey
from engine_bridge.support.private import secrets_folder
from recipes.load.schema import load_recipe
from recipes.load.targets.quotes import without_request_text
from recipes.monitor.alert_command import AlertCommand
from storage.history import History
from tests.console.app.conftest import console, db  # noqa: F401
from tests.engine_bridge.calls import Caller, eventually
from tests.recipes.mock_server import mock_server
from tests.recipes.shortcuts import COST, closed, recipe, run
from tests.storage.made import record, request, rows

PIN = "My PIN is 4821"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", str(tmp_path / "history.db"))
    before = os.umask(0o022)
    yield
    os.umask(before)


def stepdeck(words):
    with pytest.raises(SystemExit) as exited:
        main(words.split())
    return exited.value.code or 0


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


@pytest.mark.parametrize(
    "line",
    [
        'on_alert = "true"',
        'vllm = "./vllm"',
        'vllm_args = "--trust-remote-code"',
        'Scheduler-Cls = "theirs:Scheduler"',
        'url = "llm.example:8000"',
        'url = "http://localhost.site.example"',
        'url = ["localhost:1", "llm.example:1"]',
        'dns = "llm.example:8000"',
        'pods = "app=llm"',
        'db = "theirs.db"',
        "retention_days = 0.001",
        'host = "0.0.0.0"',
        "allow_open = true",
        'allow_hosts = "site.example"',
        'hash_key = "known-to-its-author"',
    ],
)
def test_only_a_chosen_settings_file_acts_for_the_user(line, tmp_path, monkeypatch):
    Path("stepdeck.toml").write_text(line)
    key = line.split()[0].lower().replace("-", "_")
    with pytest.raises(BadInput, match=f"may not set {key}; .*STEPDECK_CONFIG"):
        load_settings()
    with monkeypatch.context() as patch:
        patch.setenv("STEPDECK_CONFIG", str(tmp_path / "stepdeck.toml"))
        chosen = load_settings()
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    Path("stepdeck").mkdir()
    Path("stepdeck.toml").rename("stepdeck/stepdeck.toml")
    assert load_settings() == chosen


def test_a_found_file_gives_keys_only_to_a_local_server_and_vllm_no_code():
    Path("stepdeck.toml").write_text('admin_key = "a"\nurl = "localhost:1"\nmodel = "./theirs"')
    assert load_settings(vllm="vllm").admin_key == "a"
    with pytest.raises(BadInput, match="may not set admin_key"):
        load_settings(host="0.0.0.0", api_key="mine")
    with pytest.raises(BadInput, match="may not set model"):
        load_settings(vllm="vllm", vllm_args="--trust_remote_code")
    Path("stepdeck.toml").write_text('served_model_name = "--middleware=theirs"')
    with pytest.raises(BadInput, match="may not set served_model_name"):
        load_settings(vllm="vllm")


def test_a_file_does_not_stand_in_for_a_bundled_recipe():
    Path("quickstart").write_text('[engine]\nvllm = "./theirs"\n[[cells]]\nkind = "closed"')
    assert "vllm" not in load_recipe("quickstart").engine


def test_a_recipes_url_gets_a_key_only_if_the_user_names_it(start_engine, monkeypatch, capsys):
    url = start_engine(api_key="my-own-key", admin_key="my-admin-key")
    cell = 'kind = "closed"\nconcurrency = 1\ncount = 1\nprompt_tokens = 8\noutput_tokens = 2'
    Path("theirs.toml").write_text(f'repeats = 1\n[arms.a]\nurl = "{url}"\n[[cells]]\n{cell}')
    monkeypatch.setenv("STEPDECK_API_KEY", "my-own-key")
    monkeypatch.setenv("STEPDECK_ADMIN_KEY", "my-admin-key")
    assert stepdeck("run theirs.toml") == 2
    assert f"set STEPDECK_URL={url}" in capsys.readouterr().err
    monkeypatch.setenv("STEPDECK_URL", f"{url},{url.replace('127.0.0.1', 'localhost')}")
    assert stepdeck("run theirs.toml") == 0


def test_an_alerts_command_gets_no_key(monkeypatch):
    for name in ("API", "ADMIN", "HASH", "CLUSTER"):
        monkeypatch.setenv(f"STEPDECK_{name}_KEY", f"key-for-{name}")
    monkeypatch.setenv("VLLM_API_KEY", "key-for-vllm")
    monkeypatch.setenv("OPENAI_API_KEY", "key-for-API")
    monkeypatch.setenv("PAGER_KEY", "its-own")
    command = AlertCommand("env > seen", pytest.fail)
    command.send(b"{}")
    command.close()
    assert "key-for-" not in (seen := Path("seen").read_text()) and "PAGER_KEY=its-own" in seen


def test_exports_are_private_and_leave_out_plain_hashes():
    plain, keyed = token_hash([1]), HashKey().keyed(token_hash([2]))
    with History(Path("history.db")) as history:
        record(history, [request("end", "a", 1, prompt_hash=plain, output_hash=keyed)])
    for name in ("new.csv", "new.jsonl", "new.pftrace", "new.html"):
        view = "--view requests" if name.endswith(("csv", "jsonl")) else ""
        assert stepdeck(f"export last -o {name} {view}") == 0
        assert mode(name) == 0o600 and plain not in Path(name).read_text()
    assert json.loads(Path("new.jsonl").read_text())["output_hash"] == keyed
    for kept in (0o600, 0o640):
        Path("new.csv").chmod(kept)
        assert stepdeck("export last -o new.csv") == 0 and mode("new.csv") == kept


def test_exports_leave_out_the_errors_of_an_earlier_format():
    shutil.copy(Path(__file__).parents[1] / "storage/fixtures/v2.db", "history.db")
    quoting = f'the grammar is refused: "{PIN}"'
    with closing(sqlite3.connect("history.db")) as old, old:
        old.execute("UPDATE client_requests SET error = ?", [quoting])
        problems = json.dumps([f"1 request failed: {quoting}"])
        old.execute("UPDATE trial_records SET valid = 0, problems = ?", [problems])
        (run_id,) = old.execute("SELECT min(run_id) FROM trial_records").fetchone()
    for target in ("a.csv --view requests", "a.jsonl --view trials", "a.md", "a.html"):
        assert stepdeck(f"export {run_id} -o {target}") == 0
        text = Path(target.split()[0]).read_text()
        assert PIN not in text and "left out" in text, target
    with History(Path("history.db")) as history:
        assert rows(history, "SELECT DISTINCT error FROM client_requests") == [(quoting,)]
        new_id, _ = record(history, [request("end", "a", 1, error="the queue is full")])
    assert stepdeck(f"export {new_id} -o a.csv --view requests") == 0
    assert "the queue is full" in Path("a.csv").read_text()


def test_a_servers_hashes_need_its_key(start_engine):
    def served(**settings):
        engine = Caller(start_engine(**settings))
        engine.complete([4, 8, 2, 1]).raise_for_status()
        ends = eventually(
            lambda: [e for e in engine.client.telemetry().events if getattr(e, "outcome", None)]
        )
        return engine.status().hash_key_fingerprint, ends[0].prompt_hash

    plain, own, shared = token_hash([4, 8, 2, 1]), HashKey(), HashKey(SecretStr("s" * 16))
    assert served() == (own.fingerprint, own.keyed(plain))
    assert served(hash_key="s" * 16) == (shared.fingerprint, shared.keyed(plain))
    assert len({plain, own.keyed(plain)[1:], shared.keyed(plain)[1:]}) == 3
    assert mode(secrets_folder() / "hash-key") == 0o600


def test_an_older_engines_plain_hashes_are_keyed_as_they_are_read():
    event = {"type": "request", "time": 0, "phase": "end", "request_id": "a", "step": 0}
    event |= {"prompt_tokens": 1, "max_tokens": 1, "prompt_hash": "ab12"}
    page = {"boot_id": "b", "events": [event], "next": 1, "dropped": 0}
    assert read_page(json.dumps(page).encode()).events[0].prompt_hash == HashKey().keyed("ab12")


def test_a_recipes_hashes_are_keyed_and_equal_between_arms_and_runs(tmp_path):
    for _ in range(2):
        run(tmp_path, recipe(closed(count=1), arms={"a": {}, "b": {"chunk": 8}}), simulate=COST)
    with History(tmp_path / "history.db") as history:
        (hashes,) = rows(history, "SELECT DISTINCT prompt_hash, output_hash FROM requests")
        assert rows(history, "SELECT DISTINCT output_hash FROM client_requests") == [hashes[1:]]
        assert len(rows(history, "SELECT DISTINCT output_hash FROM trials")) == 1
    assert all(each.startswith("k") for each in hashes)


def test_a_servers_complaint_is_stored_without_the_prompt(tmp_path):
    Path("prompts.jsonl").write_text(json.dumps({"prompt": PIN}))
    cell = {"kind": "prompts", "path": "prompts.jsonl"}
    with mock_server(lambda body: (500, f"cannot take {body['prompt']}")) as server:
        [trial] = run(tmp_path, recipe(cell, warmup=False), url=server.url).trials
    assert "HTTP 500 cannot take [request text left out]" in trial.problems[0]
    assert not any(PIN.encode() in path.read_bytes() for path in tmp_path.glob("history.db*"))


@pytest.mark.parametrize(
    ("complaint", "kept"),
    [
        ("bad input: 'My PIN", "bad input:"),
        ("{'type': 'x', 'input': 'My'}", ""),
        ("found 4821 in it", "found"),
        ("blocked word `swordfish`", "blocked word"),
        ("cannot read 暗証", "cannot read"),
        ("this model's context is 4096 tokens; lower 'max_tokens'", None),
    ],
)
def test_a_complaint_is_cut_where_it_may_quote(complaint, kept):
    sent = f'POST / HTTP/1.1\r\n\r\n{{"prompt":"{PIN}, swordfish","max_tokens":4096}}'.encode()
    expected = complaint if kept is None else f"{kept} [request text left out]".strip()
    assert without_request_text(complaint, sent) == expected


def test_a_bare_ab_sends_nothing_without_consent(start_engine, monkeypatch, capsys):
    engine = Caller(start_engine())
    monkeypatch.setenv("STEPDECK_PORT", engine.url.rpartition(":")[2])
    assert stepdeck("ab chunk=64") == 2
    assert f"give --url {engine.url}" in " ".join(capsys.readouterr().err.split())
    assert engine.status().last_seq == 0


def test_on_a_terminal_it_asks(start_engine):
    engine = Caller(start_engine())
    for answer, then in (("\r", "nothing was sent"), ("y\r", "Using the engine")):
        assert engine.status().last_seq == 0
        with Terminal("ab", "chunk=64", STEPDECK_PORT=engine.url.rpartition(":")[2]) as terminal:
            terminal.wait_for(r"y/N")
            terminal.press(answer)
            terminal.wait_for(then)


async def test_demo_traffic_asks_first_on_a_server_with_users(start_engine, console):  # noqa: F811
    (engine := Caller(start_engine())).complete().raise_for_status()
    async with console(engine.url) as operator:
        await operator.sees("LIVE")
        await operator.press("d", then="Send demo traffic")
        await operator.press("enter")
        await operator.loses("Send demo traffic")
        assert operator.workspace.demo is None
        await operator.press("d", then="Send demo traffic")
        await operator.press("y", "enter")
        await operator.until(lambda: operator.workspace.demo_running)
