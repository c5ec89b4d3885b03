"""Renders a chat to prompt text, and works out which reasoning and tool calls to parse for."""

from typing import Any

from engine_bridge.native.api_server.messages import plain_message
from engine_bridge.native.api_server.schemas import Chat, Tokenize, invalid
from engine_bridge.native.api_server.tools import Toolset
from engine_bridge.native.api_server.unsupported import Unsupported
from engine_bridge.native.text.markup import Markup
from engine_bridge.native.text.parser import ReplyFormat
from engine_bridge.native.text.system_turns import place_system_messages
from engine_bridge.native.text.tokenizer import Tokenizer
from engine_bridge.native.text.tool_turns import fit_to_template

# Follows a message that is to be continued, to find its end in what the template makes of it.
_END = "STEPDECK_END_OF_MESSAGE"


class Chats:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._markup = Markup(tokenizer)

    def render(self, params: Chat | Tokenize) -> str:
        given = params.messages or ()
        messages = [plain_message(each, f"messages[{i}]") for i, each in enumerate(given)]
        messages = place_system_messages(messages, self._markup)
        if params.continue_final_message:
            if messages[-1].get("tool_calls"):
                raise invalid("continue_final_message", "cannot continue a message with calls")
            messages[-1]["content"] += f"{_END} "
        chat = fit_to_template(messages, params.tools, self._markup)
        text = self._tokenizer.render_chat(chat, self._variables(params))
        if not params.continue_final_message:
            return text
        start, found, rest = text.rpartition(_END)
        if not found:
            raise invalid("continue_final_message", "the template leaves the final message out")
        return start if rest.startswith(" ") else start.rstrip()  # as the template trims

    def check_shows_past_reasoning(self) -> None:
        if self._markup.reasoning and not self._markup.shows_past_reasoning:
            cause = "cannot be all_turns: this model's template drops earlier turns' reasoning"
            raise Unsupported("reasoning.context", cause)

    def expected(self, params: Chat, prompt: str, tools: Toolset | None) -> ReplyFormat | None:
        """The reasoning and tool calls that the reply may have. None if it can only be content."""
        reasoning, thinking = self._markup.reasoning, False
        if reasoning and params.continue_final_message:
            begun = plain_message(params.messages[-1], "")["content"]
            thinking = begun.rfind(reasoning.opening) > begun.rfind(reasoning.closing)
            reasoning = reasoning if thinking else None
        elif reasoning:
            thinking = prompt.rstrip().endswith(reasoning.opening)
            reasoning = None if prompt.rstrip().endswith(reasoning.closing) else reasoning
        if not tools:
            return ReplyFormat(reasoning, thinking) if reasoning else None
        calls = self._markup.calls
        functions = {function.name: function.parameters for function in tools.functions}
        parallel = tools.parallel and calls.between != ""
        return ReplyFormat(reasoning, thinking, calls, functions, parallel, tools.constrained)

    def markers(self, expected: ReplyFormat | None) -> dict[str, int]:
        """Token ids of the expected reasoning and tool call markers that are single tokens."""
        markup = self._markup
        reasoning = markup.reasoning_tokens if expected and expected.reasoning else {}
        return reasoning | markup.call_tokens if expected and expected.calls else reasoning

    def _variables(self, params: Chat | Tokenize) -> dict[str, Any]:
        opens_turn = params.add_generation_prompt
        if opens_turn and params.continue_final_message:
            raise invalid("continue_final_message", "needs add_generation_prompt to be false")
        if opens_turn is None:
            opens_turn = not params.continue_final_message
        variables: dict[str, Any] = {"add_generation_prompt": opens_turn}
        if params.tools and self._markup.lists_tools:
            variables["tools"] = params.tools
        if effort := params.reasoning_effort:
            thinking = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
            if effort != "none" and self._tokenizer.chat_variables.isdisjoint(thinking):
                raise Unsupported("reasoning_effort", 'can only be "none" for this model')
            variables |= thinking
        return variables | params.chat_template_kwargs
