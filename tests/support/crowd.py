"""The status of a made-up fleet that is too large to run, as the proxy would describe it."""

import random

import msgspec
from msgspec.structs import replace

from outrider_proxy.admin.recent_requests import RecentRequests
from outrider_proxy.admin.status import describe_fleet
from tests.support import fleets

_RIGS = (["3090"] * 2, ["4090"], ["3060"], ["p40"] * 4, ["7900xtx"], ["a100"] * 2, ["4090", "3060"])
_SHAPES = ("llama3-8b-q4_k_m", "qwen2-32b-q4_k_m", "gemma3-12b-q4_k_m", "gemma3-27b-q4_k_m")


def crowd(size):
    """Hosts node-001 and up, most with a replica. 17 and 90 are lost, 42 frozen, 120 draining."""
    chance = random.Random(0)
    models = [
        fleets.model(shape, f"{shape.rpartition('-')[0]}-{use}", context=4096, slots=2, replicas=9)
        for shape in _SHAPES
        for use in ("chat", "code", "batch")
    ]
    hosts, replicas = {}, {}
    for number in range(1, size + 1):
        name = f"node-{number:03}"
        alone = fleets.fleet(fleets.host(name, *chance.choice(_RIGS), cpu_threads=16))
        state = {17: "lost", 90: "lost", 42: "frozen", 120: "draining"}.get(number, "healthy")
        for model in chance.sample(models, 2) if state != "lost" else ():
            option = fleets.choose(model, alone).option
            if option and not option.fallback:
                alone = fleets.load(alone, model, active=chance.randint(0, 2))
        hosts[name] = replace(alone.hosts[name], state=state)
        for each in alone.replicas.values():
            key = f"{name} {each.id}"
            replicas[key] = replace(each, spec=replace(each.spec, id=key))
    drains = {each.name: fleets.NOW for each in hosts.values() if each.state == "draining"}
    by_name = {each.name: each for each in models}
    return replace(fleets.fleet(), hosts=hosts, models=by_name, replicas=replicas, drains=drains)


def status_of(fleet, events=(), waits=None):
    document = describe_fleet(fleet, waits or {}, events, RecentRequests(dict), fleets.NOW)
    alone = {"proxies": [proxy("hub", leading=True)], "store": {"kind": "sqlite", "problem": None}}
    return msgspec.to_builtins(document, str_keys=True) | alone


def proxy(name, **fields):
    return {"name": name, "version": "1.0", "leading": False, "stopping": False} | fields
