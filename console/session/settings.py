"""Settings: a flag, then STEPDECK_*, then stepdeck.toml, then the default."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import platformdirs
from pydantic import Field, field_validator

from console.session.trust import CHOSEN_FILE_VARIABLE, check_found_file
from engine_bridge.protocol.errors import BadInput, unknown
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.other_names import our_name_for
from engine_bridge.protocol.policy import Policy, spell
from engine_bridge.protocol.server import ServerOptions
from engine_bridge.protocol.validation import Number, Strict, plain_keys
from engine_bridge.sizing.defaults import GPU_DEFAULTS
from engine_bridge.support.files import read_text, read_toml
from engine_bridge.support.private import replace_privately
from engine_bridge.support.times import parse_age

if TYPE_CHECKING:
    from engine_bridge.client.finding import FleetAddress
    from engine_bridge.client.fleet import Fleet
    from engine_bridge.client.keys import Keys
    from recipes.monitor.limits import WatchOptions

PREFIX = "STEPDECK_"
FILE_NAME = "stepdeck.toml"
_PORT_NAME = re.compile(r"(?=.*[a-z])[a-z0-9][-a-z0-9]{0,14}")


class ClientOptions(Strict):
    db: Path | None = None
    """The history file."""
    url: tuple[str, ...] = ()
    """A server's address; give it once for each server."""
    dns: tuple[str, ...] = ()
    """A DNS name, such as a headless service's: each of its addresses is a server."""
    pods: str | None = None
    """A Kubernetes label selector, such as app=llama: every pod that matches is a server."""
    namespace: str | None = None
    """The pods' namespace; by default the kubeconfig's or the service account's."""
    pod_port: int | str | None = None
    """The pods' port, by number or name; by default 8470, 8000 or `http` if declared, else 8000."""
    retention_days: Number | None = Field(None, gt=0)
    """Delete recorded data older than this. Labelled runs are kept."""
    keep_steps: str | None = None
    """Thin steps older than this, such as 6h. Requests, long gaps, totals and alerts stay."""
    slo: str | None = None
    """An SLO to watch while recording, such as "TTFT p99 under 2 s and ITL p99 under 100 ms"."""
    on_alert: str | None = None
    """A shell command, which gets each alert and its end as JSON on standard input."""

    @field_validator("keep_steps")
    @classmethod
    def _an_age(cls, value: str | None) -> str | None:
        try:
            if value is None or parse_age(value) > 0:
                return value
        except BadInput:
            pass
        raise ValueError("give a length of time with its unit, such as 6h or 2d")

    @field_validator("url", "dns", mode="before")
    @classmethod
    def _addresses(cls, value: object) -> object:
        """One text may hold several, between commas. A comma in a URL's query divides nothing."""
        if not isinstance(value, str):
            return value
        between = r",(?=\s*https?://)" if "?" in value else ","
        return [part.strip() for part in re.split(between, value) if part.strip()]

    @field_validator("pods", mode="before")
    @classmethod
    def _one_selector(cls, value: object) -> object:
        if isinstance(value, list) and len(value) != 1:
            raise ValueError("give one selector; 'app in (a,b)' matches either of two labels")
        selector = value[0] if isinstance(value, list) else value
        if isinstance(selector, str) and not selector.strip():
            raise ValueError("needs a label selector, such as app=llama")
        return selector

    @field_validator("pod_port", mode="before")
    @classmethod
    def _port(cls, value: object) -> object:
        if str(value).isdecimal() and 0 < int(str(value)) < 2**16:
            return int(str(value))
        if value is None or (isinstance(value, str) and _PORT_NAME.fullmatch(value)):
            return value
        raise ValueError(f"must be from 1 to 65535, or a container port's name, not {value!r:.40}")


WATCH_KEYS = ("slo", "on_alert")
KEEP_KEYS = ("retention_days", "keep_steps")
FINDING_KEYS = ("url", "dns", "pods")  # the ways to find servers, of which one is in force
_POD_KEYS = ("namespace", "pod_port")
FLEET_KEYS = (*FINDING_KEYS, *_POD_KEYS)

_SECTIONS: dict[str, type[Strict]] = {
    "engine": EngineOptions,
    "policy": Policy,
    "server": ServerOptions,
    "client": ClientOptions,
}
_SECTION_OF = {key: name for name, model in _SECTIONS.items() for key in model.model_fields}


