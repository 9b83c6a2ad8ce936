"""What one request may cost the proxy."""

import tracemalloc
from types import SimpleNamespace

import pytest

from outrider_protos.link import PROTOCOL
from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.api.fan_out import Delivery
from outrider_proxy.api.openai.requests import Completion, Losses
from outrider_proxy.errors import ApiError
from outrider_proxy.http.middleware import Trace
from outrider_proxy.link.calls import RelayLink
from outrider_proxy.routing.job import Job
from outrider_proxy.routing.router import Router


def test_too_many_prompts_are_refused_before_a_body_is_made_for_each():
    asked = Completion(model="m", prompt=["a"] * 100_000)
    tracemalloc.start()
    try:
        with pytest.raises(ApiError, match="at most 128 choices"):
            asked.for_engine(Losses())
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 << 20


class Answering(RelayLink):
    def __init__(self, frame):
        super().__init__("host", PROTOCOL)
        self._frame = frame

    async def send(self, call, begin, body):
        call.deliver(self._frame)


async def test_a_busy_replica_does_not_count_as_a_place_where_a_request_resumed():
    lost = ("attic", pb.Frame(error=pb.Error(status=502, code="host_lost")))
    busy, done = ("garage", pb.Frame(busy=pb.Busy())), ("cellar", pb.Frame(end=pb.End()))
    answers = iter([lost, busy, busy, busy, done])

    async def acquire(*_, **__):
        host, frame = next(answers)
        replica = SimpleNamespace(id="r", host=host, spec=SimpleNamespace(attached=None))
        return SimpleNamespace(
            replica=replica, relay=Answering(frame), prompt_id=b"", last_turn=None
        )

    def nothing(*_, **__):
        return None

    dispatcher = SimpleNamespace(
        acquire=acquire, release=nothing, context_of=nothing, served_by=str
    )
    trace = Trace("id")
    job = Job("m", pb.ENDPOINT_COMPLETION, {"prompt": "Hi"}, trace.id)
    await Router(dispatcher, events=None).run(job, Delivery(trace))
    assert (trace.host, trace.resumed_on) == ("cellar", ("cellar",))
