"""Caches that outlive an engine. docs/kv-stores.md describes them, and their format."""
