"""As a program in vLLM's Python: the same sessions on three pools, and their events as JSON."""

import heapq
import random

import msgspec

from engine_bridge.protocol.events import RequestEvent, StepEvent
from engine_bridge.support.hash_key import HashKey
from engine_bridge.telemetry.prefix_index import PrefixIndex
from engine_bridge.vllm_plugin import wire
from tests.vllm.in_process import Core

SESSIONS, TURNS = 40, 6
STEP_MS = 10


def events_of_step(core, step):
    """The events since the last call, on a clock by which every step takes STEP_MS."""
    events = core.ask(wire.Poll()).events
    for event in events:
        event.time = step * STEP_MS / 1000
        if isinstance(event, StepEvent):
            event.started_at = event.time - STEP_MS / 1000
            event.duration_ms = event.execute_ms = STEP_MS
    return events


def recorded(events):
    index = PrefixIndex(HashKey())
    for event in events:
        if isinstance(event, RequestEvent):
            index.add(event)
    return events


def play_sessions(core):
    """Each turn repeats the last and its reply, after a pause that is counted in steps."""
    system, open_turns, step, events = list(range(2000, 2128)), {}, 0, []
    draws = [random.Random(number) for number in range(SESSIONS)]
    due = [(15 * number, number, 0, system) for number in range(SESSIONS)]
    while due or open_turns or core.core.batch_queue:
        while due and due[0][0] <= step:
            _, number, turn, before = heapq.heappop(due)
            draw, name = draws[number], f"{number} {turn}"
            prompt = before + draw.choices(range(3000, 9000), k=draw.randrange(20, 120))
            core.add(name, prompt, draw.randrange(8, 40))
            open_turns[number, turn] = core.scheduler.requests[name]
        core.step()
        events += events_of_step(core, step)
        step += 1
        for (number, turn), request in list(open_turns.items()):
            if request.is_finished():
                del open_turns[number, turn]
                if turn + 1 < TURNS:
                    later = step + draws[number].randrange(20, 200)
                    heapq.heappush(due, (later, number, turn + 1, list(request.all_token_ids)))
    return recorded(events)


def play_salts(core):
    for number, salt in enumerate([None, "a", "b", "a"]):
        core.add(f"salted {number}", list(range(9000, 9100)), 1, cache_salt=salt)
        while core.scheduler.has_requests() or core.core.batch_queue:
            core.step()
    events = recorded(events_of_step(core, 0))
    ends = [event for event in events if isinstance(event, RequestEvent) and event.phase == "end"]
    return [(event.cached_tokens, event.reusable_tokens) for event in ends]


def main():
    flags = {"max_model_len": 2048, "max_num_batched_tokens": 512, "max_num_seqs": 32}
    found = {}
    for blocks in (200, 400, 800):
        core = Core(True, num_gpu_blocks_override=blocks + 1, block_size=16, **flags)
        found[str(blocks)] = play_sessions(core)
    found["salts"] = play_salts(core)
    print("\n" + msgspec.json.encode(found).decode())


if __name__ == "__main__":
    main()
