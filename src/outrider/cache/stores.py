"""Caches that outlive an engine. docs/kv-stores.md describes them, and their format."""

from outrider.kv_transfer.connector import Connector

__all__ = ["Connector"]