@dataclass(frozen=True)
class Settings:
    engine: EngineOptions
    policy: Policy
    server: ServerOptions
    client: ClientOptions

    @property
    def db(self) -> Path:
        default = platformdirs.user_data_path("stepdeck") / "history.db"
        return (self.client.db or default).expanduser()

    @property
    def names_servers(self) -> bool:
        return any(getattr(self.client, key) for key in FINDING_KEYS)

    @property
    def is_fleet(self) -> bool:
        """Whether there may be several servers, however many there are just now."""
        return bool(self.client.dns or self.client.pods or len(set(self.client.url)) > 1)

    @property
    def url(self) -> str:
        """For a command that works on one server: the one that was named, or else the local one."""
        client = self.client
        if self.is_fleet:
            named = (
                f"the pods {client.pods}" if client.pods else ", ".join(client.dns or client.url)
            )
            raise BadInput(
                f"this command works on one server, and the settings name a fleet ({named}); "
                "choose one with a single --url"
            )
        return client.url[0] if client.url else f"http://127.0.0.1:{self.server.port}"

    @property
    def address(self) -> "FleetAddress":
        """Of the servers that were named, or else of the local one."""
        from engine_bridge.client.finding import FleetAddress

        if self.client.pods is None and not self.names_servers:
            return FleetAddress(url=(self.url,))
        return FleetAddress(**{key: getattr(self.client, key) for key in FLEET_KEYS})

    def fleet(self) -> "Fleet":
        """The caller closes it."""
        return self.address.open(self.keys)

    @property
    def keys(self) -> "Keys":
        from engine_bridge.client.keys import Keys

        return Keys(self.api_key, self.admin_key)

    @property
    def watching(self) -> "WatchOptions":
        from recipes.monitor.limits import WatchOptions  # only commands that record need it

        client = self.client
        steps_s = parse_age(client.keep_steps) if client.keep_steps else None
        return WatchOptions(client.slo, client.on_alert, client.retention_days, steps_s)

    @property
    def api_key(self) -> str | None:
        return self.server.api_key.get_secret_value() if self.server.api_key else None

    @property
    def admin_key(self) -> str | None:
        return self.server.admin_key.get_secret_value() if self.server.admin_key else None


def flag_name(key: str) -> str:
    return "--" + key.replace("_", "-")


def settings_path() -> Path:
    """The settings file that the user chose, or else the working folder's, or else the user's."""
    if chosen := os.environ.get(CHOSEN_FILE_VARIABLE):
        return Path(chosen).expanduser()
    local = Path(FILE_NAME)
    return local if local.exists() else _users_file()


def _users_file() -> Path:
    return platformdirs.user_config_path("stepdeck") / FILE_NAME


def load_settings(**flags: Any) -> Settings:
    """The settings in force. A flag that is None was not given."""
    given = {key: value for key, value in flags.items() if value is not None}
    if (path := settings_path()).is_dir():
        raise BadInput(f"cannot read {path}: Is a directory")
    if (chosen := os.environ.get(CHOSEN_FILE_VARIABLE)) and not path.exists():
        raise BadInput(f"{CHOSEN_FILE_VARIABLE} names {path}, which does not exist")
    saved = _from_file(path)
    settings = _merged(
        {str(path): saved, f"{PREFIX}* in the environment": _from_environment(), None: given}
    )
    if not (chosen or path.absolute() == _users_file()):
        check_found_file(path, saved, settings.engine, settings.server)
    for key in _POD_KEYS:
        if key in given and settings.client.pods is None:
            raise BadInput(f"{flag_name(key)} goes with --pods")
    return settings


def _from_environment() -> dict[str, str]:
    """Every STEPDECK_* variable that is not empty, so that a misspelt one is noticed."""
    return {
        name.removeprefix(PREFIX).lower(): value
        for name, value in os.environ.items()
        if name.startswith(PREFIX) and value and name != CHOSEN_FILE_VARIABLE
    }


