"""Why a step got its prefill budget. Plug-ins may give reasons of their own."""

from enum import StrEnum


class Reason(StrEnum):
    NO_PROMPT = "no_prompt"
    NO_SEAT = "no_seat"
    NO_MEMORY = "no_memory"
    REMOTE_KV = "remote_kv"
    NO_LORA_SLOT = "no_lora_slot"
    GRAMMAR_COMPILING = "grammar_compiling"
    PAUSED = "paused"
    PREFILL_HELD = "prefill_held"
    NOT_ADMITTED = "not_admitted"
    SMALLEST_UNIT = "smallest_unit"
    UNIT_REPAID = "unit_repaid"
    NO_DECODE = "no_decode"
    UNPACED = "unpaced"
    CADENCE_OPEN = "cadence_open"
    CADENCE_CLOSED = "cadence_closed"
    QUEUE_NOT_DRAINING = "queue_not_draining"
    PREFILL_TURN = "prefill_turn"
    DECODE_TURN = "decode_turn"
    DECODE_FINISHING = "decode_finishing"
    FRONT_PROMPT = "front_prompt"
    SHORT_PROMPT = "short_prompt"
    OTHERS_WAITING = "others_waiting"
    DECODE_ENDS_FIRST = "decode_ends_first"
    NO_SLACK = "no_slack"
    NO_GAIN = "no_gain"
    PACED = "paced"
    STEP_TIME = "step_time"
    NO_TIME_LEFT = "no_time_left"
    TRYING_SIZE = "trying_size"
    SEATS_SHORT = "seats_short"
    NOT_TIMED = "not_timed"


MEANINGS: dict[str, str] = {
    Reason.NO_PROMPT: "no prompt was waiting",
    Reason.NO_SEAT: "a prompt waited, but every batch slot was taken",
    Reason.NO_MEMORY: "a prompt waited, but the KV pool had no room for it",
    Reason.REMOTE_KV: "a prompt waited for its KV cache from a connector",
    Reason.NO_LORA_SLOT: "a prompt waited, but other adapters took all of vLLM's --max-loras",
    Reason.GRAMMAR_COMPILING: "a prompt waited for its grammar to compile",
    Reason.PAUSED: "a prompt waited, but vLLM was paused",
    Reason.PREFILL_HELD: "vLLM's --enable-prefill-hold kept prompts out of the step",
    Reason.NOT_ADMITTED: "vLLM left a prompt waiting beside a free slot, and showed no cause",
    Reason.SMALLEST_UNIT: "the budget was raised to the smallest piece that vLLM would schedule",
    Reason.UNIT_REPAID: "earlier steps had been raised above their budgets, so this one had none",
    Reason.NO_DECODE: "nothing was decoding, so prompts got the whole chunk",
    Reason.UNPACED: "no pacing rule is on, so prompts got the whole chunk",
    Reason.CADENCE_OPEN: "the step counter was a multiple of the interval",
    Reason.CADENCE_CLOSED: "the step counter was between multiples of the interval",
    Reason.QUEUE_NOT_DRAINING: "the last open step left a request unstarted, so cadence yields",
    Reason.PREFILL_TURN: "prefill was behind its share of the time",
    Reason.DECODE_TURN: "prefill had had its share of the time",
    Reason.DECODE_FINISHING: "a decode had four tokens or fewer left",
    Reason.FRONT_PROMPT: "only the front prompt may run beside decodes",
    Reason.SHORT_PROMPT: "the front prompt fits in one chunk",
    Reason.OTHERS_WAITING: "another request waited behind the front prompt",
    Reason.DECODE_ENDS_FIRST: "a decode would have ended before the paced prompt did",
    Reason.NO_SLACK: "the prompt's deadline left no time for shorter steps",
    Reason.NO_GAIN: "a step with fewer prompt tokens would have taken about as long",
    Reason.PACED: "the prompt was spread over shorter steps",
    Reason.STEP_TIME: "prompts got the tokens that fit in the step's time",
    Reason.NO_TIME_LEFT: "the step's time left prompts too little, so they got their least",
    Reason.TRYING_SIZE: "no step of this size had been timed, and it might suit better",
    Reason.SEATS_SHORT: "more requests waited than slots were free, so prompts got the whole chunk",
    Reason.NOT_TIMED: "no cost of a prompt token was known yet, so prompts got the whole chunk",
}


def meaning(reason: str) -> str:
    return MEANINGS.get(reason, reason)
