"""Conversations in the spellings that data sets use, turned into one: OpenAI's, with arguments as objects."""

import json
import re
from contextlib import suppress
from typing import Any

from isotrain.data.json_values import parse_json
from isotrain.data.rows import Row, shown

Message = dict[str, Any]

#: Stands for a picture in a turn's content. No user's text can have it, since it is half of a surrogate pair.
PICTURE = "\udfff"
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
#: The keys of a message that has been read. Any other is left to the template.
KNOWN_KEYS = {"role", "content", "tool_calls", "weight", "name", "tool_call_id", REASONING}

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user"} | dict.fromkeys(("gpt", "model", *_CALL_ROLES), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool")
# The flags that say whether a turn is learnt, each with the value that means no.
_FLAGS = dict.fromkeys(("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask"), False)
_FLAGS |= dict.fromkeys(("train", "training", "trainable"), False) | {"masked": True}
_FLAG_WORDS = {"true": 1, "1": 1, "false": 0, "0": 0}
_TEXT_PARTS, _REASONING_PARTS = ("text", "input_text", "output_text", "refusal"), ("reasoning", "thinking")
_CALL_PARTS = ("tool_call", "function_call", "tool_use")
_MEDIA_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file")
_ARGUMENTS = ("arguments", "parameters", "params", "args", "input")
_CALL_KEYS = {"id", "call_id", "type", "index", "function", "name", *_ARGUMENTS}
_LEADING_THOUGHT = re.compile(r"(?s)\s*(?:<think>(.*?)</think>)?(.*)")
_CALL_TAG = re.compile(r"</?tool_call>")


