"""A fleet's stored run: the table of its servers, from which each can be replayed."""

from console.session.feed import Feed, FleetFeed
from console.session.replay import ReplayFeed
from console.session.settings import Settings
from engine_bridge.protocol.errors import StepdeckError
from recipes.monitor.server_rows import stored_table
from recipes.monitor.timeline import RunTimeline
from recipes.monitor.updates import Link, Tick
from recipes.stored import StoredRun
from storage.history import History


class StoredFleetFeed(FleetFeed):
    def __init__(self, settings: Settings, run_id: int) -> None:
        super().__init__(f"run {run_id}")
        self.run_id = self._run_id = run_id
        self._db = settings.db

    def of_server(self, name: str) -> Feed:
        history = History(self._db, create=False)
        try:
            return ReplayFeed(history, RunTimeline(history, self._run_id, name))
        except BaseException:
            history.close()
            raise

    def _run(self) -> None:
        self._post(Link("up"))
        try:
            with History(self._db, create=False) as history:
                run = StoredRun(history, self._run_id)
                self._post(Tick(run.unix_times[1]))
                self.table = stored_table(run)
        except StepdeckError as error:
            self.problem = str(error)
