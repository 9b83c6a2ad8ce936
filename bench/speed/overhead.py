"""What a proxy costs: CPU per request and per token, and added latency. Stand-in engines."""

import asyncio
import json
import random
import subprocess
from collections import defaultdict
from collections.abc import Callable
from statistics import median

import uvloop

from bench.speed import client
from bench.speed.report import Report, interleaved, shown, with_range
from bench.speed.rig import CHAT, PEERS, Rig, Target, cpu_seconds, resident_mib, until_quiet
from tests.support.paced_engine import Pacing

ROUNDS, SECONDS = 5, 3
CLIENTS, ANSWER_TOKENS = 32, 16
STREAMS, SPEED = 64, 50
# By contestant, the cost in each round.
_Costs = dict[str, list[float]]
_PROMPT = client.filler(random.Random(0), 225)
# Each request is new, so that no proxy is spared the work of noting its prompt.
_SCRIPT = """
wrk.method = "POST"
local before, after = [==[%s]==], [==[%s]==]
local sent = os.time() * 1e5
function request()
    sent = sent + 1
    return wrk.format(nil, nil, nil, before .. sent .. after)
end
function done(summary, latency)
    local e = summary.errors
    local failed = e.connect + e.read + e.write + e.status + e.timeout
    print(summary.requests, latency:percentile(50), failed)
end
"""


def requests(report: Report) -> None:
    body = client.chat(f"NUMBER {_PROMPT} say:{ANSWER_TOKENS}", max_tokens=256)
    with Rig() as rig:
        targets = _contestants(rig, Pacing(clock="none"), CLIENTS)
        script = rig.directory / "request.lua"
        script.write_text(_SCRIPT % tuple(json.dumps(body).split("NUMBER")))

        def wrk(target: Target, clients: int, seconds: int = SECONDS) -> tuple[int, float]:
            """How many requests, and the median's milliseconds."""
            options = [f"-c{clients}", f"-d{seconds}", "-t1", "--timeout=30", f"-s{script}"]
            options += [f"-H{name}: {value}" for name, value in target.headers.items()]
            command = [PEERS / "wrk/bin/wrk", *options, target.url + CHAT]
            output = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout
            count, microseconds, failed = map(float, output.splitlines()[-1].split())
            assert count > 0, (target.name, output)
            assert not failed, (target.name, output)
            # It leaves a request of each client unanswered, which the proxy works on all the same.
            until_quiet([*target.proxy, *target.agents])
            return int(count) + clients, microseconds / 1000

        for target in targets:
            wrk(target, CLIENTS, 1)
        latencies = defaultdict(list)
        for target in interleaved(targets, ROUNDS):
            latencies[target.name].append(wrk(target, 1)[1])
        title = f"CPU per request in µs, {CLIENTS} clients"
        proxy, both = _compare_cpu(report, title, targets, lambda target: wrk(target, CLIENTS)[0])
    added = {name: median(each) - median(latencies["Engine"]) for name, each in latencies.items()}
    report.table(
        "Round trip in ms, one client (stand-in engine)",
        ("Through", "Median", "Added"),
        [(name, with_range(each), added[name]) for name, each in latencies.items()],
    )
    _judge(report, "Proxy CPU per request", proxy, "SMG", 1.25)
    _judge(report, "Proxy and agent CPU per request", both, "SMG", 2.5)
    report.at_most("Added latency ÷ LiteLLM's", added["Outrider"] / added["LiteLLM"], 0.1)


def tokens(report: Report) -> None:
    async def streams(target: Target, seconds: int) -> int:
        async def one(number: int) -> None:
            # Out of step with each other, so that no proxy finds their tokens in one bundle.
            await asyncio.sleep(number / STREAMS)
            body = client.chat(f"{number} {_PROMPT} say:{SPEED * seconds}")
            streamed = await client.stream(http, target, body)
            assert "".join(streamed.pieces).count("w") == SPEED * seconds, target.name

        async with client.session() as http:
            await asyncio.gather(*map(one, range(STREAMS)))
        return STREAMS * SPEED * seconds

    with Rig() as rig:
        targets = _contestants(rig, Pacing(speed=SPEED, clock="separate"), STREAMS // 2)
        for target in targets:
            uvloop.run(streams(target, 1))
        title = f"CPU per token in µs, {STREAMS} streams at {SPEED} tokens/s"
        proxy, both = _compare_cpu(report, title, targets, lambda t: uvloop.run(streams(t, 4)))
    _judge(report, "Proxy CPU per token", proxy, "SMG", 1)
    _judge(report, "Proxy and agent CPU per token", both, "SMG", 2.5)
    _judge(report, "Proxy CPU per token", proxy, "LiteLLM", 0.1)


def _judge(report: Report, what: str, costs: _Costs, peer: str, limit: float) -> None:
    ratios = _ratios(costs, "Outrider", peer)
    spread = f"rounds from {shown(min(ratios))} to {shown(max(ratios))}"
    report.at_most(f"{what} ÷ {peer}'s ({spread})", median(ratios), limit)


def _ratios(costs: _Costs, name: str, peer: str) -> list[float]:
    """One for each round, since a machine's speed drifts between rounds."""
    return [own / other for own, other in zip(costs[name], costs[peer], strict=True)]


def _contestants(rig: Rig, pacing: Pacing, slots: int) -> list[Target]:
    """Two engines behind each, so that each has a choice to make."""
    engines = rig.engines([pacing] * 2, slots)
    return [
        Target("Engine", f"http://{engines[0]}"),
        rig.nginx("nginx", engines),
        rig.smg("SMG", engines),
        rig.litellm(engines),
        rig.outrider([pacing] * 2, slots),
    ]


def _compare_cpu(
    report: Report, title: str, targets: list[Target], load: Callable[[Target], int]
) -> tuple[_Costs, _Costs]:
    """The costs of each proxy alone, and with its agents. `load` says how much it asked for."""
    targets = [each for each in targets if each.proxy]
    proxy, agents, both = defaultdict(list), defaultdict(list), defaultdict(list)
    for target in interleaved(targets, ROUNDS):
        before = cpu_seconds(target.proxy), cpu_seconds(target.agents)
        count, name = load(target), target.name
        proxy[name].append(1e6 * (cpu_seconds(target.proxy) - before[0]) / count)
        agents[name].append(1e6 * (cpu_seconds(target.agents) - before[1]) / count)
        both[name].append(proxy[name][-1] + agents[name][-1])
    report.table(
        f"{title} (stand-in engine)",
        ("Through", "Proxy", "Agents", "Sum", "Proxy ÷ SMG", "Sum ÷ SMG", "Proxy's MiB"),
        [
            (
                *(each.name, with_range(proxy[each.name]), median(agents[each.name]) or None),
                median(both[each.name]),
                *(with_range(_ratios(cost, each.name, "SMG")) for cost in (proxy, both)),
                resident_mib(each.proxy),
            )
            for each in targets
        ],
    )
    return proxy, both
