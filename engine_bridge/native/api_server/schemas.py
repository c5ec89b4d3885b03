"""Request body schemas of the inference routes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from engine_bridge.control.errors import ApiError
from engine_bridge.step.request import MAX_LOGPROBS

MAX_CHOICES = 128
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BIASED_TOKENS = 1024
MAX_TOOLS = 1024

_LARGEST = 2**31 - 1
Count = Annotated[int, Meta(ge=1, le=_LARGEST)]
CountOrZero = Annotated[int, Meta(ge=0, le=_LARGEST)]
TokenId = Annotated[int, Meta(ge=0, le=_LARGEST)]
StopString = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Bias = Annotated[float, Meta(ge=-100, le=100)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_LOGPROBS)]
Label = Annotated[str, Meta(max_length=512)]
Object = dict[str, Any]
Tools = Annotated[list[Object], Meta(max_length=MAX_TOOLS)]
ToolChoice = Literal["none", "auto", "required"] | Object


def invalid(param: str, cause: str) -> ApiError:
    return ApiError(400, f"{param}: {cause}", param=param)


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None  # padding that clients discard


class StructuredOutputs(Struct, forbid_unknown_fields=True):
    json: str | Object | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None


class CommonParams(Struct, kw_only=True):
    """The parameters that completions, chats and responses share."""

    model: str = ""
    min_tokens: CountOrZero = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_p: Annotated[float, Meta(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Meta(ge=-1, le=_LARGEST)] = 0
    min_p: Annotated[float, Meta(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: Annotated[dict[str, Bias], Meta(max_length=MAX_BIASED_TOKENS)] = {}
    structured_outputs: StructuredOutputs | None = None
    seed: int | None = None
    stop: StopString | Annotated[list[StopString], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_token_ids: Annotated[list[TokenId], Meta(max_length=MAX_STOP_STRINGS)] = []
    stop_after: Count | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    stream: bool = False
    stream_options: StreamOptions = field(default_factory=StreamOptions)
    user: Any = None
    priority: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] = 0

    @property
    def stop_strings(self) -> tuple[str, ...]:
        return tuple(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))


class Generation(CommonParams, kw_only=True):
    max_tokens: CountOrZero | None = None
    max_completion_tokens: CountOrZero | None = None
    n: Annotated[int, Meta(ge=1, le=MAX_CHOICES)] = 1
    best_of: Count | None = None
    response_format: Object | None = None
    echo: bool = False
    prompt_logprobs: TopCount | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False


class Completion(Generation, kw_only=True):
    prompt: str | list[Any]
    add_special_tokens: bool = True
    reasoning_effort: Literal["none"] | None = None
    logprobs: TopCount | bool = False  # only false, which is off

    @property
    def top_count(self) -> int | None:
        """How many top logprobs to report for each token. None turns logprobs off."""
        return None if isinstance(self.logprobs, bool) else self.logprobs


class Chat(Generation, kw_only=True):
    messages: list[Object]
    add_special_tokens: bool = False  # the template has them
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    include_reasoning: bool = True
    chat_template_kwargs: Object = {}
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    logprobs: bool = False
    top_logprobs: TopCount = 0

    @property
    def top_count(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class TextOptions(Struct, forbid_unknown_fields=True):
    format: Object | None = None
    verbosity: str | None = None


class ReasoningOptions(Struct, forbid_unknown_fields=True):
    effort: Effort | None = None
    # Accepted, but no summary is made: it is optional, and the reasoning comes in full.
    summary: str | None = None
    generate_summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    mode: Literal["standard"] | None = None


class Responses(CommonParams, kw_only=True):
    input: str | list[Object]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    chat_template_kwargs: Object = {}
    tools: Tools = []
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    include: list[str] = []  # only logprobs matter; the rest name items that no reply here has
    top_logprobs: TopCount = 0
    metadata: Annotated[dict[Label, Label], Meta(max_length=16)] = {}  # the reply repeats it


class Tokenize(Struct, kw_only=True):
    model: str = ""
    prompt: str | None = None
    messages: list[Object] | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: Effort | None = None
    chat_template_kwargs: Object = {}
    tools: Tools = []


class Detokenize(Struct, kw_only=True):
    model: str = ""
    tokens: list[TokenId]
