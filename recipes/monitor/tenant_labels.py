"""Which tenants get series of their own. Clients choose the names, so there may be any number."""

import hashlib
from collections import Counter

from engine_bridge.support.display import NO_USER, printable

TENANTS_NAMED = 20
OTHERS = "(others)"
REVIEW_EVERY_S = 60.0
_FADE = 0.9  # at each review, so that weights tell of the last ten minutes or so
_CHANGES_PER_REVIEW = 2  # each starts new series, which Prometheus must store
_HEAVIER = 2  # than a named tenant, to take its place
_WEIGHTS_KEPT = 2000
_LONGEST_LABEL = 64


class TenantLabels:
    """The first tenants seen are named, and lose their places only to far heavier ones."""

    def __init__(self) -> None:
        self._labels: dict[str, str] = {}
        self._weights: Counter[str] = Counter()

    @property
    def in_use(self) -> set[str]:
        return {NO_USER, OTHERS, *self._labels.values()}

    def of(self, user: str | None) -> str:
        return self._labels.get(user, OTHERS) if user else NO_USER

    def weigh(self, user: str | None, tokens: int) -> None:
        if not user:
            return
        self._weights[user] += tokens
        if user not in self._labels and len(self._labels) < TENANTS_NAMED:
            self._labels[user] = _label(user)
        if len(self._weights) > 2 * _WEIGHTS_KEPT:
            named = {name: self._weights[name] for name in self._labels}
            self._weights = Counter(dict(self._weights.most_common(_WEIGHTS_KEPT)) | named)

    def review(self) -> None:
        weights = self._weights
        unnamed = [user for user, _ in weights.most_common() if user not in self._labels]
        lightest = sorted(self._labels, key=weights.__getitem__)
        for user, holder in zip(unnamed[:_CHANGES_PER_REVIEW], lightest, strict=False):
            if weights[user] > _HEAVIER * weights[holder]:
                del self._labels[holder]
                self._labels[user] = _label(user)
        self._weights = +Counter({user: int(_FADE * each) for user, each in weights.items()})


def _label(user: str) -> str:
    """The name itself if it is short and plain. Otherwise a digest keeps it apart from others."""
    shown = printable(user)
    if shown == user and len(user) <= _LONGEST_LABEL and user not in (NO_USER, OTHERS):
        return user
    digest = hashlib.sha256(user.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{shown[: _LONGEST_LABEL - len(digest) - 1]}~{digest}"
