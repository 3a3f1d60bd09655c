"""What `Files` makes of the files that it does not take."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence

from ...finding import is_known_binary, summed_up
from ...finding.left_out import METADATA, NO_CLASS, NO_MATCH, OTHER_FORMAT, SIDE_FILE, ZIP, reason_for
from ...storage.names import is_zip
from ...storage.stored import LeftOut

_ILLUSTRATION = re.compile(
    r"(preview|banner|cover|logo|thumbnail|teaser|overview|examples?|samples?)\.\w+", re.IGNORECASE
)
_WHOLE_SET = {"all", "archive", "data", "dataset", "images"}
# Beyond so many other files for each that is taken, the media only illustrate those.
_OTHERS_TO_A_RECORD = 3
# So many media files are the data even if other folders hold far more files, such as features for each clip.
_MORE_THAN_ILLUSTRATIONS = 10


def account_for(
    root: str, taken: Sequence[str], others: Sequence[str], outside: Sequence[str], is_matched: bool
) -> tuple[list[LeftOut], str]:
    """What is left out, and the text of an error if some of that may be data. Those `outside` are in no class."""
    by_reason = {NO_MATCH: list(others)} if is_matched else _by_reason(root, taken, others)
    unknown, fault = by_reason.pop("", []), ""
    rivals = by_reason.get(OTHER_FORMAT, [])
    if rivals and len(taken) >= _MORE_THAN_ILLUSTRATIONS:
        folders = set(map(posixpath.dirname, taken))
        rivals = [name for name in rivals if posixpath.dirname(name) in folders]
    if len(rivals) > _OTHERS_TO_A_RECORD * len(taken):
        unknown += rivals
    if unknown and taken:
        fault = (
            f"{root}{unknown[0]} would be left out, and may be data like {root}{taken[0]}. Say which are records, "
            'as in Files(..., match=["jpg", "png"]). A zip is read if it is among the paths.'
        )
    for name in (name for name in outside if not _ILLUSTRATION.fullmatch(name)):
        fault = (
            f"{root}{name} lies in no class's folder, so it has no label. Move it, or leave it out with match=\"*/*"
            f'{name[name.rfind(".") :] if "." in name else ""}".'
        )
        break
    by_reason[NO_CLASS] = list(outside)
    return [one for reason, names in by_reason.items() for one in summed_up(reason, (root + n for n in names))], fault


def _by_reason(root: str, taken: Sequence[str], others: Sequence[str]) -> dict[str, list[str]]:
    """Under "" are those that may be data."""
    stems = set(map(_stem, taken)) if others else set()
    folders = {name.partition("/")[0] for name in taken} | {_stem(root.rstrip("/\\"))} if others else set()
    by_reason = defaultdict(list)
    for name in others:
        reason = reason_for(name) or (OTHER_FORMAT if is_known_binary(name) else "")
        if is_zip(name):
            is_unpacked = _stem(name) in folders or _stem(name).lower() in _WHOLE_SET or name.count(".") > 1
            reason = ZIP if is_unpacked else ""
        elif reason != METADATA and "." in name and _stem(name) in stems:
            reason = SIDE_FILE  # A record's caption, labels or features.
        by_reason[reason].append(name)
    return by_reason


def _stem(name: str) -> str:
    return re.split(r"[/\\]", name)[-1].rsplit(".", 1)[0]
