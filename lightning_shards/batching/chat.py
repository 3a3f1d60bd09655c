"""A conversation as tokens, with labels on the assistant's turns.

Stock templates do not say where those are. A turn starts where the prompt for it would end, and stops where the
conversation would if that turn were its last. But a template may write earlier messages differently once there are
later ones: it drops their reasoning, or moves the system prompt. So each message gets a mark at its end, and a shorter
conversation is compared with the whole one only from its last mark on.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import Any

from ..base.errors import BadRecord, OptionError
from .fields import IGNORED_LABEL

# Letters and digits, which no template trims or escapes.
_MARK, _MARKS = "zqTurn{}Endqz", re.compile(r"zqTurn(\d+)Endqz")
# So that "<think>" and "<tool_call>" have nothing in common.
_UNITS = re.compile(r"<[^<>\s]*>|\[[^][\s]*\]|\w+|.", re.DOTALL)
_OUTPUT_OPTIONS = "tokenize", "padding", "return_tensors", "return_assistant_tokens_mask", "tokenizer_kwargs"

Message = Mapping[str, Any]


def chat_sample(
    tokenizer: Any, messages: Sequence[Message], *, last_turn_only: bool = False, **template_options: Any
) -> dict[str, list[int]]:
    """For `transform`: tokenizes a conversation, so that only the assistant's turns are trained on.

    A turn's labels begin after the generation prompt, and take in its tool calls, any reasoning that the template
    keeps, and its end-of-turn token. A conversation is a bad record if it has no assistant's turn, if the template
    refuses it or cannot write one of its contents, or if its turns cannot be told apart.

    Args:
        tokenizer: A tokenizer of Hugging Face's transformers that has a chat template.
        messages: Dicts with "role" and "content", as `apply_chat_template` takes them.
        last_turn_only: Labels only the assistant's last turn, as for preferences, where the others are the prompt.
        **template_options: For `apply_chat_template`, such as `tools`, `chat_template`, or `truncation` with
            `max_length`.

    Returns:
        A dict of two lists. "input_ids" are those of `apply_chat_template`. "labels" are the same tokens, with -100
        outside the assistant's turns.

    Example:
        >>> class Chats(ShardedDataModule):
        ...     def transform(self, record, split):
        ...         return chat_sample(tokenizer, record["messages"])
        >>> data = Chats("chats.jsonl", batching=Packing(2048))
    """
    options = {"return_dict": False} | template_options
    for name in _OUTPUT_OPTIONS:
        if options.pop(name, None) and name != "tokenize":
            raise OptionError(f"chat_sample gives lists without padding, and takes no {name}=. `batching` pads them.")
    if not isinstance(messages, Iterable) or not all(isinstance(one, Mapping) and "role" in one for one in messages):
        raise BadRecord(f'chat_sample takes a list of dicts with "role" and "content", not {messages!r:.80}.')
    messages = list(messages)
    if "assistant" not in (roles := [message["role"] for message in messages]):
        raise BadRecord(
            f'No message has the role "assistant", so nothing would be learned. The roles are {sorted(set(roles))}. '
            "For a prompt, use tokenizer.apply_chat_template(messages, add_generation_prompt=True)."
        )
    truncates, most = options.pop("truncation", False), options.pop("max_length", None) or tokenizer.model_max_length
    is_fast = getattr(tokenizer, "is_fast", False)
    sanitizing = {"sanitize_control_tokens": options.pop("sanitize_control_tokens", None)}
    _check_contents(render := partial(_rendered, tokenizer, options), messages)
    turns = _Turns(render, messages)
    encode = partial(tokenizer, add_special_tokens=False, verbose=False)
    encoded = encode(turns.text, return_offsets_mapping=is_fast)
    ids: list[int] = encoded["input_ids"]
    may_differ = not is_fast or any(sanitizing.values()) or getattr(tokenizer, "sanitize_control_tokens", False)
    if may_differ and ids != tokenizer.apply_chat_template(messages, **options | sanitizing | {"return_dict": False}):
        raise BadRecord(
            "The turns cannot be found among the tokens, since this tokenizer gives the chat other tokens than its "
            "text. Take control tokens out of the messages, or use a fast tokenizer with a Jinja template."
        )
    labels = [IGNORED_LABEL] * len(ids)
    for start, stop in turns.spans()[-1 if last_turn_only else 0 :]:
        if is_fast:
            first, last = _by_offsets(encoded["offset_mapping"], turns.text, start, stop)
        else:
            before, through = (encode(turns.text[:end])["input_ids"] for end in (start, stop))
            first, last = _in_common(before, ids), min(_in_common(through, ids) + 1, len(through))
        labels[first:last] = ids[first:last]
    if truncates and truncates != "do_not_truncate":
        kept = slice(-most, None) if tokenizer.truncation_side == "left" else slice(most)
        ids, labels = ids[kept], labels[kept]
    return {"input_ids": ids, "labels": labels}


def _by_offsets(offsets: list[tuple[int, int]], text: str, start: int, stop: int) -> tuple[int, int]:
    """A token that joins the prompt and the turn is the turn's, unless it has only white space of it."""
    first = bisect_right(offsets, start, key=itemgetter(1))
    if first < len(offsets) and offsets[first][0] < start and text[start : offsets[first][1]].isspace():
        first += 1
    return first, bisect_left(offsets, stop, key=itemgetter(0))


def _in_common(start: list[int], ids: list[int]) -> int:
    return next((place for place, pair in enumerate(zip(start, ids, strict=False)) if pair[0] != pair[1]), len(start))


