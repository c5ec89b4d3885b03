"""How fast a history grows, and an alert well before its disk is full."""

import math
from collections import deque

from msgspec.structs import replace

from engine_bridge.support.display import byte_size, rough_time
from storage.db.records import Alert

DISK_FILLING = "The history's disk is filling up"
DAY_S = 86_400
WARNING_S = DAY_S  # the alert begins this long before the disk is full, and ends at twice that
RESERVE_BYTES = 256 * 2**20  # the WAL and pruning need room too
_SETTLING_S = 10.0  # at first a recorder fetches all that the servers hold
_SHORTEST_S, _LONGEST_S = 60.0, 3600.0  # of the time over which growth is measured


class DiskForecast:
    """Give `observe` the sizes from time to time."""

    def __init__(self, retention_days: float | None = None) -> None:
        self.bytes_per_day: float | None = None  # None until it has been watched for a minute
        self.size_bytes: int | None = None  # None until it is first observed
        self.free_bytes = 0
        self._retention_s = retention_days * DAY_S if retention_days else math.inf
        self._sizes: deque[tuple[float, int]] = deque()
        self._began: float | None = None
        self._watched_s = 0.0

    def observe(self, moment: float, size_bytes: int, free_bytes: int) -> None:
        self._began = moment if self._began is None else self._began
        self._watched_s, self.free_bytes = moment - self._began, free_bytes
        self.size_bytes = size_bytes
        if self._watched_s < _SETTLING_S:
            return
        # What pruning frees at one go says nothing of the growth to come.
        if self._sizes and size_bytes < self._sizes[0][1]:
            self._sizes.clear()
        self._sizes.append((moment, size_bytes))
        while moment - self._sizes[0][0] > _LONGEST_S:
            self._sizes.popleft()
        since, size_then = self._sizes[0]
        if moment - since >= _SHORTEST_S:
            self.bytes_per_day = (size_bytes - size_then) / (moment - since) * DAY_S

    @property
    def full_in_s(self) -> float:
        """Infinite if the history does not grow, or if retention will stop that in time."""
        if self.free_bytes <= RESERVE_BYTES:
            return 0.0
        if not self.bytes_per_day:
            return math.inf
        left_s = (self.free_bytes - RESERVE_BYTES) / self.bytes_per_day * DAY_S
        return math.inf if 0 < self._retention_s - self._watched_s < left_s else left_s

    @property
    def words(self) -> str:
        free = f"{byte_size(self.free_bytes)} free"
        if self.bytes_per_day is None:
            return f"the history's disk has {free}"
        words = f"the history grows by {byte_size(self.bytes_per_day)} a day; its disk has {free}"
        if 0 < self.full_in_s < math.inf:
            words += f", enough for {rough_time(self.full_in_s)}"
        return words

    def alert(self, moment: float, ongoing: Alert | None) -> Alert | None:
        """The alert as it now stands, if there is one. It may have just ended."""
        if ongoing and self.full_in_s > 2 * WARNING_S:
            return replace(ongoing, seen_at=moment, ended_at=moment, ended_by="recovery")
        if ongoing:
            return replace(ongoing, seen_at=moment, evidence=self.words)
        if self.full_in_s > WARNING_S:
            return None
        return Alert(
            kind="recorder",
            title=DISK_FILLING,
            severity="failure",
            evidence=self.words,
            cause="more is kept than it can hold; give --keep-steps or --retention-days, run "
            "`stepdeck prune`, or move --db to a larger disk",
            started_at=moment,
            seen_at=moment,
        )
