"""For each way of writing calls, a small template, and a tokenizer with its markers."""

from tests.engine_bridge.native.text.kinds import byte_level, saved


def _template(call, opening="", separator="", closing="", ending="assistant:"):
    return (
        "{% if tools %}tools: {{ tools | tojson }}\n{% endif %}"
        "{% for m in messages %}{{ m.role }}: "
        "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{opening}{{% for c in m.tool_calls %}}"
        "{% set name, arguments = c.function.name, c.function.arguments %}"
        f"{call}{{% if not loop.last %}}{separator}{{% endif %}}{{% endfor %}}"
        f"{closing}{{% endif %}}"
        f"{{{{ '\\n' }}}}{{% endfor %}}{{% if add_generation_prompt %}}{ending}{{% endif %}}"
    )


_JSON = '{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}'
_XML = (
    "<function={{ name }}>\n{% for key, value in arguments.items() %}"
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>"
)
_NINE = "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
_THINKS = "assistant:{% if enable_thinking %}<think>{% endif %}"
_QWEN = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
_MISTRAL = ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"]
_SYSTEM_FIRST = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late') }}{% endfor %}"
)
# As Gemma's, it wants the roles to alternate. It also drops tools and a system message.
_NO_TOOLS = (
    "{% for m in messages if m.role != 'system' %}"
    "{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('alternate') }}"
    "{% endif %}{{ m.role }}: {{ m.content | trim }}{{ '\\n' }}{% endfor %}"
)
# The template, the ordinary added tokens and the special ones.
FAMILIES = {
    "qwen3": (_template(f"<tool_call>\n{_JSON}\n</tool_call>", ending=_THINKS), _QWEN, []),
    "qwen3_5": (
        _SYSTEM_FIRST + _template(f"<tool_call>\n{_XML}\n</tool_call>", ending=_THINKS),
        _QWEN,
        [],
    ),
    "llama": (_template(_JSON.replace('"arguments"', '"parameters"')), [], []),
    "mistral": (_template(_NINE + _JSON, "[TOOL_CALLS][", ", ", "]"), [], ["[TOOL_CALLS]"]),
    "ministral3": (
        _SYSTEM_FIRST + _template("[TOOL_CALLS]{{ name }}[ARGS]{{ arguments | tojson }}"),
        [],
        _MISTRAL,
    ),
    "gemma3": (_NO_TOOLS, [], []),
}


def family_tokenizer(folder, family, more_tokens=()):
    template, ordinary, special = FAMILIES[family]
    tokenizer = byte_level()
    tokenizer.add_special_tokens(["</s>", *special])
    tokenizer.add_tokens([*ordinary, *more_tokens])
    settings = {"chat_template": template, "eos_token": "</s>"}
    return saved(folder, tokenizer, tokenizer_config=settings)
