"""Messages of any size between two processes of a gloo group."""

from typing import Any

import torch
import torch.distributed as dist

# gloo wants a message's size before it is received. So a message starts with a frame of a fixed size, which
# states its length and has room for all of most messages.
_FRAME = 4096
_HEAD = 8


class Connection:
    """Both ends must give the same `tag`. Connections with different tags do not see each other's messages."""

    # gloo fills tensors from a thread of its own, which inference tensors forbid.
    @torch.inference_mode(False)
    def __init__(self, group: Any, member: int, tag: int) -> None:
        """`member` is the other end's rank within the group."""
        self._group, self._member, self._tag = group, member, tag
        self._out, self._in = bytearray(_FRAME), bytearray(_FRAME)
        self._out_tensor, self._in_tensor = _tensor_on(self._out), _tensor_on(self._in)
        self._awaited: dist.Work | None = None

    def send(self, data: bytes) -> None:
        first = len(data).to_bytes(_HEAD, "little") + data[: _FRAME - _HEAD]
        self._out[: len(first)] = first
        self._group.send([self._out_tensor], self._member, self._tag).wait()
        if len(data) > _FRAME - _HEAD:
            rest = bytearray(memoryview(data)[_FRAME - _HEAD :])
            self._group.send([_tensor_on(rest)], self._member, self._tag).wait()

    def expect(self) -> None:
        """Lets the other end send its next message without asking first. The time-out starts only in `receive`."""
        if self._awaited is None:
            self._awaited = self._group.recv([self._in_tensor], self._member, self._tag)

    def receive(self) -> bytes:
        self.expect()
        assert self._awaited is not None
        self._awaited.wait()
        self._awaited = None
        length = int.from_bytes(self._in[:_HEAD], "little")
        first = bytes(self._in[_HEAD : _HEAD + length])
        if len(first) == length:
            return first
        rest = bytearray(length - len(first))
        with torch.inference_mode(False):
            self._group.recv([_tensor_on(rest)], self._member, self._tag).wait()
        return first + rest

    def close(self) -> None:
        """gloo keeps its sockets open as long as the group or an awaited message is referred to."""
        self._group = self._awaited = None


def _tensor_on(memory: bytearray) -> torch.Tensor:
    return torch.frombuffer(memory, dtype=torch.uint8)
