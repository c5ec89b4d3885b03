"""`stepdeck` with no command."""

from dataclasses import replace
from typing import Any

from console.commands.common.flags import KEYS, DbFlag, with_flags
from console.commands.common.opening import has_terminal, open_console
from console.session.live import LiveFeed, attach_feed, engine_answers
from console.session.settings import WATCH_KEYS, ClientOptions, Settings, flag_name, load_settings
from engine_bridge.protocol.errors import BadInput
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.server import ServerOptions

_OF_CONSOLE = {"port", "live_switch", *WATCH_KEYS}
_PROBE_S = 3.0


@with_flags(
    EngineOptions,
    Policy,
    ServerOptions,
    ClientOptions,
    only={*EngineOptions.model_fields, *Policy.model_fields, *_OF_CONSOLE, *KEYS},
)
def command(flags: dict[str, Any], db: DbFlag = None) -> None:
    """Open the console on the local engine, starting one if none runs.

    With no terminal, run the quickstart recipe and print its result.
    """
    settings = load_settings(db=db, **flags)
    if not has_terminal():
        _quickstart(settings, flags)
        return
    if settings.names_servers and "port" in flags:
        raise BadInput(
            "--port is for the local engine, but the settings name another; "
            "`stepdeck attach URL` opens the one that you choose"
        )
    attach = settings.names_servers or engine_answers(settings, _PROBE_S)
    if attach and (given := [key for key in flags if key not in ("port", *KEYS, *WATCH_KEYS)]):
        raise BadInput(
            f"{flag_name(given[0])} is for an engine that is started here, but there is one at "
            f"{settings.url}; leave the flag out to attach to it, or give another --port"
        )
    open_console(settings, attach_feed(settings) if attach else LiveFeed(settings, launch=True))


def _quickstart(settings: Settings, flags: dict[str, Any]) -> None:
    """Run quickstart on a new engine: a script must not switch the policy of a serving one."""
    from console.commands.common.running import run_and_report, run_config
    from recipes.kinds.recipe import run_recipe
    from recipes.load.schema import load_recipe

    if given := flags.keys() & _OF_CONSOLE:
        raise BadInput(
            f"{flag_name(min(given))} is for the console; with no terminal, quickstart runs on an "
            "engine of its own"
        )
    local = replace(settings, client=ClientOptions())
    recipe, config = load_recipe("quickstart"), run_config(local, flags, None)
    run_and_report(
        lambda history, progress: run_recipe(recipe, history, config, progress),
        settings.db,
        as_json=False,
    )
