"""A file's bytes: on a disk, in a store or in a zip, and decompressed."""

from .remote.urls import redact

__all__ = ["redact"]
