"""The bounds of a host's saved prompts, and what reaches its disk."""

import asyncio
import os
from dataclasses import replace
from pathlib import Path

import pytest

from outrider_agent.prompts.cached_prompt import CachedPrompt
from outrider_agent.prompts.store import Limits, PromptStore

MIB = 2**20
STATE = b"The door code is 7294. " * 100_000
SIZE = len(STATE)
UNUSABLE_DISKS = [{"disk": 0}, {"floor": 2**60}, {"directory": Path("/none")}]


def store_in(directory, **limits):
    usual = Limits(memory=1, passing=100 * MIB, disk=100 * MIB, floor=0, directory=directory)
    return PromptStore(lambda: replace(usual, **limits))


async def put(store, owner="ann", text=b"one", written=SIZE):
    saved = store.add(CachedPrompt(owner, text, 100, 100), b"engine", SIZE)
    if saved:
        saved.memory.append(STATE[:written])
        store.finish(saved, SIZE)
    while store._spilling:
        await store._spilling
    return saved


async def read(store, saved):
    store.hold(saved)
    try:
        memory = await store.read(saved)
        return memory and memory.read(0, 2 * SIZE)
    finally:
        store.release(saved)


def texts(store, owner="ann"):
    return [each.prompt.text for each in store.of(owner, b"engine")]


def on_disk(saved):
    return Path(f"/proc/self/fd/{saved.disk._file.fileno()}")


async def test_what_reaches_the_disk_has_no_name_and_no_clear_text_and_comes_back(tmp_path):
    store = store_in(tmp_path)
    first, second = await put(store), await put(store, "bob")
    assert (first.memory, list(tmp_path.iterdir())) == (None, [])
    content = on_disk(first).read_bytes()
    assert len(content) > SIZE
    assert b"door code" not in content
    assert content[:64] != on_disk(second).read_bytes()[:64]
    assert await asyncio.gather(read(store, first), read(store, first)) == [STATE, STATE]


@pytest.mark.parametrize("damage", ["a bit", "cut short", "cut at a block", "blocks swapped"])
async def test_a_damaged_file_is_dropped_unread(tmp_path, damage):
    store = store_in(tmp_path)
    saved = await put(store)
    good, block = on_disk(saved).read_bytes(), MIB + 16
    damaged = {
        "a bit": good[:-99] + bytes([good[-99] ^ 1]) + good[-98:],
        "cut short": good[:-1],
        "cut at a block": good[:block],
        "blocks swapped": good[block : 2 * block] + good[:block] + good[2 * block :],
    }
    on_disk(saved).write_bytes(damaged[damage])
    assert (await read(store, saved), texts(store)) == (None, [])


async def test_a_file_in_memory_is_kept_only_if_whole_and_cannot_change_then(tmp_path):
    store = store_in(tmp_path, memory=100 * MIB)
    await put(store, text=b"cut", written=SIZE - 1)
    whole = await put(store, text=b"whole")
    assert texts(store) == [b"whole"]
    with pytest.raises(PermissionError):
        os.truncate(whole.memory.path, 10)


async def test_a_later_turn_replaces_its_owners_earlier_one_only(tmp_path):
    store = store_in(tmp_path)
    for owner, text in (("ann", b"Hi"), ("bob", b"Hi"), ("ann", b"Ho"), ("ann", b"Hi, again")):
        await put(store, owner, text)
    assert (texts(store), texts(store, "bob")) == ([b"Ho", b"Hi, again"], [b"Hi"])


async def test_a_full_disk_loses_the_oldest_of_the_owner_who_has_most(tmp_path):
    store = store_in(tmp_path, disk=3 * SIZE)
    for owner, text in (("bob", b"0"), ("ann", b"1"), ("ann", b"2"), ("ann", b"3")):
        store._wear_at -= 24 * 3600
        await put(store, owner, text)
    assert (texts(store), texts(store, "bob")) == ([b"2", b"3"], [b"0"])


async def test_a_flood_of_prompts_does_not_wear_the_disk(tmp_path):
    store = store_in(tmp_path, disk=int(2.5 * SIZE))
    for number in range(5):
        await put(store, text=b"%d" % number)
    assert texts(store) == [b"0", b"1"]


@pytest.mark.parametrize("limits", UNUSABLE_DISKS)
async def test_without_a_usable_disk_one_too_large_for_memory_pushes_none_out(tmp_path, limits):
    store = store_in(**{"directory": tmp_path, "memory": 2 * SIZE} | limits)
    await put(store)
    assert store.add(CachedPrompt("bob", b"long", 300, 300), b"engine", 3 * SIZE) is None
    assert texts(store) == [b"one"]


@pytest.mark.parametrize("limits", UNUSABLE_DISKS)
async def test_without_a_usable_disk_the_latest_stay_in_memory(tmp_path, limits):
    store = store_in(**{"directory": tmp_path, "memory": 2 * SIZE} | limits)
    for number in range(4):
        await put(store, text=b"%d" % number)
    assert texts(store) == [b"2", b"3"]


async def test_a_prompt_that_memory_cannot_pass_on_is_refused(tmp_path):
    assert await put(store_in(tmp_path, passing=SIZE // 2)) is None