def _from_file(path: Path) -> dict[str, Any]:
    """The settings file, in any encoding. A key may stand at the top or in its section's table."""
    values: dict[str, Any] = {}
    try:
        for name, entry in plain_keys(read_toml(path) if path.is_file() else {}).items():
            is_table = isinstance(entry, dict) and name not in _SECTION_OF
            if is_table and name not in _SECTIONS:
                raise ValueError(unknown("table", name, _SECTIONS))
            table = plain_keys(entry) if is_table else {name: entry}
            if twice := table.keys() & values.keys():
                raise ValueError(f"{min(twice)} is given twice")
            values |= table
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    return values


def save_policy(
    policy: Policy, defaults: Mapping[str, Any] | None = None, named: Collection[str] = ()
) -> Path:
    """Write the policy into the settings file, keeping all else in it, comments included.

    A key that only has the device's value in `defaults` is left out, unless it is `named` or in the
    file already: it would hold the next model or device to this one's sizes.
    """
    named = {*named, *_saved_policy()}
    unchosen = {key: (defaults or {}).get(key) for key in GPU_DEFAULTS if key not in named}
    return _write_policy({k: value for k, value in policy if (k, value) not in unchosen.items()})


def save_change(change: Mapping[str, Any]) -> Path:
    """Merge `change` into the settings file's policy, and add no other key to it."""
    saved = _saved_policy()
    policy = Policy().merged(saved, str(settings_path())).merged(change)
    return _write_policy({key: value for key, value in policy if key in saved or key in change})


def _saved_policy() -> dict[str, Any]:
    """The settings file's policy keys. A broken file is reported here, and so not overwritten."""
    values = _from_file(settings_path())
    return {key: value for key, value in values.items() if key in Policy.model_fields}


def _write_policy(values: Mapping[str, Any]) -> Path:
    import tomlkit

    path = settings_path()
    document = tomlkit.parse(read_text(path)) if path.exists() else tomlkit.document()
    for name in [name for name in document if _is_policy_key(name)]:
        del document[name]
    table_name = next((name for name in document if name.lower() == "policy"), "policy")
    table = document.setdefault(table_name, tomlkit.table())
    for name in [name for name in table if name not in Policy.model_fields]:
        del table[name]  # another spelling of a key that is written next
    for key, value in values.items():
        if isinstance(value, dict):
            table[key] = inline = tomlkit.inline_table()
            inline.update(value)
        else:
            table[key] = spell(value) if value is None else value
    target = path.resolve()
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with replace_privately(target) as file:
            file.write(tomlkit.dumps(document))
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
    return path


def _is_policy_key(name: str) -> bool:
    return plain_keys({name: None}).keys() <= Policy.model_fields.keys()


def _merged(layers: Mapping[str | None, Mapping[str, Any]]) -> Settings:
    """Each section, merged by its own rule. The layers come by name, the weakest first."""
    engine, policy = EngineOptions(), Policy()
    server, client = ServerOptions(), ClientOptions()
    for source, values in layers.items():
        part = _by_section(values, source)
        engine = engine.merged(part["engine"], source)
        policy = policy.merged(part["policy"], source)
        server = ServerOptions.parse(server.model_dump(exclude_unset=True) | part["server"], source)
        client = _merged_client(client, part["client"], source)
    return Settings(engine, policy, server, client)


def _merged_client(
    weaker: ClientOptions, given: dict[str, Any], source: str | None
) -> ClientOptions:
    """A way to find servers displaces the weaker layers' ways."""
    ways = [key for key in FINDING_KEYS if key in given]
    if len(ways) > 1:
        named = " and ".join(ways if source else map(flag_name, ways))
        cause = f"{named} are different ways to find servers; give one of them"
        raise BadInput(f"{source}: {cause}" if source else cause)
    kept = weaker.model_dump(exclude_unset=True, exclude=set(FINDING_KEYS) if ways else None)
    return ClientOptions.parse(kept | given, source)


def _by_section(values: Mapping[str, Any], source: str | None) -> dict[str, dict[str, Any]]:
    parts: dict[str, dict[str, Any]] = {name: {} for name in _SECTIONS}
    for key, value in values.items():
        if key not in _SECTION_OF:
            cause = our_name_for(key) or unknown("setting", key, _SECTION_OF)
            raise BadInput(f"{source}: {cause}" if source else cause)
        parts[_SECTION_OF[key]][key] = value
    return parts
