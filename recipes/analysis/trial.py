"""Measures a trial: its metrics, distributions and gates, from what was observed."""

from collections.abc import Iterable

from engine_bridge.telemetry.steps import StepTotals
from recipes.analysis import client, gates
from recipes.analysis.observation import Observation
from recipes.analysis.steps import step_distributions, step_metrics, step_profile
from recipes.results.runs import Trial


def measure(
    observed: Observation,
    *,
    arm: str,
    repeat: int,
    seed: int,
    deterministic: bool = False,
    others: Iterable[Trial] = (),
) -> Trial:
    """`others` are the run's earlier trials, whose output lengths this one must match."""
    of_steps = step_distributions(observed.steps)
    latencies = client.latencies(observed.cell, observed.calls)
    metrics = client.client_metrics(observed.cell, observed.calls, latencies)
    metrics |= step_metrics(StepTotals.of(observed.steps), of_steps)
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
        profile=step_profile(observed.steps),
    )
    found = gates.problems(observed, metrics)
    peers = (t for t in others if t.valid and (t.cell, t.repeat) == (trial.cell, repeat))
    found += [problem for peer in peers if (problem := gates.unequal_lengths(trial, peer))][:1]
    trial.problems = [str(problem) for problem in found]
    trial.valid = not any(problem.invalidates for problem in found)
    return trial
