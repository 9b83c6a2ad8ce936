"""A conversation finds its cache again after its engine has gone. With a real model and engine."""

import pytest

from tests.support.cluster import UNSTEADY_SPEED, until, user

pytestmark = pytest.mark.long

STORY = " ".join(f"On day {day} the keeper lit lamp {day * 7}." for day in range(24))


def test_a_chat_keeps_its_cache_through_an_unload_and_a_move_and_shares_it_with_nobody(
    cluster, smol_gguf
):
    cluster.start_proxy(*UNSTEADY_SPEED)
    # With 1 MiB of memory, every saved prompt goes to the disk.
    cluster.start_agent("attic", "--engine-arg", "cache_ram_mib=1", "--stage-floor-gib", 0)
    cluster.load_model("m", smol_gguf, slots=2)
    ann, bob, cy = (cluster.admin("POST", "keys", body={"name": name})["key"] for name in "abc")
    messages = user(STORY)

    def ask(key, said):
        body = {"model": "m", "messages": said, "max_tokens": 4, "temperature": 0}
        reply = cluster.http("/v1/chat/completions", body, None, {"X-Api-Key": key}).json
        usage = reply["usage"]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return reply["choices"][0]["message"], cached, usage["prompt_tokens"]

    def next_turn():
        answer, cached, tokens = ask(ann, messages)
        messages.extend([answer, *user("Go on.")])
        return cached, tokens

    _, first = next_turn()
    cluster.admin("POST", "models", "m", "unload")
    until(lambda: not cluster.replicas("m"))
    assert ask(bob, user(STORY[:160]))[1] == 0
    cached, second = next_turn()
    assert cached >= first

    garage = cluster.start_agent("garage")
    cluster.admin("PATCH", "models", "m", body={"replicas": 1})
    cluster.admin("POST", "hosts", "attic", "drain")
    until(lambda: [(r["host"], r["state"]) for r in cluster.replicas("m")] == [("garage", "ready")])
    assert ask(cy, messages)[1] == 0
    assert not garage.log("fetched a prompt")
    assert next_turn()[0] >= second
    assert [each["holder"] for each in garage.log("fetched a prompt")] == ["attic"]

    # The cache ends with its agent, and the chat goes on without it.
    garage.stop()
    cluster.admin("POST", "hosts", "attic", "undrain")
    assert next_turn()[0] == 0
