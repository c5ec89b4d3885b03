"""Why an arm differs from its baseline, in sentences and by accounting for step time."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from engine_bridge.protocol.events import StepClass
from engine_bridge.support.display import listing, milliseconds, number, percent
from engine_bridge.telemetry.metrics import METRICS
from recipes.judge.comparisons import NEGLIGIBLE, Pairing
from recipes.judge.evidence import Evidence
from recipes.judge.intervals import Estimate, average, typical
from recipes.results.figures import steps_by_mean
from recipes.results.runs import AccountRow, ClassTime, Explanation, StallShape, StepProfile

_NO_STEPS = "There are no step records on both sides to say why."

_CLASS_NAMES: dict[StepClass, str] = {
    "decode": "decode-only steps",
    "prefill": "prompt-only steps",
    "stall": "stalls",
}

_MOVED = 0.05  # a percentile or a shape's time that changed by less has not moved
_MIX_SHIFT = 0.1  # the share of stall steps that must have changed shape


def explain(pairing: Pairing, evidence: Sequence[Evidence]) -> Explanation | None:
    """The arm's explanation, or None if no repeat is valid on both sides."""
    if not pairing.pairs:
        return None
    found = Explanation(
        cell=pairing.cell, arm=pairing.arm, sentences=[*_headlines(pairing, evidence)]
    )
    found.warnings = [*_hash_warning(pairing)]
    profiles = [(a.profile, b.profile) for a, b in pairing.pairs if a.profile and b.profile]
    if not profiles:
        if pairing.same_work:
            found.sentences.append(_NO_STEPS)
        return found
    before, after = (_mean_profile(side) for side in zip(*profiles, strict=True))
    found.accounting = [
        _account(name, before.of_one_replica(name), after.of_one_replica(name))
        for name in _CLASS_NAMES
    ]
    found.wall_change_ms = after.wall_ms - before.wall_ms
    found.unexplained_ms = found.wall_change_ms - sum(row.change_ms for row in found.accounting)
    found.baseline_stalls, found.stalls = before.stalls, after.stalls
    walls = pairing.change_in([(a.wall_ms, b.wall_ms) for a, b in profiles], "duration_s")[2]
    found.sentences += [
        _step_counts(pairing, before, after, walls),
        *_accounts(found, before.wall_ms, max(before.replicas, after.replicas)),
        *_stalls(pairing),
        *_memory(pairing),
        *_unequal_work(pairing),
    ]
    found.warnings += _mix_warning(pairing, before, after)
    return found


def _account(name: StepClass, old: ClassTime, new: ClassTime) -> AccountRow:
    return AccountRow(
        step_class=name, baseline=old, value=new, change_ms=new.total_ms - old.total_ms
    )


def _mean_profile(profiles: Sequence[StepProfile]) -> StepProfile:
    """The mean of several trials' profiles. It is geometric, as in comparisons, so that the
    sentences and the tables agree."""

    def mean_time(times: list[ClassTime]) -> ClassTime:
        return ClassTime(typical([t.steps for t in times]), typical([t.total_ms for t in times]))

    shapes: dict[tuple[int, int], list[StallShape]] = defaultdict(list)
    for profile in profiles:
        for shape in profile.stalls:
            shapes[shape.prompt_tokens, shape.prompts].append(shape)
    stall = mean_time([profile.stall for profile in profiles])
    summed_ms = average([profile.stall.total_ms for profile in profiles])
    scale = stall.total_ms / summed_ms if summed_ms else 1.0  # so that the shapes add up to it
    return StepProfile(
        wall_ms=typical([profile.wall_ms for profile in profiles]),
        replicas=max(profile.replicas for profile in profiles),
        decode=mean_time([profile.decode for profile in profiles]),
        prefill=mean_time([profile.prefill for profile in profiles]),
        stall=stall,
        stalls=[
            StallShape(
                prompt_tokens=tokens,
                prompts=prompts,
                steps=sum(shape.steps for shape in alike) / len(profiles),
                total_ms=scale * sum(shape.total_ms for shape in alike) / len(profiles),
                max_ms=max(shape.max_ms for shape in alike),
            )
            for (tokens, prompts), alike in sorted(shapes.items())
        ],
    )


def _headlines(pairing: Pairing, evidence: Sequence[Evidence]) -> Iterator[str]:
    moves = [
        f"{METRICS[each.metric].label} {each.moved()}"
        for each in evidence
        if each.outcome in ("better", "worse") and each.baseline and not each.decider.extreme
    ]
    if moves:
        yield f"Against {pairing.baseline_name}, {listing(moves)}."


def _unequal_work(pairing: Pairing) -> Iterator[str]:
    if not (pairing.misleading and (written := pairing.change("output_tokens"))):
        return
    cause = "its replies ended at other lengths"
    if pairing.misleading == "output_tokens_per_s":
        cause = "the background is cut off with the trial, and more steps give it more tokens"
    yield (
        f"The {METRICS[pairing.misleading].label} is not judged: {pairing.arm} wrote "
        f"{round(written[1]):,} tokens for {pairing.baseline_name}'s {round(written[0]):,}, "
        f"since {cause}."
    )


