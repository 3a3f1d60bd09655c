"""Who may read an entry. It can hold text of the data that it was made from, so only those who may read that data."""

import os
import stat
from collections.abc import Iterable
from pathlib import PurePath

_GROUP, _OTHERS = stat.S_IRGRP, stat.S_IROTH
_READ, _ENTER = stat.S_IROTH, stat.S_IXOTH


def read_bits(sources: Iterable[str], group: int, most: int) -> int:
    """Those read bits of the mode `most` that an entry of this group may have for the group and for others.

    Nothing tells who may read a source that is not a local path, so its entries get none.
    """
    bits, folders = most & (_GROUP | _OTHERS), set()
    try:
        for source in sources:
            if not bits or not os.path.isabs(source):
                return 0
            path, status = _file_that_holds(source)
            bits &= _allowed(status, _READ, group)
            folders.add(os.path.dirname(path))
        for folder in folders:
            real = PurePath(os.path.realpath(folder))
            for step in (real, *real.parents):
                bits &= _allowed(os.stat(step), _ENTER, group)
    except OSError:
        return 0
    return bits


def _file_that_holds(path: str) -> tuple[str, os.stat_result]:
    """A link's target, the zip of a member, or else the file itself."""
    try:
        status = os.lstat(path)
    except NotADirectoryError:
        return _file_that_holds(os.path.dirname(path))
    if stat.S_ISLNK(status.st_mode):
        return os.path.realpath(path), os.stat(path)
    return path, status


def _allowed(status: os.stat_result, right: int, group: int) -> int:
    """The entry's group has the rights of the source's group only if the two are the same."""
    if not status.st_mode & (right << 3):
        return 0
    if status.st_mode & right:
        return _GROUP | _OTHERS
    return _GROUP if status.st_gid == group else 0
