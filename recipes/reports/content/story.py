"""The report of one request: how long it waited, and behind what."""

from collections import Counter
from collections.abc import Iterator

from engine_bridge.support.arithmetic import ratio
from engine_bridge.support.display import (
    NO_USER,
    counted,
    date_and_time,
    milliseconds,
    whole_percent,
)
from recipes.reports.document import Block, Bullets, Column, Phrase, Report, Section, Table
from storage.inspect.story import RequestStory
from storage.inspect.waits import PhaseAccount, TimeSpent

_NAMED = 4  # prompts in a phase, or users ahead
_PHASES_SHOWN = 12
_PHASES = {
    "queued": "in the queue",
    "prefill": "in prefill",
    "decode": "decoding",
    "retracted": "preempted",
}
_WORK = {"own_prompt": "its own prompt", "decode": "decode-only steps"}
_HELD = {"slots": "batch slots", "prompts": "prompt tokens", "memory": "the KV pool or the step"}


def story_report(story: RequestStory, *, names_servers: bool = False) -> Report:
    sections = [
        Section("Summary", list(_summary(story))),
        Section("Where its time went", list(_phases(story))),
        Section("Whom it queued for", list(_queued_for(story))),
        Section("Longest gaps between its tokens", list(_gaps(story))),
        Section("Others with this id", list(_same_id_requests(story, names_servers))),
    ]
    facts = [
        f"run {story.run_id}",
        names_servers and f"on {story.server}",
        story.trial,
        story.user and f"user {story.user}",
        story.priority and f"priority {story.priority}",
        story.unix_time and date_and_time(story.unix_time),
        story.replica and f"replica {story.replica}",
        story.request_id not in (None, story.name) and f"the engine's id is {story.request_id}",
    ]
    return Report(
        title=f"Request {story.name}",
        facts=[str(fact) for fact in facts if fact],
        simulated=story.simulated,
        sections=[section for section in sections if section.blocks],
        conclusion=list(_conclusion(story)),
    )


def _summary(story: RequestStory) -> Iterator[Block]:
    ending = f"Ended: {story.outcome}" if story.outcome else "No end is recorded"
    recomputed = (story.reusable_tokens or 0) - (story.cached_tokens or 0)
    counts = {
        "prompt tokens": story.prompt_tokens,
        "of them cached": story.cached_tokens or None,
        "of them a recomputed prefix": recomputed if recomputed > 0 else None,
        "output tokens": story.output_tokens,
        "preemptions": story.retractions or None,
    }
    told = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count is not None)
    error = f" ({story.error})" if story.error else ""
    yield Phrase(f"{ending}{error}. {told}".strip(), "bad" if story.error else "plain")
    seen: dict[str, tuple[float | None, ...]] = {}
    if story.request_id:
        seen["engine"] = (story.queue_ms, story.ttft_ms, story.tpot_ms, story.e2e_ms)
    if sent := story.client:
        seen["client"] = (None, sent.ttft_ms, sent.tpot_ms, sent.e2e_ms)
    titles = ("queue", "TTFT", "TPOT", "E2E")
    yield Table(
        [Column("seen by", numeric=False), *map(Column, titles)],
        [[who, *map(milliseconds, times)] for who, times in seen.items()],
    )


def _ahead(story: RequestStory) -> Iterator[str]:
    for state in ("running", "waiting"):
        counts = Counter({each.user or NO_USER: getattr(each, state) for each in story.ahead})
        named = [f"{count:,} of {user}" for user, count in counts.most_common(_NAMED) if count]
        whose = f" ({', '.join(named)})" if any(each.user for each in story.ahead) else ""
        yield f"{counts.total():,} {state}" + (whose if named else "")


def _phases(story: RequestStory) -> Iterator[Block]:
    if story.ahead:
        yield Phrase(f"It arrived to find {' and '.join(_ahead(story))}.")
    rows: list[list[str | Phrase]] = []
    for wait in story.phases[:_PHASES_SHOWN]:
        head = [_PHASES[wait.phase], milliseconds(wait.ms)]
        for what, ms in list(_spent(wait)) or [("", wait.ms)]:
            rows.append([*head, milliseconds(ms), what])
            head = ["", ""]
    if rows:
        columns = [Column("phase", False), Column("took"), Column("of which"), Column("", False)]
        yield Table(columns, rows)
    if (left := len(story.phases) - _PHASES_SHOWN) > 0:
        yield Phrase(f"--json has {counted(left, 'more phase')}.", "dim")
    holds = [
        Phrase(f"{milliseconds(hold.ms)} {_PHASES[wait.phase]}: {hold.meaning}")
        for wait in story.phases[:_PHASES_SHOWN]
        for hold in wait.held_by
    ]
    if holds:
        yield Phrase("Why its prompt did not run:")
        yield Bullets(holds)


