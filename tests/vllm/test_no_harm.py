"""Whatever becomes of the plug-in, vLLM schedules and serves as it would alone."""

import pytest

from tests.vllm.programs import run_in_vllm


@pytest.fixture(scope="module")
def played():
    return run_in_vllm("tests.vllm.in_process")


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_with_no_policy_the_steps_are_those_of_stock_vllm(played, mode):
    stock, plugged = played[f"{mode} stock"], played[f"{mode} plugged"]
    assert plugged["plans"] == stock["plans"]
    assert plugged["steps"] == sum(map(bool, stock["plans"])) > 200
    assert plugged["retractions"] and not plugged["fault"]


def test_a_fault_of_ours_restores_stock_scheduling_and_loses_no_request(played):
    broken, stock = played["broken"], played["async stock"]
    assert "records nothing until vLLM restarts" in broken["fault"]
    assert broken["tokens"] | {"r19": 0} == stock["tokens"] | {"r19": 0}
    largest = [max((count for _, count in plan), default=0) for plan in broken["plans"]]
    assert max(largest[:60]) == 32 < max(largest[70:])


def test_a_core_is_not_idle_until_its_last_step_is_reported(played):
    assert played["abandoned step"] == [[False, 0], [True, 1]]


def test_a_version_that_lacks_a_seam_says_which(played):
    assert played["seam gone"]["plans"] == played["async stock"]["plans"]
    assert "has no Request.renamed_since" in played["seam gone"]["refusal"]


@pytest.mark.parametrize("queue", ["fcfs", "priority"])
def test_prompts_run_in_our_order_whatever_vllms_own(played, queue):
    found, long = played[queue], {"long": 100}
    assert found["arrival"] == found["less urgent"] == [long] * 3 + [{"short": 30}]
    assert found["cut"] == [{"long": 70, "short": 30}, long, long, {"long": 30}]
    assert found["sits out"] == [{"short": 80}] + [long] * 3
    assert found["urgent"] == [{"short": 100}] * 2 + [long] * 3
    assert found["no memory"] == [long] * 9 + [{"short": 100}] * 10


@pytest.mark.parametrize("queue", ["fcfs", "priority"])
def test_order_and_pacing_in_too_small_a_pool_lose_no_token(played, queue):
    mixed, stock = played[queue]["mixed"], played["async stock"]
    assert mixed["tokens"] | {"r19": 0} == stock["tokens"] | {"r19": 0}
    assert mixed["retractions"] and not mixed["fault"]
