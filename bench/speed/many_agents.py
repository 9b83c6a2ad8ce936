"""What it costs a proxy to hear from a large fleet. The agents are simulated."""

import sys
import time

from bench.speed.report import Report
from bench.speed.rig import Rig, cpu_seconds, resident_mib
from tests.support.cluster import until
from tests.support.hub import Hub
from tests.support.smol import smol_gguf

SIZES, SECONDS = (100, 300, 1000), 20
MODELS, HOSTS_PER_REPLICA = 10, 10


def reporting(report: Report) -> None:
    rows = [_measure(size) for size in SIZES]
    report.table(
        f"Simulated agents of 8 GPUs, a tenth of them with a replica, reporting for {SECONDS} s",
        ("Agents", "Cores", "µs per report", "Proxy's MiB", "Alarms"),
        rows,
    )
    (_, _, few, *_), *_, (size, cores, many, *_) = rows
    report.at_most(f"{size:,} agents: the proxy's cores", cores, 0.5)
    report.at_most("Their false alarms", sum(row[-1] for row in rows), 0)
    report.at_most(f"The cost of each ÷ that among {SIZES[0]}", many / few, 1.1)


def _measure(size: int) -> tuple[int, float, float, float, int]:
    with Rig() as rig, Hub() as hub:
        cluster, source = rig.cluster(), hub.serve("m.gguf", smol_gguf())
        proxy, pids = cluster.proxy, [cluster.proxy.process.pid]
        program = [sys.executable, "-m", "tests.support.simulated_agents"]
        agents = rig.start("agents", [*program, cluster.agent_port, cluster.token, size])

        def wait_for(kind: str, count: int) -> None:
            def has_come_for_all() -> bool:
                assert agents.process.poll() is None, agents.stderr
                return proxy.stderr.count(f'"{kind}"') >= count

            until(has_come_for_all, 120)

        wait_for("host_joined", size)
        replicas = size // HOSTS_PER_REPLICA
        for index in range(MODELS):
            cluster.add_model(f"m{index}", source, replicas=replicas // MODELS, context=2048)
        wait_for("replica_ready", replicas)
        time.sleep(5)
        before = cpu_seconds(pids)
        time.sleep(SECONDS)
        cores = (cpu_seconds(pids) - before) / SECONDS
        assert [each["state"] for each in cluster.status()["hosts"]] == ["healthy"] * size
        # From the start: the crush of joining must raise none either.
        alarms = [line for line in proxy.log() if line["level"] != "info"]
        for line in alarms[:3]:
            print(line["event"], file=sys.stderr)
        return size, cores, 1e6 * cores / size, resident_mib(pids), len(alarms)
