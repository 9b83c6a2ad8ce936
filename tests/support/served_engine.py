"""A real engine behind the agent's `Server`, in the test's own process."""

import asyncio
import contextlib
import functools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from outrider_agent.engines.llama_cpp.adapter import LlamaCppAdapter
from outrider_agent.engines.llama_cpp.client import EngineClient
from outrider_agent.engines.llama_cpp.slots.limits import prompt_limits
from outrider_agent.engines.llama_cpp.slots.saved_prompts import ReadyEngine
from outrider_agent.engines.llama_cpp.slots.table import SlotTable
from outrider_agent.prompts.carrying import Carrier
from outrider_agent.prompts.store import PromptStore
from outrider_agent.replicas.health.probe import Timing
from outrider_agent.replicas.health.watchdog import Watchdog
from outrider_agent.replicas.serving.server import Server
from outrider_agent.settings import AgentSettings
from outrider_protos.v1 import relay_pb2 as pb
from outrider_protos.v1.replica_pb2 import RunConfig
from tests.support.bare_engine import CONTEXT, probe
from tests.support.cluster import events_in, user
from tests.support.programs import TOOLS


@functools.cache
def build(kind):
    """In a thread, because probing runs an event loop of its own."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(probe, kind).result()


def template(name):
    """A real model's chat template, from llama.cpp's source."""
    path = TOOLS / "llama.cpp-source" / "models" / "templates" / f"{name}.jinja"
    if not path.exists():
        pytest.skip("needs llama.cpp's source (.ci/install-tools installs it)")
    return path


def host_prompts(directory, **settings):
    """What one host's engines share. Without `prompt_cache_gib` it has no disk."""
    given = AgentSettings(directory, **{"prompt_cache_gib": 0, "stage_floor_gib": 0} | settings)
    return Carrier(PromptStore(lambda: prompt_limits(given)), lambda: given.carries_prompts)


class Served:
    def __init__(self, client, server, slots):
        self.client, self.server, self.slots = client, server, slots

    async def call(self, endpoint, body, *, owner="ann", send=None, **begin):
        """The call's end, and all the data that it sent."""
        sent = []

        async def keep(chunk):
            sent.append(chunk.data)

        begin = {"cache_prompt": True, "event_prefix": b'data: {"choices":['} | begin
        begin = pb.Begin(endpoint=endpoint, owner=owner, **begin)
        end = await self.server.serve(begin, bytearray(json.dumps(body).encode()), send or keep)
        return end, b"".join(sent)

    async def generate(self, owner="ann", send=None, **fields):
        """A chat, or with a `prompt` a completion, as the proxy asks for it."""
        body = {"max_tokens": 2, "temperature": 0} | fields
        endpoint = pb.ENDPOINT_COMPLETION if "prompt" in body else pb.ENDPOINT_CHAT
        end, data = await self.call(endpoint, body, owner=owner, send=send)
        choices = [event["choices"][0] for event in events_in(data)]
        deltas = [each.get("delta") or {"content": each.get("text")} for each in choices]
        text = "".join(each.get("content") or "" for each in deltas)
        calls = [call["function"] for each in deltas for call in each.get("tool_calls", ())]
        return SimpleNamespace(end=end, text=text, calls=calls)

    async def cached(self, owner, text):
        """How many of this chat's tokens the engine did not have to read."""
        return (await self.generate(owner, messages=user(text))).end.cached_tokens


@contextlib.asynccontextmanager
async def served(engine, slots=1, arguments=(), prompts=None, fingerprint=b"same", **config):
    """`engine` is from `bare_engine.running`, and `prompts` from `host_prompts`."""
    client = EngineClient(engine.directory / "e.sock")
    config = RunConfig(context=CONTEXT, slots=slots, **config)
    prompts = prompts or host_prompts(engine.directory, engine_arguments=arguments)
    table = SlotTable(client, slots, prompts)
    bytes_per_token = engine.log.kv_mib * 2**20 / (CONTEXT * slots)
    table.open(ReadyEngine(fingerprint, 2**20, bytes_per_token, seconds_per_token=lambda: 0.1))
    adapter = LlamaCppAdapter(client, config, arguments, table, lambda: engine.log.infill_markers)
    server = Server(adapter, slots, Watchdog(Timing(1, 1), 32, 60), lambda: asyncio.sleep(0))
    try:
        yield Served(client, server, table)
    finally:
        await adapter.stop()