def _step_counts(pairing: Pairing, before: StepProfile, after: StepProfile, walls: Estimate) -> str:
    def count(name: str, old: float, new: float) -> str:
        if not (more := round(new - old)):
            return f"the same {round(new):,} {name}" if round(new) else f"no {name}"
        return f"{abs(more):,} {'more' if more > 0 else 'fewer'} {name}"

    prefills = (side.prefill.steps + side.stall.steps for side in (before, after))
    counts = (
        f"{count('prefill steps', *prefills)}, and "
        f"{count('decode-only steps', before.decode.steps, after.decode.steps)}"
    )
    change = after.wall_ms - before.wall_ms
    if abs(change) <= NEGLIGIBLE * before.wall_ms:
        return f"{pairing.arm} took as long as {pairing.baseline_name}, with {counts}."
    return (
        f"{pairing.arm} took {milliseconds(abs(change))} {'more' if change > 0 else 'less'} than "
        f"{pairing.baseline_name}'s {milliseconds(before.wall_ms)} ({_share(walls)}), "
        f"with {counts}."
    )


def _accounts(found: Explanation, wall_ms: float, replicas: int) -> Iterator[str]:
    rows = [row for row in found.accounting if abs(row.change_ms) > NEGLIGIBLE * wall_ms]
    parts = [
        f"{_CLASS_NAMES[row.step_class]} {_signed(row.change_ms)} "
        f"({steps_by_mean(row.baseline)} became {steps_by_mean(row.value)})"
        for row in sorted(rows, key=lambda row: -abs(row.change_ms))
    ]
    if abs(rest := found.unexplained_ms or 0.0) > NEGLIGIBLE * wall_ms:
        parts.append(f"an unexplained {_signed(rest)}, between steps")
    if parts:
        whose = "The time of an average replica" if replicas > 1 else "The time"
        yield f"{whose} went to {listing(parts)}."


def _stalls(pairing: Pairing) -> Iterator[str]:
    longest, total = pairing.change("stall_max_ms"), pairing.change("stall_total_ms")
    if longest and total and max(abs(longest[2].value), abs(total[2].value)) > _MOVED:
        yield f"The longest stall {_from_to(longest)}, and total stall time {_from_to(total)}."


def _from_to(change: tuple[float, float, Estimate]) -> str:
    old, new, estimate = change
    if abs(estimate.value) <= NEGLIGIBLE:
        return f"stayed at {milliseconds(new)}"
    return f"went from {milliseconds(old)} to {milliseconds(new)} ({_share(estimate)})"


def _share(change: Estimate) -> str:
    low, high = change.interval or (0, 0)
    share = percent(change.value, signed=True)
    return f"{share}, which may be noise" if low <= 0 <= high else share


def _memory(pairing: Pairing) -> Iterator[str]:
    moves = [
        f"{METRICS[metric].label} went from {number(round(old))} to {number(round(new))}"
        for metric in ("peak_running", "retractions", "cached_tokens")
        if (change := pairing.change(metric))
        for old, new in [change[:2]]
        if abs(new - old) >= max(1, _MOVED * old)
    ]
    if moves:
        yield f"Meanwhile {listing(moves)}."


def _mix_warning(pairing: Pairing, before: StepProfile, after: StepProfile) -> Iterator[str]:
    """A warning where a stall percentile moved with the mix of shapes, not with their times."""
    old, new = ({(s.prompt_tokens, s.prompts): s for s in side.stalls} for side in (before, after))
    shared = old.keys() & new.keys()
    kept = sum(
        min(old[key].steps / before.stall.steps, new[key].steps / after.stall.steps)
        for key in shared
    )
    if not old or not new or kept > 1 - _MIX_SHIFT:
        return
    # How much slower the shared shapes became, weighted by the baseline's counts of them.
    was = sum(old[key].total_ms for key in shared)
    drift = sum(old[key].steps * new[key].mean_ms for key in shared) / was - 1 if was else 0.0
    total = after.stall.total_ms / before.stall.total_ms - 1 if before.stall.total_ms else 0.0
    longest = pairing.change("stall_max_ms")
    cause = "because" if longest and abs(longest[2].value) > _MOVED else "only because"
    for metric in ("stall_p50_ms", "stall_p99_ms"):
        if (change := pairing.change(metric)) is None:
            continue
        moved = change[2].value
        if abs(moved) > max(_MOVED, 2 * abs(drift), 2 * total * (1 if moved > 0 else -1)):
            yield (
                f"The {METRICS[metric].label} {'rose' if moved > 0 else 'fell'} from "
                f"{milliseconds(change[0])} to {milliseconds(change[1])} {cause} the mix of "
                f"stall shapes changed: {round(before.stall.steps):,} stalls became "
                f"{round(after.stall.steps):,}, and total stall time "
                f"{'rose' if total > 0 else 'fell'} {percent(abs(total))}."
            )
            return


def _hash_warning(pairing: Pairing) -> Iterator[str]:
    old, new = ({t.output_hash for t in side} for side in zip(*pairing.pairs, strict=True))
    if old == new or None in old | new:
        return
    repeated = len(pairing.pairs) > 1 or pairing.pairs[0][1].deterministic
    if repeated and len(old) == len(new) == 1:
        yield f"The outputs differ from {pairing.baseline_name}'s, and each arm repeats its own."
    else:
        yield "The output hashes differ, which proves nothing until two runs of one arm agree."


def _signed(change_ms: float) -> str:
    return ("+" if change_ms > 0 else "") + milliseconds(change_ms)