def _queued_for(story: RequestStory) -> Iterator[Block]:
    if not any(each.user for each in story.queued_for):
        return
    whole_ms, shown = sum(each.ms for each in story.queued_for), story.queued_for[: 2 * _NAMED]
    rows: list[list[str | Phrase]] = [
        [
            *(each.user or NO_USER, _HELD[each.cause]),
            *(milliseconds(each.ms), whole_percent(each.ms / whole_ms)),
        ]
        for each in shown
    ]
    yield Table(
        [Column("user", False), Column("held", False), Column("for"), Column("share")], rows
    )
    if left := len(story.queued_for) - len(shown):
        yield Phrase(f"--json has {left:,} more.", "dim")


def _spent(wait: PhaseAccount) -> Iterator[tuple[str, float]]:
    unnamed = [work for work in wait.spent_on if work.kind == "prompt"][_NAMED:]
    yield from ((_words(work), work.ms) for work in wait.spent_on if work not in unnamed)
    if unnamed:
        yield counted(len(unnamed), "more prompt"), sum(work.ms for work in unnamed)


def _words(work: TimeSpent) -> str:
    if work.kind != "prompt":
        return _WORK.get(work.kind, "between steps")
    return f"{work.tokens:,} prompt tokens of {work.name}" + (
        f" ({work.user})" if work.user else ""
    )


def _gaps(story: RequestStory) -> Iterator[Block]:
    if story.longest_gaps:
        rows: list[list[str | Phrase]] = [
            [milliseconds(gap.gap_ms), gap.filled_by] for gap in story.longest_gaps
        ]
        yield Table([Column("gap"), Column("filled by", numeric=False)], rows)


def _same_id_requests(story: RequestStory, names_servers: bool) -> Iterator[Block]:
    if story.namesakes:
        narrowing = "--server" if names_servers else "--trial"
        yield Phrase(
            f"This is the latest of {story.namesakes + 1:,}. Name another by the engine's id, "
            f"or with --run RANGE and {narrowing}."
        )
    rows: list[list[str | Phrase]] = [
        [
            *(str(each.run_id), date_and_time(each.unix_time), each.request_id),
            each.server if names_servers else each.trial or "",
        ]
        for each in story.latest_namesakes
    ]
    if rows:
        titles = ("arrived", "the engine's id", "server" if names_servers else "trial")
        yield Table([Column("run"), *(Column(title, numeric=False) for title in titles)], rows)


def _conclusion(story: RequestStory) -> Iterator[Block]:
    if story.events_missing:
        yield Phrase("Some events of its life were never stored, so this is not all of it.", "warn")
    if story.steps_thinned:
        yield Phrase(
            "--keep-steps has thinned the steps of that time, so only prompts are accounted for.",
            "warn",
        )
    if not story.request_id:
        yield Phrase("The server left no event of it, so only its client's view is known.", "warn")
    behind: dict[str | None, float] = {}
    for work in (work for wait in story.phases for work in wait.spent_on if work.kind == "prompt"):
        behind[work.name] = behind.get(work.name, 0) + work.ms
    if whole_ms := sum(wait.ms for wait in story.phases):
        queued_ms = sum(wait.ms for wait in story.phases if wait.phase in ("queued", "retracted"))
        told = f"It spent {whole_percent(queued_ms / whole_ms)} of its time in the queue."
        by_user: dict[str | None, float] = {}
        for each in story.queued_for:
            by_user[each.user] = by_user.get(each.user, 0) + each.ms
        if queued_ms and any(by_user):
            user = max(by_user, key=by_user.__getitem__)
            share = whole_percent(min(1, by_user[user] / queued_ms))
            told += f" {user or NO_USER} caused {share} of that."
        if behind:
            most = max(behind, key=behind.__getitem__)
            told += (
                f" Others' prompts took {whole_percent(ratio(sum(behind.values()), whole_ms))} of "
                f"its time; {most} took the most, {milliseconds(behind[most])}."
            )
        yield Phrase(told)
