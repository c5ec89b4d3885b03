import json
import socket

import pytest

from console.cli import main
from engine_bridge.native.runtime.loading import load_executor
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.sizing import diagnosis
from tests.engine_bridge.native.runtime.tiny import CONFIGS, save_checkpoint


@pytest.fixture
def doctor(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    save_checkpoint(tmp_path / "tiny", CONFIGS["gemma3"])

    def run(line):
        with pytest.raises(SystemExit) as end:
            main(["doctor", "--json", "--model", "tiny", "--db", "history.db", *line.split()])
        report = json.loads(capsys.readouterr().out)
        return end.value.code, report, {check["name"]: check for check in report["checks"]}

    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        (tmp_path / "stepdeck.toml").write_text(f"port = {unused.getsockname()[1]}")
        yield run


def test_the_slow_path_is_a_warning(doctor, tmp_path):
    code, report, checks = doctor("--device cpu --kernels reference")
    assert (code, report["kernels"], report["dtype"]) == (0, "reference", "float32")
    assert checks["kernels"]["state"] == "warn"
    assert "slow reference path is on" in checks["kernels"]["detail"]
    assert {checks[name]["state"] for name in ("model", "memory", "history", "engine")} == {"ok"}
    assert not (tmp_path / "history.db").exists()


def test_a_folder_with_no_tokenizer_fails_here_and_before_the_weights_load(doctor, tmp_path):
    (tmp_path / "tiny/tokenizer.json").unlink()
    (tmp_path / "tiny/model.safetensors").write_text("never read")
    with pytest.raises(BadInput, match=r"tiny has no tokenizer\.json") as raised:
        load_executor(EngineOptions(model="tiny", threads=1), Policy())
    check, _ = diagnosis._model("tiny")
    assert (check.state, check.detail) == ("fail", str(raised.value))


def test_every_fault_is_reported_at_once(doctor, tmp_path):
    (tmp_path / "tiny/model.safetensors").write_text("version https://git-lfs")
    (tmp_path / "history.db").write_text("not a database, though long enough to be read as one")
    code, report, checks = doctor("--device cuda:99")
    assert (code, report["kernels"]) == (1, None)
    failed = {name for name, check in checks.items() if check["state"] == "fail"}
    assert failed == {"kernels", "model", "history"}