def is_learnt(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def holds_messages(value: object) -> bool:
    """Whether a field has turns, and not one turn's text. A sheet has them as JSON text."""
    if not isinstance(value, str):
        return isinstance(value, dict) or (isinstance(value, list) and not any(isinstance(each, str) for each in value))
    parsed = _parsed_if_json(value) if value.lstrip().startswith(("[", "{")) else None
    turns = parsed if isinstance(parsed, list) and parsed else [parsed]
    return all(
        isinstance(turn, dict)
        and str(turn.get("role", turn.get("from"))).lower() in _ROLES
        and turn.keys() & {"content", "value", "tool_calls"}
        for turn in turns
    )


class MessageReader:
    """Reads the conversations and tools of one row."""

    def __init__(self, row: Row) -> None:
        self._row = row
        #: What is read otherwise than it was written.
        self.warnings: set[str] = set()

    def messages(self, field: str) -> list[Message]:
        """A single message counts as a list of one."""
        self._row.required(field)
        given, name = self._row.structured(field), self._row.renamed.get(field, field)
        if isinstance(given, dict) and given.keys() & {"role", "from"}:
            given = [given]
        if not isinstance(given, list):
            raise self._row.error(field, "expected a list of objects with role and content")
        messages: list[Message] = []
        for turn, each in enumerate(given):
            message, is_call_turn = self._message(f"{name}[{turn}]", each)
            if is_call_turn and messages and _may_join(messages[-1], message):
                messages[-1]["tool_calls"] = messages[-1].get("tool_calls", []) + message["tool_calls"]
            else:
                messages.append(message)
        _link_results_to_calls(messages)
        return messages

    def tools(self, field: str) -> list[dict[str, Any]] | None:
        given = self._row.structured(field) or []
        return [self._tool(field, each) for each in (given if isinstance(given, list) else [given])] or None

    def _tool(self, field: str, given: Any) -> dict[str, Any]:
        tool = _parsed_if_json(given)
        if not isinstance(tool, dict):
            raise self._row.error(field, f"expected a function's name and parameters, got {shown(tool)}")
        if "function" not in tool and "name" not in tool:  # one that the model has built in
            return tool
        if "function" not in tool:
            tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        function = _parsed_if_json(tool["function"])
        if isinstance(function, dict) and "parameters" in function:
            function = function | {"parameters": _parsed_if_json(function["parameters"])}
        return tool | {"function": function}

    def _message(self, field: str, written: object) -> tuple[Message, bool]:
        """The message, and whether it was written as a turn of a role that only makes calls."""
        row = self._row
        if not isinstance(written, dict):
            raise row.error(field, "expected an object with role and content")
        given = {key: value for key, value in written.items() if value is not None}
        role_key = "from" if "from" in given and "role" not in given else "role"
        content_key = "value" if "value" in given and "content" not in given else "content"
        role = str(given.pop(role_key, None)).strip().lower()
        if role not in _ROLES:
            raise row.error(f"{field}.{role_key}", f"expected one of {', '.join(_ROLES)}, got {shown(role)}")

        message: Message = {"role": _ROLES[role], "content": ""}
        self._read_flags(field, given, message)
        for key in REASONING_KEYS:
            if isinstance(given.get(key), list) and all(isinstance(each, str) for each in given[key]):
                given[key] = "\n".join(given[key])
            if isinstance(given.get(key), str):
                reasoning = row.checked_text(f"{field}.{key}", given.pop(key))
                if reasoning != message.get(REASONING):
                    _append(message, REASONING, reasoning)
        for key in ("tool_calls", "function_call"):
            _append(message, "tool_calls", self._calls(f"{field}.{key}", given.pop(key, [])))
        if given.get("refusal") and not given.get(content_key):
            given[content_key] = given.pop("refusal")
        for key in given.keys() & {*_MEDIA_PARTS, "images", "audios", "videos"}:
            if given.pop(key):
                self.warnings.add(f"a turn's {key} isn't read; this task learns the text without its media")
        content = given.pop(content_key, "" if message.keys() & {"tool_calls", REASONING} else None)
        if role in _CALL_ROLES and content != "":
            self._read_call_turn(f"{field}.{content_key}", content, message)
        else:
            self._read_content(f"{field}.{content_key}", content, message)
        if message["role"] != "assistant" and "tool_calls" in message:
            raise row.error(field, f"a {role} turn has tool calls; only the assistant makes them")
        return message | given, role in _CALL_ROLES

    def _read_flags(self, field: str, given: dict[str, Any], message: Message) -> None:
        for key in _FLAGS.keys() & given.keys():
            written = given.pop(key)
            value = _FLAG_WORDS.get(written.strip().lower()) if isinstance(written, str) else written
            if not isinstance(value, int | float):
                raise self._row.error(f"{field}.{key}", f"expected 0, 1, true or false, got {shown(written)}")
            if bool(value) == _FLAGS[key]:
                message["weight"] = 0
            elif message["role"] != "assistant":
                self.warnings.add(f"{key} asks to learn a {message['role']} turn; only data.train_on_prompt does that")
            elif value not in (0, 1):
                self.warnings.add(f"a turn's {key} is neither 0 nor 1, and counts as 1; repeat a row to weigh it more")

    def _read_call_turn(self, field: str, content: object, message: Message) -> None:
        """ShareGPT's: the calls as JSON text, perhaps after some reasoning."""
        blocks: list[Any] = [content]
        if isinstance(content, str) and (found := _LEADING_THOUGHT.fullmatch(content)):
            _append(message, REASONING, (found[1] or "").strip())
            calls = found[2].strip()
            blocks = _CALL_TAG.split(calls) if calls.startswith("<tool_call>") else [calls]
        for block in blocks:
            _append(message, "tool_calls", self._calls(field, block.strip() if isinstance(block, str) else block))

    def _read_content(self, field: str, content: object, message: Message) -> None:
        if message["role"] == "tool" and _is_data(content):
            message["content"] = self._row.checked_text(field, _json_text(content))
            return
        for part in content if isinstance(content, list) else [content]:
            if isinstance(part, dict):
                self._read_part(field, {key: value for key, value in part.items() if value is not None}, message)
            else:
                message["content"] += self._row.checked_text(field, part)

    def _read_part(self, field: str, part: dict[str, Any], message: Message) -> None:
        kind = part.pop("type", "text")
        if kind in _CALL_PARTS:
            _append(message, "tool_calls", self._calls(field, part.get("value", part.get(kind, part))))
            return
        if kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
            advice = ", unless the task is vision" if "image" in str(kind) else ""
            raise self._row.error(field, f"it has a part of the type {shown(kind)}; only text can be learnt{advice}")
        key = next((key for key in ("text", "value", "content", kind) if key in part), None)
        if key is None:
            raise self._row.error(field, f"a part of the type {shown(kind)} has neither text nor value")
        _append(message, "content" if kind in _TEXT_PARTS else REASONING, self._row.checked_text(field, part.pop(key)))
        for media in part.keys() & _MEDIA_PARTS:
            self.warnings.add(f"a turn's {media} isn't read; this task learns the text without its media")
        for flag in part.keys() & _FLAGS.keys():
            self.warnings.add(f"a part of a turn has the flag {flag}, which isn't read; flags apply to whole turns")

    def _calls(self, field: str, given: object) -> list[dict[str, Any]]:
        calls = _parsed_if_json(given) if given != "" else []
        return [self._call(field, _parsed_if_json(each)) for each in (calls if isinstance(calls, list) else [calls])]

    def _call(self, field: str, call: Any) -> dict[str, Any]:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise self._row.error(field, f"expected a function with a name and arguments, got {shown(call)}")
        for key, value in (call | function).items():
            if key not in _CALL_KEYS and value not in (None, "", [], {}):
                self.warnings.add(f"a tool call has the key {key[:60]!r}, which isn't read; write name and arguments")
        spellings = (place.get(key) for place in (function, call) for key in _ARGUMENTS)
        arguments: Any = next((each for each in spellings if each not in (None, "")), {})
        about = {"id": call["id"]} if call.get("id") is not None else {}
        return about | {
            "type": "function",
            "function": {"name": function["name"], "arguments": _parsed_if_json(arguments)},
        }


def _append(message: Message, key: str, value: Any) -> None:
    if value:
        message[key] = message[key] + value if key in message else value


def _may_join(earlier: Message, call_turn: Message) -> bool:
    """Whether the calls are the rest of the earlier turn."""
    has_only_calls = "tool_calls" in call_turn and call_turn.keys() <= {"role", "content", "tool_calls", "weight"}
    return has_only_calls and earlier["role"] == "assistant" and is_learnt(earlier) == is_learnt(call_turn)


def _link_results_to_calls(messages: list[Message]) -> None:
    """Some templates need a result's function name and call id. Results without an id answer the calls in order."""
    waiting: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] != "tool":
            waiting = list(message.get("tool_calls", []))
            continue
        matching = (
            call
            for call in waiting
            if message.get("tool_call_id", call.get("id")) == call.get("id")
            and message.get("name", call["function"]["name"]) == call["function"]["name"]
        )
        if (call := next(matching, None)) is not None:
            waiting.remove(call)
            message.setdefault("name", call["function"]["name"])
            if "id" in call:
                message.setdefault("tool_call_id", call["id"])


def _is_data(content: object) -> bool:
    """Whether a tool's result is JSON of its own, and not a list of content parts."""
    if isinstance(content, list):
        kinds = (*_TEXT_PARTS, *_MEDIA_PARTS)
        return not all(isinstance(part, dict) and part.get("type") in kinds for part in content) or not content
    return isinstance(content, dict | bool)


def _json_text(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _parsed_if_json(value: Any) -> Any:
    with suppress(ValueError):
        return parse_json(value) if isinstance(value, str) else value
    return value
