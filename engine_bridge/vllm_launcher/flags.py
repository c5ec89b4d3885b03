"""Reads the user's vLLM flags as vLLM will, as far as they decide how stepdeck can reach it."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import yaml

from engine_bridge.protocol.errors import BadInput

# vLLM has no other flag whose whole name begins one of these, so a prefix is an abbreviation.
KNOWN_FLAGS = (
    *("--model", "--host", "--port", "--api-key", "--config"),
    *("--scheduler-cls", "--middleware", "--api-server-count"),
    *("--headless", "--uds", "--grpc", "--grpc-port", "--omni"),
    *("--data-parallel-multi-port-external-lb", "--enable-elastic-ep", "--no-enable-elastic-ep"),
    *("--ssl-certfile", "--ssl-keyfile", "--ssl-cert-reqs", "--disable-log-stats"),
    *("--enable-logging-iteration-details", "--no-enable-logging-iteration-details"),
)
SHORT_FLAGS = {"-asc": "--api-server-count", "-dpm": "--data-parallel-multi-port-external-lb"}

Flags = dict[str, str]  # by full name, the word that follows; for a switch it means nothing


def read_flags(words: Sequence[str]) -> Flags:
    """The known flags among `words` and in their `--config` file. The last of each wins."""
    given = list(_known(words))
    if path := dict(given).get("--config"):
        if "--config" not in words:
            raise BadInput(f"vLLM would ignore its config file; write it as `--config {path}`")
        given = [*_known(_config_words(Path(path))), *given]
    flags: Flags = {}
    for name, value in given:
        flags.pop(name.replace("--no-", "--", 1), None)
        flags[name] = value
    return flags


def _known(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    for word, following in zip(words, [*words[1:], ""], strict=False):
        typed, equals, value = word.partition("=")
        if name := _full_name(typed.replace("_", "-")):
            yield name, value if equals else following


def _full_name(typed: str) -> str | None:
    """None for another flag, and for an ambiguous abbreviation, which vLLM itself refuses."""
    if typed in KNOWN_FLAGS or not typed.startswith("--"):
        return typed if typed in KNOWN_FLAGS else SHORT_FLAGS.get(typed)
    matches = [name for name in KNOWN_FLAGS if name.startswith(typed)]
    return matches[0] if len(matches) == 1 else None


def _config_words(path: Path) -> list[str]:
    try:
        config = yaml.safe_load(path.read_bytes())
    except (OSError, yaml.YAMLError) as error:
        # A YAML error quotes the line, which may hold a key.
        cause = error.strerror if isinstance(error, OSError) else "it is not valid YAML"
        raise BadInput(f"cannot read vLLM's --config {path}: {cause}") from None
    if not isinstance(config, dict):
        raise BadInput(f"vLLM's --config {path} must hold `flag: value` lines")
    return [
        f"--no-{key}" if value is False else f"--{key}={each}"
        for key, value in config.items()
        for each in (value if isinstance(value, list) else [value])
    ]
