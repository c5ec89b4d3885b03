"""Settings: a flag, then STEPDECK_*, then stepdeck.toml, then the default."""

import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
from pydantic import Field
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    TomlConfigSettingsSource,
)

from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import RETIRED, Policy, spell
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.protocol.validation import Number, Strict, plain_keys
from engine_bridge.sizing.defaults import GPU_DEFAULTS
from engine_bridge.support.files import read_text, read_toml

if TYPE_CHECKING:
    from recipes.monitor.limits import WatchOptions

PREFIX = "STEPDECK_"
FILE_NAME = "stepdeck.toml"


class ClientOptions(Strict):
    db: Path | None = None
    """The history file."""
    url: str | None = None
    """The engine to talk to."""
    retention_days: Number | None = Field(None, gt=0)
    """Drop what live recordings hold beyond this age."""
    slo: str | None = None
    """Limits to watch while recording, such as "TTFT p99 under 2 s and ITL p99 under 100 ms"."""
    on_alert: str | None = None
    """A shell command, which gets each alert and its end as JSON on standard input."""


WATCH_KEYS = ("slo", "on_alert")

_SECTIONS: dict[str, type[Strict]] = {
    "engine": EngineOptions,
    "policy": Policy,
    "server": ServerOptions,
    "client": ClientOptions,
}
_SECTION_OF = {key: name for name, model in _SECTIONS.items() for key in model.model_fields}


class _Environment(EnvSettingsSource):
    """Every STEPDECK_* variable. The stock source would pass over a misspelt one in silence."""

    def __call__(self) -> dict[str, Any]:
        ours = (name for name in self.env_vars if name.startswith(PREFIX))
        return {name.removeprefix(PREFIX).lower(): self.env_vars[name] for name in ours}


class _File(TomlConfigSettingsSource):
    """The settings file, in any encoding. A key may stand at the top or in its section's table."""

    def _read_file(self, file_path: Any) -> dict[str, Any]:
        values: dict[str, Any] = {}
        try:
            for name, entry in plain_keys(read_toml(file_path)).items():
                if isinstance(entry, dict) and name not in _SECTIONS:
                    raise ValueError(unknown("table", name, _SECTIONS))
                table = plain_keys(entry) if isinstance(entry, dict) else {name: entry}
                if twice := table.keys() & values.keys():
                    raise ValueError(f"{min(twice)} is given twice")
                values |= table
        except ValueError as error:
            raise BadInput(f"{file_path}: {error}") from None
        return values


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        frozen=True, defer_build=True, env_prefix=PREFIX, env_ignore_empty=True, case_sensitive=True
    )

    engine: EngineOptions
    policy: Policy
    server: ServerOptions
    client: ClientOptions

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        # The stock merge overwrites key by key, so a pacing flag could not displace the file's.
        if (path := settings_path()).is_dir():
            raise BadInput(f"cannot read {path}: Is a directory")
        layers = {
            str(path): _File(cls, path),
            f"{PREFIX}* in the environment": _Environment(cls),
            None: init_settings,
        }
        return (InitSettingsSource(cls, _merged(layers)),)

    @property
    def db(self) -> Path:
        default = platformdirs.user_data_path("stepdeck") / "history.db"
        return (self.client.db or default).expanduser()

    @property
    def url(self) -> str:
        """The engine that was named, or else the local one."""
        return self.client.url or f"http://127.0.0.1:{self.server.port}"

    @property
    def watching(self) -> "WatchOptions":
        from recipes.monitor.limits import WatchOptions  # only commands that record need it

        return WatchOptions(self.client.slo, self.client.on_alert, self.client.retention_days)

    @property
    def api_key(self) -> str | None:
        return self.server.api_key.get_secret_value() if self.server.api_key else None

    @property
    def admin_key(self) -> str | None:
        return self.server.admin_key.get_secret_value() if self.server.admin_key else None


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def settings_path() -> Path:
    """The working folder's settings file if there is one, or else the user's."""
    local = Path(FILE_NAME)
    return local if local.exists() else platformdirs.user_config_path("stepdeck") / FILE_NAME


def load_settings(**flags: Any) -> Settings:
    """The settings in force. A flag that is None was not given."""
    return Settings(**{key: value for key, value in flags.items() if value is not None})


def save_policy(
    policy: Policy, defaults: Mapping[str, Any] | None = None, named: Collection[str] = ()
) -> Path:
    """Write the policy into the settings file, keeping all else in it, comments included.

    A key that only has the device's value in `defaults` is left out, unless it is `named` or in the
    file already: it would hold the next model or device to this one's sizes.
    """
    import tomlkit

    path = settings_path()
    document = tomlkit.document()
    if path.exists():
        named = {*named, *_File(Settings, path)()}  # a broken file is reported, not overwritten
        document = tomlkit.parse(read_text(path))
    unchosen = {key: (defaults or {}).get(key) for key in GPU_DEFAULTS if key not in named}
    for name in [name for name in document if _is_policy_key(name)]:
        del document[name]
    table_name = next((name for name in document if name.lower() == "policy"), "policy")
    table = document.setdefault(table_name, tomlkit.table())
    for name in [name for name in table if name not in Policy.model_fields]:
        del table[name]  # another spelling of a key that is written next
    for key, value in policy:
        if (key, value) not in unchosen.items():
            table[key] = spell(value) if value is None else value
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        draft.touch(mode=target.stat().st_mode if target.exists() else 0o600)  # it may hold keys
        draft.write_text(tomlkit.dumps(document), encoding="utf-8")
        draft.replace(target)
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    return path


def _is_policy_key(name: str) -> bool:
    return plain_keys({name: None}).keys() <= Policy.model_fields.keys()


def _merged(layers: Mapping[str | None, PydanticBaseSettingsSource]) -> dict[str, Strict]:
    """Each section, merged by its own rule. The layers come by name, the weakest first."""
    engine, policy = EngineOptions(), Policy()
    server, client = ServerOptions(), ClientOptions()
    for source, read in layers.items():
        part = _by_section(read(), source)
        engine = engine.merged(part["engine"], source)
        policy = policy.merged(part["policy"], source)
        server = ServerOptions.parse(server.model_dump(exclude_unset=True) | part["server"], source)
        client = ClientOptions.parse(client.model_dump(exclude_unset=True) | part["client"], source)
    return {"engine": engine, "policy": policy, "server": server, "client": client}


def _by_section(values: Mapping[str, Any], source: str | None) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
    for key, value in values.items():
        if key not in _SECTION_OF:
            cause = Policy.refusal(key) if key in RETIRED else unknown("setting", key, _SECTION_OF)
            raise BadInput(f"{source}: {cause}" if source else cause)
        parts[_SECTION_OF[key]][key] = value
    return parts