def _rendered(tokenizer: Any, options: dict[str, Any], messages: list[Message], prompts: bool | None = None) -> str:
    """`prompts` says whether to add the generation prompt. None leaves that to the user's options."""
    ending = {} if prompts is None else {"add_generation_prompt": prompts, "continue_final_message": False}
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, **options | ending))
    except Exception as error:
        # What a template raises on purpose. The subclasses are faults in the template itself.
        if type(error).__name__ == "TemplateError":
            raise BadRecord(f"The chat template refuses the first {len(messages)} messages: {error}") from error
        raise


def _check_contents(render: Callable[..., str], messages: list[Message]) -> None:
    """A template that takes only text fails on None or a list, or writes it as Python would. With text, it does not."""
    odd = {number: one.get("content") for number, one in enumerate(messages) if not isinstance(one.get("content"), str)}
    if not odd:
        return
    plain = text = None
    with suppress(Exception):
        plain = render([{**one, "content": ""} if number in odd else one for number, one in enumerate(messages)])
        text = render(messages)
    for number, content in odd.items() if plain is not None else ():
        is_result = messages[number]["role"] == "tool"
        if text is None or (not is_result and text.count(str(content)) > str(plain).count(str(content))):
            raise BadRecord(
                f'This chat template takes only text as "content", and messages[{number}] has {content!r:.80}. Make '
                "it a string in `transform`."
            )


class _Turns:
    """Where the assistant's turns are in the text of a conversation."""

    def __init__(self, render: Callable[..., str], messages: list[Message]) -> None:
        self.text, self._render = render(messages), render
        self._messages = [_marked(message, _MARK.format(number)) for number, message in enumerate(messages)]
        text, self._places = _unmarked(render(self._messages))
        if text != self.text:
            # The template minds the marks. Without them, each shorter conversation must be a start of the whole one.
            self._messages, self._places = messages, {}
        self._tails: dict[tuple[Any, ...], str] = {}

    def spans(self) -> list[tuple[int, int]]:
        spans, places = [(0, 0)], self._places
        for number, message in enumerate(self._messages):
            if message["role"] != "assistant":
                continue
            start = self._end_of(number - 1, True) if number else self._start_of_greeting()
            # If the template closes the turn in another way here, or not at all, the next token ends it.
            stop = max(self._end_of(number, False), places.get(number, -1) + 1)
            has_other = any(start < place < stop for other, place in places.items() if other != number)
            if has_other or not spans[-1][1] <= start <= places.get(number, start) < stop:
                raise _cannot_tell(number)
            spans.append((start, stop))
        return spans[1:]

    def _end_of(self, number: int, prompts: bool) -> int:
        """Where the conversation up to this message ends in the whole text."""
        message, place = self._messages[number], self._places.get(number)
        kind = prompts, message["role"], bool(message.get("tool_calls"))
        # Most turns end alike, and rendering each would take time in the square of their number.
        if place is not None and kind in self._tails and self.text.startswith(self._tails[kind], place):
            return place + len(self._tails[kind])
        text, places = self._render(self._messages[: number + 1], prompts), dict[int, int]()
        if self._places:
            text, places = _unmarked(text)
        last = max(places.keys() & self._places.keys(), key=places.__getitem__, default=-1)
        tail, end = text[places.get(last, 0) :], self._places.get(last, 0)
        tail = tail if prompts else tail.rstrip()
        if last == number:
            self._tails[kind] = tail
        if self.text.startswith(tail, end):
            return end + len(tail)
        if last != number:
            raise _cannot_tell(number + prompts)
        # A prompt may open a thought that earlier turns lack, and a last turn may be followed by an end of text.
        for unit in _UNITS.findall(tail):
            if not self.text.startswith(unit, end):
                break
            end += len(unit)
        return end if prompts else len(self.text[:end].rstrip())

    def _start_of_greeting(self) -> int:
        """No template renders an empty conversation, so the generation prompt is taken from a made-up one."""
        closed, prompted = (self._render([{"role": "user", "content": "?"}], prompts) for prompts in (False, True))
        prompt = prompted.removeprefix(closed)
        if not prompt or (place := self.text.find(prompt, 0, self._places.get(0))) < 0:
            raise _cannot_tell(0)
        return place + len(prompt)


def _marked(value: Any, mark: str) -> Any:
    """A message with the mark after its last tool's name, or else after its text."""
    if isinstance(value, str):
        text = value.rstrip()
        return text + mark + value[len(text) :] if text else value
    if isinstance(value, list) and value:
        return [*value[:-1], _marked(value[-1], mark)]
    if isinstance(value, Mapping):
        for key in ("tool_calls", "content") if "role" in value else ("function", "text", "name"):
            if isinstance(inner := value.get(key), str | list | Mapping) and inner:
                return {**value, key: _marked(inner, mark)}
    return value


def _unmarked(marked: str) -> tuple[str, dict[int, int]]:
    """The text, and where in it each message's mark first stood."""
    parts, places, place = _MARKS.split(marked), dict[int, int](), 0
    for before, number in zip(parts[:-1:2], parts[1::2], strict=True):
        places.setdefault(int(number), place := place + len(before))
    return "".join(parts[::2]), places


def _cannot_tell(number: int) -> BadRecord:
    return BadRecord(
        f"chat_sample cannot tell where messages[{number}] lies in the text of this chat template. Pass a "
        'chat_template= that writes the messages in order, or make the sample\'s "labels" yourself.'
    )
