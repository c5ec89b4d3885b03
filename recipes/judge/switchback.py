"""A switchback's result: its slices compared as a recipe's trials are, a pair being a repeat."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from engine_bridge.support.display import milliseconds, percent
from engine_bridge.telemetry.percentiles import percentile
from recipes.judge.advice import Question
from recipes.judge.comparisons import Pairing, comparison, outcome
from recipes.judge.intervals import MOST_REPEATS
from recipes.judge.load_shift import load_shift, sure_shift, unshifted
from recipes.judge.result import build_result
from recipes.load.schema import Recipe, TraceCell
from recipes.results.notes import WarningNote, as_note
from recipes.results.runs import RunResult, ServerResult, Trial
from recipes.results.switchback import CELL, SETTLING, Switchback

_USUAL_SLICES = 0.9  # the percentile of the slices' longest waits that the warning goes by
_EVEN = "Rerun with --together, on all the servers that share this traffic"


def switchback_recipe(plan: Switchback, run_id: int | None) -> Recipe:
    """The switchback's arms, on the traffic that its own run recorded."""
    recipe = Recipe(cells=[TraceCell(name=CELL, run=str(run_id), too_long="clip")]).against(
        plan.change
    )
    return recipe.model_copy(update={"name": f"{recipe.name} --live", "decide_by": plan.decide_by})


def switchback_result(
    plan: Switchback,
    trials: Sequence[Trial],
    *,
    complete: bool = True,
    ran_on: bool = False,
) -> RunResult:
    def for_longer(pairs: int, _: int) -> str:
        minutes = math.ceil(pairs * plan.slice_s / 30)
        size = f"{'over' if pairs >= MOST_REPEATS else 'about'} {pairs:,} repeats"
        longer = f"with --duration {minutes}m ({size})"
        return longer if ran_on else f"{longer}, or with --until-settled"

    def judged(obstacle: str = "", no_advice: str = "", of: Sequence[Trial] = trials) -> RunResult:
        def reworded(question: Question) -> Question:
            return question._replace(
                obstacle=obstacle or question.obstacle,
                unanswerable=no_advice,
                larger=for_longer,
                limits=lambda _: plan.limits,
            )

        return build_result(
            switchback_recipe(plan, None),
            of,
            complete=complete,
            ran_on=ran_on,
            more_checks=plan.checks,
            same_work=False,
            reworded=reworded,
        )

    broken = any(check.verdict == "fail" for check in plan.checks)
    result = judged("Rerun with limits that the current policy meets" if broken else "")
    # Blurring cannot make a difference up, but it can hide a price or a gain.
    is_one_sided = any(advice.action in ("apply", "keep") for advice in result.advice.values())
    if is_one_sided and not broken and (slice_s := _slice_needed_s(result.trials, plan.slice_s)):
        result = judged(f"Rerun with --slice {slice_s}: shorter slices may hide a difference")
    # Where all servers have the same arm, a change in load is one that a rollout would bring too.
    shift = None if plan.together else sure_shift(pairing_of(plan, trials))
    if shift and not broken and _could_explain(result, judged(of=unshifted(trials, plan, shift))):
        result = judged(no_advice=f"{_moved(plan, shift)}, which could explain the result. {_EVEN}")
    elif shift:
        result.notes.append(WarningNote.of(f"{_moved(plan, shift)}. {_side(shift)}"))
    result.servers = list(_server_results(plan, result))
    if any(advice.action in ("apply", "trade_off") for advice in result.advice.values()):
        result.rollout = plan.rollout
    notes = [
        f"a switchback on live traffic, in slices of {plan.slice_s:g} s less the first fifth of "
        "each. The traffic sets the throughput, so nothing is claimed of it",
        *_fleet_notes(plan, result.servers if complete else []),
        *_stop(plan),
        *_empty_pairs(result.trials),
        *long_waits(result.trials, plan.slice_s),
    ]
    result.notes[:0] = map(as_note, notes)
    return result


def pairing_of(plan: Switchback, trials: Sequence[Trial]) -> Pairing:
    current, changed = ([t for t in trials if t.arm == arm] for arm in plan.arms)
    return Pairing(CELL, plan.arms[1], plan.arms[0], current, changed)


def _could_explain(result: RunResult, without_shift: RunResult) -> bool:
    """Whether the advice, or any change that is called sure, may be owed to the moved load."""
    for arm, advice in result.advice.items():
        other = without_shift.advice[arm]
        if advice.action not in ("rerun", other.action):
            return True
        for seen, evened in zip(advice.evidence, other.evidence, strict=True):
            if seen.outcome in ("better", "worse") and evened.outcome != seen.outcome:
                return True
    return False


