"""Refuses unsupported request parameters: one that would change the reply is never ignored."""

from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from msgspec import Struct

from engine_bridge.control.bodies import convert
from engine_bridge.control.errors import ApiError
from engine_bridge.native.api_server.schemas import invalid

S = TypeVar("S", bound=Struct)

OUTPUT_LOGPROBS = "message.output_text.logprobs"  # how /v1/responses is asked to `include` them

# Parameters that cannot change the reply of a route that has no field for them.
_NO_EFFECT = {
    "access_programs",
    "add_generation_prompt",
    "client_metadata",
    "storage_routing",
    "user",
    "max_tool_calls",  # counts only the tools that OpenAI itself runs
    "metadata",
    "service_tier",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "parallel_tool_calls",
    "prediction",
    "spaces_between_special_tokens",
}

# Each of these tables gives the values that leave a parameter off. So does null.
_STORED: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "context_management": ([],),
    "conversation": (),
    "previous_response_id": (),
    "prompt": (),  # on /v1/responses, the id of a stored one
    "store": (False,),
}
_NEEDS_A_MODEL: dict[str, tuple[object, ...]] = {
    "logit_bias": ({},),
    "logprobs": (False,),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "structured_outputs": (),
    "tool_choice": ("none", "auto"),
    "top_logprobs": (0,),
}
# Refused on any route that has no field for them.
_OPTIONAL: dict[str, tuple[object, ...]] = {
    **_STORED,
    **_NEEDS_A_MODEL,
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": ([],),
    "cache_salt": (),
    "chat_template": (),
    "continue_final_message": (False,),
    "documents": ([],),
    "early_stopping": (False,),
    "echo": (False,),
    "frequency_penalty": (0, 0.0),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "length_penalty": (1, 1.0),
    "min_p": (0, 0.0),
    "modalities": (["text"],),
    "moderation": (),
    "presence_penalty": (0, 0.0),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_token_strs": (False,),
    "return_tokens_as_token_ids": (False,),
    "suffix": ("",),
    "tools": ([],),
    "truncate_prompt_tokens": (),
    "truncation": ("disabled",),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}
_NOT_SUPPORTED = "not supported by this engine"
_NOT_SIMULATED = "not supported by a simulated engine, which has no model"
NOT_STORED = "not supported by this engine, which stores no replies, conversations or prompts"
_MOST_NAMED = 32


class Unsupported(ApiError):
    def __init__(self, param: str, cause: str) -> None:
        super().__init__(400, f"{param} {cause}", param=param, code="unsupported_parameter")


def parse(body: Mapping[str, Any], kind: type[S], simulated: bool = False) -> S:
    """Parse a body into a route's schema. The error lists every bad parameter, alphabetically."""
    dropped = _dropped(kind)
    causes = {
        name: NOT_STORED if name in _STORED else _NOT_SUPPORTED
        for name in dropped.intersection(body, _OPTIONAL)
        if _is_on(name, body[name])
    }
    causes |= dict.fromkeys(_unsupported_values(body, kind), _NOT_SUPPORTED)
    if simulated:
        causes = dict.fromkeys(_needing_a_model(body), _NOT_SIMULATED) | causes
    given = {name: value for name, value in body.items() if name not in dropped}
    unknown = [name for name in given.keys() - kind.__struct_fields__ if given[name] is not None]
    if causes or len(unknown) > 1:
        first_unknown = sorted(unknown)[:_MOST_NAMED]
        raise _refusal(causes | {name[:80]: "unknown" for name in first_unknown})
    params = convert(given, kind)
    if given.get("stream_options") and not given.get("stream"):
        raise invalid("stream_options", "needs stream to be true")
    return params


@cache
def _dropped(kind: type[Struct]) -> frozenset[str]:
    return frozenset(_NO_EFFECT.union(_OPTIONAL).difference(kind.__struct_fields__))


def _is_on(name: str, value: object) -> bool:
    # By type too: `logprobs: 0` turns logprobs on, yet equals False.
    off = _OPTIONAL[name]
    return value is not None and not any(type(value) is type(one) and value == one for one in off)


def _member(value: object, key: str) -> Any:
    return value.get(key) if isinstance(value, dict) else None


def _unsupported_values(body: Mapping[str, Any], kind: type[Struct]) -> list[str]:
    """The names of the supported parameters that were given an unsupported value."""
    refused = {
        "best_of": body.get("best_of") not in (None, 1, body.get("n")),
        "text.verbosity": _is_on("verbosity", _member(body.get("text"), "verbosity")),
    }
    fields = kind.__struct_fields__
    return [name for name, is_on in refused.items() if is_on and name.partition(".")[0] in fields]


def _needing_a_model(body: Mapping[str, Any]) -> list[str]:
    names = [name for name in body.keys() & _NEEDS_A_MODEL.keys() if _is_on(name, body[name])]
    if _is_on("response_format", _member(body.get("text"), "format")):
        names.append("text.format")
    if isinstance(included := body.get("include"), list) and OUTPUT_LOGPROBS in included:
        names.append("include")
    return names


def _refusal(causes: Mapping[str, str]) -> ApiError:
    names = sorted(causes)
    sentences = []
    for cause in dict.fromkeys(causes[name] for name in names):
        *others, last = (name for name in names if causes[name] == cause)
        subject = f"{', '.join(others)} and {last} are" if others else f"{last} is"
        sentences.append(f"{subject} {cause}")
    unsupported = [name for name in names if causes[name] != "unknown"]
    return ApiError(
        400,
        f"{'; '.join(sentences)}; leave {'them' if len(names) > 1 else 'it'} out",
        param=(unsupported or names)[0],
        code="unsupported_parameter" if unsupported else "unknown_parameter",
    )
