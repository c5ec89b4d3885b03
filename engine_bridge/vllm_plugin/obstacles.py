"""Why vLLM gives a prompt no token, where the step's budget is not the cause."""

from collections.abc import Callable
from functools import partial
from typing import Any

from engine_bridge.protocol.reasons import Reason
from engine_bridge.vllm_plugin.interface import Request, Scheduler


class Obstacles:
    """Some obstacles show in a request's state. Others show only in the answers that vLLM's
    scheduler gets while it plans, so those calls are listened to, and never changed."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._refused: dict[str, Reason] = {}  # in the latest step, by request id
        self._loras: set[int] | None = None  # of the running requests, worked out once a step
        self._undo: list[Callable[[], None]] = []

    def new_step(self) -> None:
        self._refused.clear()
        self._loras = None

    def listen(self) -> None:
        """Note each refusal of blocks and each unfinished remote lookup, until `stop_listening`."""
        manager, connector = self._scheduler.kv_cache_manager, self._scheduler.connector
        self._listen_to(manager, "allocate_slots", Reason.NO_MEMORY, lambda blocks: blocks is None)
        if connector is not None:
            lookup = "get_num_new_matched_tokens"
            self._listen_to(connector, lookup, Reason.REMOTE_KV, lambda found: found[0] is None)

    def stop_listening(self) -> None:
        while self._undo:
            self._undo.pop()()

    def prefill_is_held(self) -> bool:
        """Whether `--enable-prefill-hold` keeps all prompts out of steps with decodes now."""
        hold = getattr(self._scheduler, "prefill_hold", None)
        return hold is not None and bool(hold.hold)

    def of(self, request: Request) -> Reason | None:
        """What keeps a prompt from running. After a step is planned, that includes its refusals."""
        scheduler, status = self._scheduler, request.status.name
        if refusal := self._refused.get(request.request_id):
            return refusal
        if status == "RUNNING":
            return None
        if status == "WAITING_FOR_REMOTE_KVS":
            arrived = request.request_id in scheduler.finished_recving_kv_req_ids
            return None if arrived else Reason.REMOTE_KV
        if (structured := request.structured_output_request) and structured.grammar is None:
            return Reason.GRAMMAR_COMPILING
        if request.lora_request and not self._has_lora_slot(request.lora_request.lora_int_id):
            return Reason.NO_LORA_SLOT
        if scheduler.pause_state.name != "UNPAUSED":
            return Reason.PAUSED
        # A preempted request resumes only when the steps that it was in have ended.
        in_flight = getattr(request, "num_stale_output_tokens", 0)
        if in_flight and not getattr(request, "drop_stale_output", False):
            return Reason.NO_MEMORY
        return None

    def _has_lora_slot(self, lora: int) -> bool:
        if self._loras is None:
            in_use = filter(None, (each.lora_request for each in self._scheduler.running))
            self._loras = {each.lora_int_id for each in in_use}
        config = self._scheduler.vllm_config.lora_config
        return config is None or lora in self._loras or len(self._loras) < config.max_loras

    def _listen_to(
        self, owner: object, method: str, reason: Reason, is_refusal: Callable[[Any], bool]
    ) -> None:
        original = getattr(owner, method)

        def listening(request: Request, *arguments: object, **options: object) -> object:
            answer = original(request, *arguments, **options)
            if is_refusal(answer):
                self._refused[request.request_id] = reason
            return answer

        if method in vars(owner):
            self._undo.append(partial(setattr, owner, method, original))
        else:
            self._undo.append(partial(delattr, owner, method))
        setattr(owner, method, listening)
