"""The stores by themselves: connectors, the entry format, time limits and weights' digests."""

import asyncio
import hashlib
import os
import struct
import threading
import time
import zlib
from contextlib import closing

import pytest

from outrider.config.kv_transfer import KVTransferConfig
from outrider.kv_transfer import store as stores
from outrider.kv_transfer.connector import open_connector
from outrider.kv_transfer.digests import file_digest
from outrider.kv_transfer.entries import seal, unseal
from outrider.kv_transfer.store import Store
from support.forking import context
from support.store_helpers import InMemory, redis_server


def connect(name, module=None, **extra):
    return open_connector(
        KVTransferConfig(
            kv_connector=name, kv_connector_module_path=module, kv_connector_extra_config=extra
        )
    )


def key(number):
    return f"{number:064x}"


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.glob("*.kv"))


@pytest.fixture(params=["disk", "valkey"])
def connector(request, tmp_path):
    if request.param == "disk":
        yield connect("disk", path=tmp_path / "not" / "yet")
        return
    with redis_server() as (_, url), closing(connect("valkey", url=url)) as opened:
        yield opened


def test_the_interface(connector):
    keys = [key(1), key(2), key(3)]
    assert (connector.has(keys), connector.get(keys)) == ([False] * 3, [None] * 3)
    connector.put({keys[0]: b"old", keys[2]: b"\r\n" * 100_000})
    connector.put({keys[0]: b"new"})
    assert connector.has(keys) == [True, False, True]
    assert connector.get(keys) == [b"new", None, b"\r\n" * 100_000]
    connector.delete(keys[:2])
    assert connector.has(keys) == [False, False, True]


@pytest.mark.parametrize(
    ("name", "module", "extra", "message"),
    [
        ("dsk", None, {}, "kv_connector: expected 'disk' or 'valkey'"),
        ("disk", None, {"pth": "x"}, "did you mean 'path'"),
        ("disk", None, {"max_bytes": 0}, "max_bytes"),
        ("disk", None, {"timeout": "soon"}, "timeout"),
        ("valkey", None, {"url": "host:1"}, "url: expected valkey://"),
        ("valkey", None, {"max_bytes": 1}, "--maxmemory"),
        ("Mine", "no_such_module", {}, "kv_connector_module_path: cannot import"),
        ("Path", "pathlib", {}, "extends outrider.cache.stores.Connector"),
        ("Connector", "support.store_helpers", {}, "yet to define delete, get, has, put"),
    ],
)
def test_a_bad_config_is_named(name, module, extra, message):
    with pytest.raises(ValueError, match=message):
        connect(name, module, **extra)


def test_the_format_is_as_documented_and_no_damage_passes():
    entry = seal(key(7), [b"pay", memoryview(b"load")])
    fields = (
        struct.pack("<I", 1),
        bytes.fromhex(key(7)),
        struct.pack("<QI", 7, zlib.crc32(b"payload")),
    )
    assert entry == b"".join([b"ORKV", *fields, bytes(12), b"payload"])
    assert unseal(key(7), entry) == b"payload"
    damaged = [entry[:length] for length in range(len(entry))] + [entry + b"\0"]
    for bit in range(8 * len(entry)):
        damaged.append((int.from_bytes(entry) ^ 1 << bit).to_bytes(len(entry)))
    assert {unseal(key(7), each) for each in damaged} == {unseal(key(8), entry)} == {None}


def test_disk_evicts_the_least_recently_used_and_nothing_foreign(tmp_path):
    (tmp_path / "notes.txt").write_bytes(bytes(100_000))
    disk, keys = connect("disk", path=tmp_path, max_bytes=10 * 4096), [*map(key, range(12))]
    for age, each in enumerate(keys[:10]):
        disk.put({each: bytes(4096)})
        os.utime(tmp_path / f"{each}.kv", (age, age))
    assert disk.has(keys[:1]) and disk.get(keys[2:3])
    (tmp_path / "outrider.total").write_bytes(b"0")  # damaged, so it is counted anew
    disk.put({keys[10]: bytes(4096)})
    assert [n for n, is_there in enumerate(disk.has(keys)) if not is_there] == [1, 3, 11]
    assert (tmp_path / "notes.txt").exists()
    with pytest.raises(OSError, match="over max_bytes"):
        disk.put({keys[11]: bytes(50_000)})


