"""Parses a record that msgspec has refused. Python's json takes more (NaN, lone surrogates), and explains more."""

import json
import re
from typing import Any

# Files joined with `cat` bring their byte order marks along, after the last one's line end.
_BYTE_ORDER_MARK = re.compile("\\A[\r\n]*\ufeff")


def parse_or_explain(text: str) -> Any:
    try:
        return json.loads(_BYTE_ORDER_MARK.sub("", text, count=1))
    except json.JSONDecodeError as error:
        raise ValueError(_not_json(error)) from None
    except RecursionError:
        raise ValueError("the JSON value is nested too deeply") from None


def _not_json(error: json.JSONDecodeError) -> str:
    text = error.doc.strip()
    if not text:
        return "not valid JSON: there is a comma too many. Remove it"
    if text in ("[", "{"):
        return (
            f"not valid JSON: {text!r} starts a value that goes on over several lines. Write each record on one "
            "line (`jq -c`), or if the file is one array, name it .json"
        )
    place = max(error.pos - (len(error.doc) - len(error.doc.lstrip())), 0)
    near = text[max(place - 40, 0) : place + 40]
    return f"not valid JSON: {error.msg.removesuffix(' at')} at character {place + 1} of the record, in {near!r}"
