"""Renders conversations with an unmodified chat template, in the spelling of messages that this template reads."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from functools import cache, cached_property, partial
from itertools import product
from typing import Any, NamedTuple

from isotrain.lm.messages import PICTURE, REASONING, REASONING_KEYS, Message

#: Made-up turns, with which a template is asked how it writes things. It can't have written `PROBE` itself.
PROBE = "Probe7Text7"
QUESTION: Message = {"role": "user", "content": "?"}
REPLY: Message = {"role": "assistant", "content": PROBE}
_FUNCTION = {"name": "probe7function", "arguments": {"key": PROBE}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": "call00001", "type": "function", "function": _FUNCTION}],
}
RESULT: Message = {"role": "tool", "content": "!", "tool_call_id": "call00001", "name": "probe7function"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}, "required": ["key"]}
TOOLS = [{"type": "function", "function": {"name": "probe7function", "description": "?", "parameters": _PARAMETERS}}]


def prints_date(tokenizer: Any) -> bool:
    return "strftime_now" in str(tokenizer.chat_template)


def _with_date(template: str, date: str) -> str:
    """transformers passes no function to a template, so a macro takes the place of its `strftime_now`."""
    day, codes = datetime.fromisoformat(date), sorted(set(re.findall(r"%-?[A-Za-z]", template)))
    filters = "".join(f" | replace('{code}', {json.dumps(day.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + template


class _Spelling(NamedTuple):
    content_as_parts: bool = False
    reasoning_key: str = REASONING
    arguments_as_text: bool = False
    #: The content of a turn that has only tool calls.
    no_content: str | None = ""

    def apply(self, message: Message) -> Message:
        spelled = {self.reasoning_key if key == REASONING else key: value for key, value in message.items()}
        if message.get("tool_calls"):
            spelled["tool_calls"] = list(map(self._call, message["tool_calls"]))
            spelled["content"] = message.get("content") or self.no_content
        if PICTURE in (spelled["content"] or ""):
            pieces = filter(None, re.split(f"({PICTURE})", spelled["content"]))
            spelled["content"] = [{"type": "image"} if x == PICTURE else {"type": "text", "text": x} for x in pieces]
        elif self.content_as_parts and isinstance(spelled["content"], str):
            spelled["content"] = [{"type": "text", "text": spelled["content"]}]
        return spelled

    def _call(self, call: dict[str, Any]) -> dict[str, Any]:
        arguments = call["function"]["arguments"]
        if not self.arguments_as_text or isinstance(arguments, str):
            return call
        return call | {"function": call["function"] | {"arguments": json.dumps(arguments, ensure_ascii=False)}}


class Renderer:
    def __init__(self, tokenizer: Any, date: str | None = None) -> None:
        """A template that prints today's date gets `date` in its place."""
        self._tokenizer = tokenizer
        self._dated = cache(partial(_with_date, date=date)) if date else None
        self._spelling = self._find_spelling()

    def render(self, messages: Sequence[Message], prompt: bool = False, tools: Any = None) -> str:
        return self._render(self._spelling, messages, prompt, tools)

    def try_render(self, messages: Sequence[Message], prompt: bool = False, tools: Any = None) -> str:
        """Empty if the template refuses."""
        return self._try_render(self._spelling, messages, prompt, tools)

    @cached_property
    def writes_tools(self) -> bool:
        return "probe7function" in self.try_render([QUESTION, REPLY], tools=TOOLS)

    @cached_property
    def mistakes_think_tags(self) -> bool:
        """Whether the template has a place for reasoning, and takes think tags for a part of the answer."""
        apart = self.try_render([QUESTION, {"role": "assistant", "content": "!", REASONING: PROBE}])
        inline = self.try_render([QUESTION, {"role": "assistant", "content": f"<think>{PROBE}</think>!"}])
        return PROBE in apart and "".join(apart.split()) != "".join(inline.split())

    def mentions(self, key: str) -> bool:
        return re.search(rf"[.'\"]{re.escape(key)}\b", str(self._tokenizer.chat_template)) is not None

    def _render(self, spelling: _Spelling, messages: Sequence[Message], prompt: bool, tools: Any) -> str:
        template = self._dated(self._tokenizer.get_chat_template(tools=tools)) if self._dated else None
        spelled = list(map(spelling.apply, messages))
        return self._tokenizer.apply_chat_template(
            spelled, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=prompt
        )

    def _try_render(self, spelling: _Spelling, messages: Sequence[Message], prompt: bool, tools: Any) -> str:
        try:
            return self._render(spelling, messages, prompt, tools)
        except Exception:  # a template is a program, and may raise anything on a value that it didn't expect
            return ""

    def _find_spelling(self) -> _Spelling:
        def first_that_writes(reply: Message, candidates: list[_Spelling], tools: Any = None) -> _Spelling:
            for candidate in candidates:
                text = self._try_render(candidate, [QUESTION, reply], False, tools)
                is_python_repr = f"'key': '{PROBE}'" in text or f"'text': '{PROBE}'" in text
                if PROBE in text and not is_python_repr:
                    return candidate
            return candidates[0]

        found = first_that_writes(REPLY, [_Spelling(), _Spelling(content_as_parts=True)])
        reasoned = {"role": "assistant", "content": "!", REASONING: PROBE}
        found = first_that_writes(reasoned, [found._replace(reasoning_key=key) for key in REASONING_KEYS])
        choices = product([False, True], ["", None])
        calls = [found._replace(arguments_as_text=as_text, no_content=content) for as_text, content in choices]
        return first_that_writes(CALL, calls, TOOLS)
