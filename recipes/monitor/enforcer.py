"""`record --enforce`: puts a policy on each server that appears or restarts."""

import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from engine_bridge.client.keys import Keys
from engine_bridge.protocol.errors import BadInput, Busy, StepdeckError
from engine_bridge.protocol.events import policy_changes
from engine_bridge.protocol.policy import Policy, spell_assignments
from engine_bridge.protocol.status import Status
from recipes.monitor.watcher import Tell
from storage.capture.feeds import TIMEOUT_S, ServerPage

RETRY_S = 30.0  # a server that says that it is idle is tried at once

Outcome = Literal["waiting", "switched", "had_it", "refused"]


@dataclass
class _Task:
    """Getting the policy onto one boot."""

    boot_id: str
    outcome: Outcome = "waiting"
    waits_for: str | None = None  # what it was last said to wait for
    tried_at: float = -math.inf
    thread: threading.Thread | None = None


class Enforcer:
    """Switches each boot once, so that it never undoes a later `policy set`.

    `wanted` gives the keys to set, and is asked anew for each try. No try waits in the engine for
    an idle moment, since that would keep everyone else's switches out meanwhile.
    """

    def __init__(
        self,
        wanted: Callable[[], Mapping[str, Any]],
        keys: Keys,
        tell: Tell,
        *,
        drain: float | None = None,
        live: bool = False,
    ) -> None:
        self._wanted, self._keys, self._tell = wanted, keys, tell
        self._drain, self._live = drain, live
        self._tasks: dict[str, _Task] = {}

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """For each server's latest boot."""
        return {name: task.outcome for name, task in sorted(self._tasks.copy().items())}

    def on_page(self, page: ServerPage) -> None:
        """A recorder's listener. A try has a thread of its own, so the feed goes on meanwhile."""
        task = self._tasks.get(page.server)
        if task is None or task.boot_id != page.boot.boot_id:
            task = self._tasks[page.server] = _Task(page.boot.boot_id)
            if page.boot.is_scraped:
                self._refuse(page.server, task, "it gives only /metrics")
        status = page.status
        if task.outcome != "waiting" or not status or (task.thread and task.thread.is_alive()):
            return
        if status.lease and not status.lease.expired:
            self._wait(page.server, task, "lease", f"{status.lease.holder} has a lease on it")
        elif status.idle or time.monotonic() - task.tried_at > RETRY_S:
            task.thread = threading.Thread(target=self._try, args=(page, status, task), daemon=True)
            task.thread.start()

    def close(self) -> None:
        for task in self._tasks.values():
            if task.thread:
                task.thread.join()

    def _try(self, page: ServerPage, status: Status, task: _Task) -> None:
        name = page.server
        try:
            change = self._wanted()
        except StepdeckError as error:  # the settings file may be in the middle of an edit
            self._wait(name, task, "settings", str(error))
            return
        try:
            self._switch(page, status, change, task)
        except BadInput as refusal:
            self._refuse(name, task, str(refusal))
        except Busy as error:
            self._wait(name, task, "idle", str(error))
        except StepdeckError as error:
            self._wait(name, task, "answer", str(error))
        task.tried_at = time.monotonic()

    def _switch(
        self, page: ServerPage, status: Status, change: Mapping[str, Any], task: _Task
    ) -> None:
        before = Policy.reported(status.policy)
        if not before.merged(change).changes_from(before):
            task.outcome = "had_it"
            self._tell(f"{page.server} has the policy already", "ok")
            return
        live = self._live and not status.idle
        with page.source.client(self._keys, TIMEOUT_S) as client:
            reply = client.set_policy(change, self._drain, status.policy_version, live=live)
        task.outcome = "switched"
        changed = spell_assignments(policy_changes(status.policy, reply.config))
        self._tell(f"Put the policy on {page.server}: {changed}", "ok")
        for notice in reply.notices:
            self._tell(f"{page.server}: {notice}", "pressure")

    def _wait(self, name: str, task: _Task, waits_for: str, why: str) -> None:
        if waits_for != task.waits_for:
            task.waits_for = waits_for
            self._tell(f"{name} does not have the policy yet: {why} (still trying)", "pressure")

    def _refuse(self, name: str, task: _Task, why: str) -> None:
        task.outcome = "refused"
        self._tell(f"Cannot put the policy on {name}: {why}", "failure")
