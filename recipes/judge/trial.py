"""Measures a trial: its metrics, distributions and gates, from what was observed."""

from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.telemetry.launches import as_worked, book_all
from engine_bridge.telemetry.lives import RequestLives
from engine_bridge.telemetry.metrics import METRICS
from engine_bridge.telemetry.window import Coverage, Window
from recipes.judge import client, gates
from recipes.judge.observation import Observation
from recipes.judge.steps import injection_window, step_profile
from recipes.results.runs import DIGITS, Trial, trial_of


def measure(
    observed: Observation,
    *,
    arm: str,
    repeat: int,
    seed: int,
    deterministic: bool = False,
    also: Collection[str] = (),
) -> Trial:
    book_all(observed.all_steps)
    steps = list(map(as_worked, observed.steps))
    profile, window = step_profile(steps), client.window_of(observed.cell, observed.calls)
    window.add_steps(steps)
    window.covered = (window.covered[0]._replace(replicas=profile.replicas if profile else 1),)
    if any(METRICS[name].family == "queue" for name in also):  # only the engine sees it end
        lives, of_engine = RequestLives(), Window(exact=True)
        for event in observed.request_events:
            of_engine.add_request(event, lives.on_event(event))
        window.latencies["queue"] = of_engine.latencies["queue"]
    trial = replace(
        trial_of(window, observed.cell.name, arm, repeat, also),
        output_hash=client.output_hash(observed.calls),
        expected_invalid=observed.cell.expect == "invalid",
        deterministic=deterministic,
        seed=seed,
        policy=observed.policy,
        output_lengths=client.fixed_lengths(observed.calls),
        profile=profile,
        tenants=client.by_tenant(observed.cell, observed.calls),
    )
    for name, value in trial.metrics.items():
        if value and METRICS[name].family:  # so that equal simulated latencies compare as equal
            trial.metrics[name] = round(value, DIGITS)
    trial.add_problems(gates.problems(observed, trial.metrics))
    return trial


def retime(trial: Trial, steps: Sequence[StepEvent], injected: Sequence[RequestEvent]) -> None:
    """Recompute the step times of an old stored trial that predates the accounting of launches."""
    counted = trial.metrics.get("steps")
    if counted not in (None, len(steps)):
        steps = injection_window(steps, injected)
    if not steps or counted not in (None, len(steps)):
        return  # some of its steps were not stored
    steps = list(map(as_worked, steps))
    window = Window(covered=(Coverage(0, 1, replicas=len({step.replica for step in steps})),))
    window.add_steps(steps)
    again = trial_of(window, trial.cell, trial.arm, trial.repeat)
    for name, value in trial.metrics.items():
        if value is not None and METRICS[name].source == "steps":
            trial.metrics[name] = again.metrics[name]
    trial.distributions |= again.distributions
    trial.profile = trial.profile and step_profile(steps)


def check_lengths(trial: Trial, peers: Iterable[Trial]) -> None:
    """Make the trial invalid unless its outputs are as long as those of the other arms' trials."""
    for peer in peers:
        if peer.valid and (problem := gates.unequal_lengths(trial, peer)):
            trial.add_problems([problem])
            return
