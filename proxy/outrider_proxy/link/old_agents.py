"""What agents of protocol 1 need. They have no engine adapter, so the proxy stands in for it.

This module goes when `OLDEST_PROTOCOL` rises to 2.
"""

import msgspec

from outrider_protos.v1 import link_pb2
from outrider_protos.v1 import relay_pb2 as pb

_FIRST_WITH_ADAPTER = 2
_LATER_ENDPOINTS = (pb.ENDPOINT_INFILL, pb.ENDPOINT_TOKENIZE, pb.ENDPOINT_DETOKENIZE)


def lacks(protocol: int, begin: pb.Begin) -> bool:
    return protocol < _FIRST_WITH_ADAPTER and begin.endpoint in _LATER_ENDPOINTS


def with_engine_fields(protocol: int, begin: pb.Begin, body: bytes) -> bytes:
    """The body, with the fields that control llama.cpp if this agent does not add them."""
    if protocol >= _FIRST_WITH_ADAPTER:
        return body
    fields: dict[str, object] = {}
    if begin.endpoint in (pb.ENDPOINT_CHAT, pb.ENDPOINT_COMPLETION):
        # Such an agent does not keep owners' prompts apart, so nothing may be reused.
        fields["cache_prompt"] = False
        if not begin.whole:
            fields |= {"stream": True, "timings_per_token": True, "return_progress": True}
    if begin.names_stop_text:
        fields["verbose"] = True
    if begin.raw_vectors:
        fields["embd_normalize"] = -1
    if not fields:
        return body
    # Engines take the last of two equal names, so a client's own `cache_prompt` loses.
    return b"".join((memoryview(body)[:-1], b",", msgspec.json.encode(fields)[1:]))


def can_pull(protocol: int) -> bool:
    """Whether it fetches files that no replica needs yet, and reads Ollama's registry."""
    return protocol >= _FIRST_WITH_ADAPTER


def inspects_components(protocol: int) -> bool:
    """An older agent would answer for the model without its LoRA adapters and its draft."""
    return protocol >= _FIRST_WITH_ADAPTER


def add_capabilities(protocol: int, report: link_pb2.Report) -> None:
    """Fills in what each build can do, if this agent reports only its kind."""
    if protocol < _FIRST_WITH_ADAPTER:
        for build in report.host.builds:
            build.reranks = build.reads_images = build.kind != "llama-cpp-python"
            build.takes_settings = False
