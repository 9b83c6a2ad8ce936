"""Copies of a saved prompt between two hosts, with the link replaced by a function."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from outrider_agent.prompts import carrying
from outrider_agent.prompts.cached_prompt import CachedPrompt
from outrider_protos.v1 import files_pb2 as pb
from tests.support.served_engine import host_prompts

STATE = bytes(range(256)) * 20_000
PROMPT = CachedPrompt("ann", b"Hi", 100, 100, b"secret id")


class Hosts:
    def __init__(self, directory, holder=(), fetcher=()):
        self.holder = host_prompts(directory, **dict(holder))
        self.fetcher = host_prompts(directory, **dict(fetcher))
        self.fetcher.links.append(self._link)
        self.calls = 0
        saved = self.holder.store.add(PROMPT, b"engine", len(STATE))
        saved.memory.append(STATE)
        self.holder.store.finish(saved, len(STATE))

    async def on_the_way(self, number, piece):
        return piece

    async def _link(self, request):
        self.calls += 1
        number = 0
        async for piece in self.holder.pieces(pb.SendRequest(prompt=request.prompt)):
            if passed := await self.on_the_way(number := number + 1, piece):
                yield passed

    async def fetch(self, prompt=PROMPT, fingerprint=b"engine", seconds=600):
        await self.fetcher.fetch("holder", prompt, fingerprint, len(STATE), seconds)
        found = self.fetcher.store.of(prompt.owner, fingerprint)
        return [each.memory.read(0, 2 * len(STATE)) for each in found]


async def test_a_prompt_arrives_whole(tmp_path):
    assert await Hosts(tmp_path).fetch() == [STATE]


@pytest.mark.parametrize(
    "asked",
    [
        {"prompt": replace(PROMPT, owner="bob")},
        {"prompt": replace(PROMPT, id=b"a guess")},
        {"prompt": replace(PROMPT, id=b"")},
        {"fingerprint": b"other weights"},
    ],
)
async def test_it_is_sent_only_for_its_id_its_owner_and_its_engine(tmp_path, asked):
    hosts = Hosts(tmp_path)
    assert await hosts.fetch(**asked) == []
    assert await hosts.fetch() == [STATE]


@pytest.mark.parametrize("side", ["holder", "fetcher"])
async def test_either_host_can_keep_it_from_travelling(tmp_path, side):
    assert await Hosts(tmp_path, **{side: {"carries_prompts": False}}).fetch() == []


@pytest.mark.parametrize("fault", ["zeroed", "left out", "too long", "broken"])
async def test_a_damaged_copy_is_not_kept(tmp_path, fault):
    async def damage(number, piece):
        if number != 3:
            return piece
        if fault == "broken":
            raise OSError("the connection broke")
        data = {"zeroed": bytes(len(piece.data)), "too long": 2 * piece.data}.get(fault)
        return data and pb.FilePiece(data=data)

    hosts = Hosts(tmp_path)
    hosts.on_the_way = damage
    assert await hosts.fetch() == []


async def test_a_silent_holder_costs_no_more_than_reading_would(tmp_path):
    hosts = Hosts(tmp_path)
    hosts.on_the_way = lambda *_: asyncio.Future()
    assert (await hosts.fetch(seconds=0.1), hosts.calls) == ([], 1)


@pytest.mark.parametrize(("late_piece", "kept"), [(3, []), (20, [STATE])], ids=["early", "late"])
async def test_a_delayed_copy_is_given_up_only_if_its_rest_is_slower_than_reading(
    tmp_path, monkeypatch, late_piece, kept
):
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(carrying, "time", clock)

    async def delay(number, piece):
        if number == late_piece:
            clock.monotonic = lambda: 700
        return piece

    hosts = Hosts(tmp_path)
    hosts.on_the_way = delay
    assert await hosts.fetch(seconds=600) == kept


async def test_a_link_that_was_measured_slower_than_reading_is_not_tried(tmp_path):
    hosts = Hosts(tmp_path)
    hosts.on_the_way = lambda _, piece: asyncio.sleep(0.01, piece)
    await hosts.fetch()
    await hosts.fetch(seconds=0.1)
    assert hosts.calls == 1
