"""Reaching a server, or starting an engine. A simulation imports none of this."""

from contextlib import ExitStack
from typing import Any

from engine_bridge.client.engine import EngineClient, OtherVersion
from engine_bridge.client.http import NoAnswer
from engine_bridge.client.launch import LocalEngine
from engine_bridge.protocol.errors import BadInput, StepdeckError
from engine_bridge.protocol.options import EngineOptions
from engine_bridge.protocol.policy import Policy
from engine_bridge.protocol.status import Status
from recipes.runner.engine_testbed import EngineTestbed
from recipes.runner.foreign_testbed import ForeignTestbed
from recipes.runner.progress import ProgressReporter
from recipes.runner.testbed import OnSwitch, RunConfig, Testbed


def start(
    options: EngineOptions,
    policy: Policy,
    progress: ProgressReporter,
    on_switch: OnSwitch,
    stack: ExitStack,
) -> EngineTestbed:
    progress.announce("Starting an engine")
    engine = stack.enter_context(LocalEngine(options, policy, progress.loading))
    client = stack.enter_context(EngineClient(engine.url))
    testbed = EngineTestbed(client, client.status(), progress, on_switch)
    testbed.identity.url = None  # the address ends with the run
    return testbed


def attach(
    url: str,
    flags: dict[str, Any],
    config: RunConfig,
    progress: ProgressReporter,
    on_switch: OnSwitch,
    stack: ExitStack,
    opened: dict[object, Testbed],
) -> Testbed:
    """A testbed for the running server at `url`, which must already have `flags`. `opened` keeps
    one testbed for each engine."""
    client = stack.enter_context(EngineClient(url, config.api_key, config.admin_key))
    status = _status(client)
    if status is None:
        if fixed := flags.keys() - {"model"}:
            raise BadInput(f"{min(fixed)} is an engine flag, which {client.url} cannot be given")
        foreign = ForeignTestbed(url, flags.get("model"), config, progress)
        stack.enter_context(foreign.borrowed())
        return foreign
    check_started_with(flags, status, client.url)
    if status.boot_id not in opened:
        opened[status.boot_id] = testbed = EngineTestbed(client, status, progress, on_switch)
        stack.enter_context(testbed.borrowed())
    return opened[status.boot_id]


def check_started_with(flags: dict[str, Any], status: Status, url: str) -> None:
    """Raise BadInput unless the running engine already has these engine flags."""
    if flags.keys() & {"vllm", "vllm_args"}:
        raise BadInput(f"vLLM's flags apply to one that is started here, not to {url}")
    running, wanted = EngineOptions.reported(status.options), EngineOptions.parse(flags)
    for key in flags:
        if getattr(running, key) != getattr(wanted, key):
            raise BadInput(
                f"{key} = {flags[key]} is fixed when an engine starts, and the one at {url} "
                "differs; restart it so, or leave out --url to have one started"
            )


def _status(client: EngineClient) -> Status | None:
    """The engine's status, or None if the server is not a stepdeck engine."""
    try:
        return client.status()
    except (NoAnswer, OtherVersion):
        raise
    except StepdeckError:  # servers refuse a route that they lack with any status at all
        return None