def _moved(plan: Switchback, shift: float) -> str:
    amount = f"{percent(abs(shift))} {'fewer' if shift < 0 else 'more'} requests"
    return (
        f"the balancer, or clients that wait for their replies, moved load between the arms: "
        f"a server got {amount} with {plan.arms[1]}"
    )


def _side(shift: float) -> str:
    return f"So the change looks {'better' if shift < 0 else 'worse'} than it would at equal load"


def _server_results(plan: Switchback, result: RunResult) -> Iterator[ServerResult]:
    deciding = [each.metric for advice in result.advice.values() for each in advice.evidence]
    slices = defaultdict(list)
    for trial in result.trials:
        slices[trial.server].append(trial)
    for name, own in plan.servers.items():
        pairing = pairing_of(plan, slices[name])
        shift = load_shift(pairing)
        yield ServerResult(
            server=name,
            pairs=len(pairing.pairs),
            left_out=max(0, own.pairs - len(pairing.pairs)),
            left=own.left,
            load_change=shift.value if shift and math.isfinite(shift.value) else None,
            comparisons=[
                comparison(CELL, pairing.arm, metric, change, outcome(metric, change[2]))
                for metric in deciding
                if (change := pairing.change(metric))
            ],
        )


def _fleet_notes(plan: Switchback, servers: Sequence[ServerResult]) -> Iterator[str]:
    if len(plan.servers) <= 1:
        return
    exposed = "all" if plan.together else f"at most {plan.most_exposed}"
    yield (
        f"{exposed} of the {len(plan.servers)} servers had the change at once. Each is compared "
        "with itself, and the pairs that they took at one time count as one repeat"
    )
    if left_out := sum(each.left_out for each in servers):
        begun = left_out + sum(each.pairs for each in servers)
        yield f"{left_out:,} of the servers' {begun:,} pairs lack a slice, and are left out"
    for name, own in plan.servers.items():
        if own.left_with_change:
            yield WarningNote.of(
                f"{name} dropped out {own.left}. It may have had the change, so check that this "
                "was not the cause"
            )
        elif own.left:
            yield f"{name} dropped out {own.left}"


def long_waits(trials: Sequence[Trial], slice_s: float) -> list[WarningNote]:
    """A warning if waits often outlast the part of a slice that is left out."""
    if not (needed_s := _slice_needed_s(trials, slice_s)):
        return []
    return [
        WarningNote.of(
            f"waits reach {milliseconds(_usual_longest_ms(trials))}, which is long against a slice "
            f"of {slice_s:g} s. A queue carries one arm's debt into the other's slices, and so "
            f"blurs their difference; use --slice {needed_s}"
        )
    ]


def _slice_needed_s(trials: Sequence[Trial], slice_s: float) -> int | None:
    """The length of slice that these waits call for, if it is more than `slice_s`."""
    needed_s = _usual_longest_ms(trials) / 1000 / SETTLING
    return math.ceil(needed_s) if needed_s > slice_s else None


def _usual_longest_ms(trials: Sequence[Trial]) -> float:
    longest = sorted(
        max(trial.metrics["ttft_max_ms"] or 0, trial.metrics["itl_max_ms"] or 0) for trial in trials
    )
    return percentile(longest, _USUAL_SLICES) if longest else 0.0


def _stop(plan: Switchback) -> Iterator[str]:
    broke = {check.arm for check in plan.checks if check.verdict == "fail"}
    if plan.arms[1] in broke:
        yield f"stopped because {plan.arms[1]} broke a limit; the policy is as it was"
    elif broke:
        yield (
            "stopped because the current policy itself broke a limit; to see the test through, "
            "give limits that it meets"
        )


def _empty_pairs(trials: Sequence[Trial]) -> Iterator[str]:
    pairs: dict[int, list[Trial]] = defaultdict(list)
    for trial in trials:
        pairs[trial.repeat].append(trial)
    both = [pair for pair in pairs.values() if len(pair) == 2]
    for name, sample in (("ttft", "new request"), ("itl", "token gap")):
        if empty := sum(any(name not in trial.distributions for trial in pair) for pair in both):
            yield (
                f"{empty} of {len(both)} pairs had a slice with no {sample}, and are left out of "
                f"{name.upper()}"
            )
