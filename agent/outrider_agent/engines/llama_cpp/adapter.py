"""The adapter for llama.cpp's server, whose protocol all three kinds of engine speak."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import msgspec

from outrider_agent.engines.adapter import Body, EngineAdapter, EngineError, OnStep, ProbeRun
from outrider_agent.engines.llama_cpp import infill, probe, speculation, tokenizer, unparsed
from outrider_agent.engines.llama_cpp.answer import Answer
from outrider_agent.engines.llama_cpp.chat_template import ChatTemplate, Fitted
from outrider_agent.engines.llama_cpp.client import (
    EngineClient,
    UnparsedError,
    pause_if_large,
    with_fields,
)
from outrider_agent.engines.llama_cpp.events import Timings
from outrider_agent.engines.llama_cpp.slots.embedding_turns import EmbeddingTurns
from outrider_agent.engines.llama_cpp.slots.table import SlotTable
from outrider_protos.v1 import relay_pb2 as pb
from outrider_protos.v1.replica_pb2 import RunConfig

_STREAMED = {"stream": True, "timings_per_token": True, "return_progress": True}
# Only a verbose answer says which stop text ended it.
_STREAMED_WITH_STOP_TEXT = _STREAMED | {"verbose": True}


class _Reply(msgspec.Struct):
    timings: Timings = msgspec.field(default_factory=Timings)


class LlamaCppAdapter(EngineAdapter):
    def __init__(
        self,
        client: EngineClient,
        config: RunConfig,
        arguments: Sequence[str],
        slots: SlotTable,
        infill_markers: Callable[[], Mapping[str, int]] = dict,
    ) -> None:
        """`arguments` are the operator's. The function gives what the engine has logged so far."""
        self._client = client
        self._config = config
        self._template = ChatTemplate(lambda chat: tokenizer.render(client, chat))
        self._infill = infill.InfillPrompts(client, config.context, arguments, infill_markers)
        self._slots = slots
        self._embeddings = EmbeddingTurns(client, config)

    @property
    def cached_tokens(self) -> list[int]:
        return self._slots.tokens

    async def is_up(self) -> bool:
        return await self._client.is_up()

    async def generate(
        self, begin: pb.Begin, body: Body, on_step: OnStep, period: float = 0
    ) -> pb.End:
        if self._config.draft:
            speculation.refuse_logprobs(body)
        middle = None
        if begin.endpoint == pb.ENDPOINT_INFILL:
            body, middle = await self._infill.completion(body)
        asked, answer = await self._fit(begin.endpoint, body), Answer(begin)
        fields = _STREAMED_WITH_STOP_TEXT if begin.names_stop_text else _STREAMED
        async with self._slots.for_request(begin, asked.body) as lease:
            lease.client.fields |= fields
            if asked.has_tools:
                bursts = unparsed.bursts(lease.client, asked.body, period)
            elif middle:
                # Not paced, since an editor waits for the moment at which a limit is met.
                bursts = lease.client.bursts(begin.endpoint, asked.body)
                bursts = infill.within_limits(bursts, middle)
            else:
                bursts = lease.client.bursts(begin.endpoint, asked.body, period)
            if asked.calls:
                bursts = asked.calls.in_stream(bursts)
            try:
                async with contextlib.aclosing(bursts):
                    async for events in bursts:
                        await on_step(answer.add(events))
            except UnparsedError as error:
                if unparsed.can_differ(asked.body):
                    raise EngineError(error.status, error.code, str(error)) from error
                if not answer.generated:
                    raise
                answer.cut_short()
            finally:
                lease.timings = answer.timings if answer.has_begun else None
            if (last := answer.last_step()).chunks:
                await on_step(last)
            return answer.end()

    async def reply(self, begin: pb.Begin, body: Body) -> bytes:
        if self._config.draft:
            speculation.refuse_logprobs(body)
        asked = await self._fit(begin.endpoint, body)
        if begin.endpoint in (pb.ENDPOINT_EMBEDDING, pb.ENDPOINT_RERANK):
            body = with_fields(body, embd_normalize=-1) if begin.raw_vectors else body
            return await self._embeddings.run(begin, body)
        async with self._slots.for_request(begin, asked.body) as lease:
            reply = await unparsed.whole(lease.client, begin.endpoint, asked)
            timings = lease.timings = msgspec.json.decode(reply, type=_Reply).timings
        if timings.draft_n:
            # Speculation that the operator's arguments have set.
            speculation.refuse_logprobs(body)
        return asked.calls.in_reply(reply) if asked.calls else reply

    async def count(self, chat: Body) -> bytes:
        return await tokenizer.count(self._client, (await self._fit(pb.ENDPOINT_CHAT, chat)).body)

    async def truncate(self, body: Body) -> bytes:
        return await tokenizer.truncate(self._client, body)

    async def tokenize(self, body: Body) -> bytes:
        return bytes(await self._client.ask("/tokenize", body, msgspec.Raw))

    async def detokenize(self, body: Body) -> bytes:
        return bytes(await self._client.ask("/detokenize", body, msgspec.Raw))

    async def probe(self, text: str, tokens: int, on_token: Callable[[], None]) -> ProbeRun:
        if self._config.pooling == "rank":
            return await probe.rank(self._client, text)
        if self._config.HasField("pooling"):
            return await probe.embed(self._client, text)
        async with self._slots.for_probe() as client:
            if most := self._config.draft_tokens:
                return await probe.generate_with_draft(client, most, text, tokens, on_token)
            return await probe.generate(client, text, tokens, on_token)

    async def progress_mark(self) -> bytes | None:
        return await self._client.progress_mark()

    async def stop(self) -> None:
        await self._slots.close()
        await self._client.close()

    async def _fit(self, endpoint: pb.Endpoint.ValueType, body: Body) -> Fitted:
        await pause_if_large(body)
        asked = await self._template.fit(body) if endpoint == pb.ENDPOINT_CHAT else Fitted(body)
        await pause_if_large(body)
        return asked
