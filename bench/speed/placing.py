"""How long a real proxy's event loop stops while it places among 1,000 simulated hosts."""

import itertools
import shlex
import statistics
import sys
import time
from typing import NamedTuple

import msgspec

from bench.speed.report import Report, interleaved, with_range
from bench.speed.rig import Rig
from tests.support import hollow
from tests.support.cluster import Cluster, until
from tests.support.hub import Hub
from tests.support.smol import smol_gguf

HOSTS, REPLICAS, ROUNDS = 1000, 16, 5
_OURS, _ON_LOOP, _AT_REST = WAYS = ("Placing", "Placing on the loop", "Only hearing reports")


class _Stop(NamedTuple):
    """In ms. The rest of a stop is spent waiting for the interpreter's lock."""

    length: float = 1
    computing: float = 0
    waiting_for_a_core: float = 0


def among_many_hosts(report: Report) -> None:
    stops: dict[str, list[_Stop]] = {way: [] for way in WAYS}
    with Rig() as rig, Hub() as hub:
        cluster, source = _large_fleet(rig), hub.serve("m.gguf", smol_gguf())
        names = (f"m{number}" for number in itertools.count())
        _place(cluster, next(names), source)
        for way in interleaved(WAYS, ROUNDS):
            if way == _ON_LOOP:
                (cluster.data_dir / "on-loop").touch()
            began = time.time()
            if way == _AT_REST:
                time.sleep(3)
            else:
                _place(cluster, next(names), source)
            (cluster.data_dir / "on-loop").unlink(missing_ok=True)
            # The stop that is under way is written down when it ends.
            time.sleep(0.2)
            stops[way].append(_longest_stop(cluster, began))
    report.table(
        f"The event loop's longest stop in each round, in ms, among {HOSTS:,} simulated hosts",
        ("While", "Stop", "Of that, computing", "Waiting for a core"),
        [(way, *map(with_range, zip(*each, strict=True))) for way, each in stops.items()],
    )
    ours, on_loop = ([each.length for each in stops[way]] for way in (_OURS, _ON_LOOP))
    ratio = with_range([a / b for a, b in zip(ours, on_loop, strict=True)])
    what = f"Longest stop of the event loop while placing, ms ({ratio} of that on the loop)"
    report.at_most(what, max(ours), 20)
    report.at_most("  and in the median round", statistics.median(ours), 20)


def _large_fleet(rig: Rig) -> Cluster:
    program, python = rig.home("program") / "outrider", shlex.quote(sys.executable)
    program.write_text(f'#!/bin/sh\nexec {python} -m bench.speed.watched_proxy "$@"\n')
    program.chmod(0o700)
    cluster = rig.cluster(program=str(program))
    agents = [sys.executable, "-m", "tests.support.simulated_agents"]
    cluster.daemons.append(rig.start("agents", [*agents, cluster.agent_port, cluster.token, HOSTS]))
    _wait_for(cluster, "host_joined", HOSTS)
    return cluster


def _place(cluster: Cluster, name: str, source: str) -> None:
    """Starts a small model's replicas, and plans a 123B model that is split, or fits nowhere."""
    ready = cluster.proxy.stderr.count('"replica_ready"')
    cluster.add_model(name, source, replicas=REPLICAS)
    _wait_for(cluster, "replica_ready", ready + REPLICAS)
    large = {"source": source, "header": msgspec.to_builtins(hollow.header("mistral-123b-q4_k_m"))}
    for context, slots in ((32768, 1), (131072, 16)):
        cluster.admin("POST", "plan", body=large | {"context": context, "slots": slots})


def _wait_for(cluster: Cluster, kind: str, count: int) -> None:
    def has_come() -> bool:
        time.sleep(0.2)
        assert all(each.process.poll() is None for each in cluster.daemons), "a process has ended"
        return cluster.proxy.stderr.count(f'"{kind}"') >= count

    until(has_come, 180)


def _longest_stop(cluster: Cluster, since: float) -> _Stop:
    lines = (cluster.data_dir / "stops").read_text().split("\n")[:-1]
    stops = (map(float, line.split()) for line in lines)
    recent = (_Stop(*(1000 * each for each in seconds)) for at, *seconds in stops if at > since)
    return max(recent, default=_Stop())
