from pathlib import Path

import pytest

from console.session.settings import load_settings, save_policy
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.policy import Policy


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := Path("stepdeck.toml")).touch()
    return path


def test_a_flag_beats_the_environment_which_beats_the_file(file, monkeypatch):
    file.write_text("chunk = 1\nstretch = 2\nport = 9000\n[policy]\nmax_num_seqs = 3\n")
    monkeypatch.setenv("STEPDECK_CHUNK", "4")
    monkeypatch.setenv("STEPDECK_STRETCH", "5")
    settings = load_settings(chunk="6", stretch=None)
    assert settings.policy == Policy(chunk=6, stretch=5, max_num_seqs=3)
    assert settings.url == "http://127.0.0.1:9000"


def test_a_pacing_flag_displaces_the_saved_rule(file):
    file.write_text('decode_priority = "paced"')
    assert load_settings(prefill_schedule_interval="4").policy.decode_priority == "off"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CHUNCK": "1"}, "did you mean 'chunk'"),
        ({"FAIRNESS_ENGINE": "x"}, "fairness_engine is retired"),
        ({"PREFILL_COMPUTE_SHARE": "1"}, "prefill_compute_share: must be strictly between"),
        (
            {"PREFILL_COMPUTE_SHARE": "0.5", "PREFILL_SCHEDULE_INTERVAL": "2"},
            "prefill_compute_share and prefill_schedule_interval",
        ),
    ],
)
def test_the_environment_is_checked(file, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(f"STEPDECK_{name}", value)
    with pytest.raises(BadInput, match=f"in the environment: .*{message}"):
        load_settings()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[polcy]\nchunk = 1", "did you mean 'policy'"),
        ("chunk = 1\n[policy]\nchunk = 2", "chunk is given twice"),
        ("\nstretch = 1,5", "line 2"),
    ],
)
def test_a_bad_file_is_named_and_never_overwritten(file, text, message):
    file.write_text(text)
    for action in (load_settings, lambda: save_policy(Policy())):
        with pytest.raises(BadInput, match=f"stepdeck.toml: .*{message}"):
            action()
    assert file.read_text() == text


def test_a_bad_key_is_not_repeated_in_the_message(file):
    file.write_text("api_key = 123456789")
    with pytest.raises(BadInput, match="api_key") as refusal:
        load_settings()
    assert "123456789" not in str(refusal.value)


def test_saving_keeps_the_rest_of_the_file(file):
    text = (
        '# ours\nModel = "m"\nCHUNK = 5\n[Policy]\nDecode-Priority = "auto"\n[server]\nport = 1\n'
    )
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    file.chmod(0o640)
    policy = Policy(chunk=7, prefill_schedule_interval=2)
    save_policy(policy)
    settings = load_settings()
    assert (settings.policy, settings.engine.model, settings.server.port) == (policy, "m", 1)
    assert file.read_text().startswith("# ours")
    assert file.stat().st_mode & 0o777 == 0o640


def test_a_utf16_file_is_read_and_an_empty_variable_is_unset(file, monkeypatch):
    file.write_text('model = "modèle"\nchunk = 9\n', encoding="utf-16")
    monkeypatch.setenv("STEPDECK_CHUNK", "")
    settings = load_settings()
    assert (settings.engine.model, settings.policy.chunk) == ("modèle", 9)


def test_a_folder_in_the_files_place_is_refused(file):
    file.unlink()
    file.mkdir()
    with pytest.raises(BadInput, match=r"cannot read stepdeck\.toml"):
        load_settings()
