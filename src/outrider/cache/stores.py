"""The released import path of `Connector`."""

from outrider.kv_transfer.connector import Connector

__all__ = ["Connector"]
