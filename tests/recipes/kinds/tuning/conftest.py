import pytest

from console.cli import main
from storage.history import History

MIXED = """
[[cells]]
kind = "closed"
prompt_tokens = { p50 = 40, p70 = 60, p80 = 900 }
output_tokens = { p10 = 4, p90 = 12 }
concurrency = 3
count = 10
"""


@pytest.fixture
def history(tmp_path):
    with History(tmp_path / "history.db") as history:
        yield history


@pytest.fixture
def stepdeck(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("STEPDECK_DB", "history.db")
    (tmp_path / "mixed.toml").write_text(MIXED)

    def command(*words, code=0):
        with pytest.raises(SystemExit) as end:
            main(words)
        out, err = capsys.readouterr()
        assert end.value.code == code, err
        return err if code == 2 else out

    return command
