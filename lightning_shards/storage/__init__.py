"""Stored files: opening and decompressing their bytes, and the index cache."""

from .remote.urls import redact

__all__ = ["redact"]