def write_for_ever(folder, first):
    disk = connect("disk", path=folder, max_bytes=1 << 21)
    for number in range(first, first + 10**6):
        disk.put({key(number % 50): seal(key(number % 50), [bytes([first]) * 100_000])})


def test_writers_share_a_folder_and_may_be_killed_at_any_time(tmp_path):
    disk, keys = connect("disk", path=tmp_path, max_bytes=1 << 21), [*map(key, range(50))]
    for _ in range(5):
        writers = [context.Process(target=write_for_ever, args=(tmp_path, n)) for n in (1, 2, 3)]
        for writer in writers:
            writer.start()
        seen = 0
        while seen < 200:
            found = [unseal(*each) for each in zip(keys, disk.get(keys)) if each[1] is not None]
            assert None not in found
            seen += len(found)
        for writer in writers:
            writer.kill()
            writer.join()
        assert bytes_in(tmp_path) <= 1 << 21
    disk.put({keys[0]: b"the lock has gone with its holder"})
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".kv"} == {"outrider.total"}


def test_a_stuck_store_is_left_alone_and_holds_little(monkeypatch):
    monkeypatch.setattr(stores, "REST_SECONDS", 0)
    monkeypatch.setattr(stores, "MAX_QUEUED_BYTES", 100)
    connector, thawed, calls = InMemory({"entries": {}}), threading.Event(), []
    put = connector.put
    connector.put = lambda entries: (calls.append(entries), thawed.wait(), put(entries))
    store = Store(connector, timeout=0.2)
    for number in range(50):
        store.write({key(number): [bytes(30)]})
    store.flush()
    assert list(store.stream([(key(0), 30)])) == [None]
    assert len(calls) == 1 and store.room >= 0
    assert set(store.take_errors()) == {"it is too slow for a timeout of 0.2 s"}
    store.timeout = 60
    thawed.set()
    store.write({key(50): [b"fresh"]})
    store.flush()
    assert list(store.stream([(key(50), 5), (key(51), 5)])) == [b"fresh", None]
    store.close()


def test_a_call_may_raise_anything():
    def cancelled():
        raise asyncio.CancelledError

    with closing(Store(InMemory({"entries": {}}), timeout=60)) as store:
        for _ in range(stores.READERS + 1):
            assert store.start(cancelled).result(60) is None
        assert set(store.take_errors()) == {"CancelledError: "}


def test_a_store_that_is_slow_in_every_call_runs_out_of_time(monkeypatch):
    monkeypatch.setattr(stores, "BATCH_BYTES", 1)
    connector = InMemory({"entries": {key(n): seal(key(n), [b"x"]) for n in range(100)}})
    get = connector.get
    connector.get = lambda keys: time.sleep(0.02) or get(keys)
    with closing(Store(connector, timeout=0.2)) as store:
        found = list(store.stream([(key(n), 1) for n in range(100)]))
    assert len(found) == 100 and found[-1] is None


def test_a_file_is_hashed_once_for_each_content(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (path := tmp_path / "weights").write_bytes(b"one")
    with monkeypatch.context() as patch:
        assert file_digest(path) == hashlib.sha256(b"one").digest()
        patch.setattr(hashlib, "file_digest", None)
        assert file_digest(path) == hashlib.sha256(b"one").digest()
    before = path.stat()
    time.sleep(0.02)  # a file's times move in ticks
    path.write_bytes(b"two")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file_digest(path) == hashlib.sha256(b"two").digest()
