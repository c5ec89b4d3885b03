"""The bodies of the inference routes."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from msgspec import Meta, Struct, field

from engine_bridge.control.bodies import convert
from engine_bridge.control.errors import ApiError

S = TypeVar("S", bound=Struct)

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024

_LARGEST = 2**31 - 1
Count = Annotated[int, Meta(ge=1, le=_LARGEST)]
TokenId = Annotated[int, Meta(ge=0, le=_LARGEST)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# Parameters that cannot change the reply of a route that has no field for them.
_INERT = {
    "add_generation_prompt",
    "user",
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

# Parameters that are not built, each with the values that leave it off.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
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
    "logit_bias": ({},),
    "logprobs": (False,),
    "min_p": (0, 0.0),
    "modalities": (["text"],),
    "moderation": (),
    "presence_penalty": (0, 0.0),
    "prompt_logprobs": (),
    "response_format": ({"type": "text"},),
    "return_prompt_text": (False,),
    "return_token_offsets": (False,),
    "return_token_strs": (False,),
    "return_tokens_as_token_ids": (False,),
    "store": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "web_search_options": (),
}


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that clients discard


class Generation(Struct, kw_only=True):
    model: str = ""
    max_tokens: Count | None = None
    max_completion_tokens: Count | None = None
    min_tokens: Annotated[int, Meta(ge=0, le=_LARGEST)] = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=_LARGEST)] = 0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    seed: int | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    best_of: Count | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_after: Count | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    return_token_ids: bool = False

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    user: Any = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0


class Completion(Generation, kw_only=True):
    prompt: str | list[Any]
    add_special_tokens: bool = True
    reasoning_effort: Literal["none"] | None = None


class Chat(Generation, kw_only=True):
    messages: list[dict[str, Any]]
    add_special_tokens: bool = False  # the template has them
    add_generation_prompt: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}


class Tokenize(Struct, kw_only=True):
    model: str = ""
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}


class Detokenize(Struct, kw_only=True):
    model: str = ""
    tokens: list[TokenId]


class Unsupported(ApiError):
    def __init__(self, param: str, cause: str) -> None:
        super().__init__(400, f"{param} {cause}", param=param, code="unsupported_parameter")


def parse(body: Mapping[str, Any], kind: type[S]) -> S:
    """A parameter that would change the reply is honoured or refused, never ignored."""
    for name in body.keys() & _UNSUPPORTED.keys():
        value = body[name]
        # By type too: `logprobs: 0` turns logprobs on, yet equals False.
        harmless = any(type(value) is type(one) and value == one for one in _UNSUPPORTED[name])
        if value is not None and not harmless:
            raise Unsupported(name, "is not supported by this engine; leave it out")
    dropped = _INERT.union(_UNSUPPORTED).difference(kind.__struct_fields__)
    return convert({k: v for k, v in body.items() if k not in dropped}, kind)
