"""Measures a trial: its metrics, distributions and gates, from what was observed."""

from collections.abc import Iterable

from engine_bridge.telemetry.launches import as_worked, book_all
from engine_bridge.telemetry.steps import StepTotals
from recipes.analysis import client, gates
from recipes.analysis.observation import Observation
from recipes.analysis.steps import step_distributions, step_metrics, step_profile
from recipes.results.runs import Trial


def measure(
    observed: Observation, *, arm: str, repeat: int, seed: int, deterministic: bool = False
) -> Trial:
    book_all(observed.all_steps)
    steps = list(map(as_worked, observed.steps))
    of_steps = step_distributions(steps)
    latencies = client.latencies(observed.cell, observed.calls)
    metrics = client.client_metrics(observed.cell, observed.calls, latencies)
    metrics |= step_metrics(StepTotals.of(steps), of_steps)
    trial = Trial(
        cell=observed.cell.name,
        arm=arm,
        repeat=repeat,
        output_hash=client.output_hash(observed.calls),
        metrics=metrics,
        expected_invalid=observed.cell.expect == "invalid",
        deterministic=deterministic,
        seed=seed,
        policy=observed.policy,
        output_lengths=client.fixed_lengths(observed.calls),
        distributions=latencies | of_steps,
        profile=step_profile(steps),
    )
    found = gates.problems(observed, metrics)
    trial.problems = [str(problem) for problem in found]
    trial.valid = not any(problem.invalidates for problem in found)
    return trial


def check_lengths(trial: Trial, peers: Iterable[Trial]) -> None:
    """Make the trial invalid unless its outputs are as long as those of the other arms' trials."""
    for peer in peers:
        if peer.valid and (problem := gates.unequal_lengths(trial, peer)):
            trial.problems.append(str(problem))
            trial.valid = False
            return
