"""A proxy and an agent with a real model loaded and nothing to do, and the command's start."""

import subprocess
import time
from statistics import median

import psutil

from bench.speed.report import Report, with_range
from bench.speed.rig import MODEL, Rig, cpu_seconds, resident_mib
from tests.support.cluster import OUTRIDER
from tests.support.smol import smol_gguf

SECONDS, STARTS = 60, 21


def at_rest(report: Report) -> None:
    with Rig() as rig:
        cluster = rig.cluster()
        agent = cluster.start_agent("host", environment={"OUTRIDER_GPUS": None})
        (replica,) = cluster.load_model(MODEL, smol_gguf())
        helpers = {each.pid for each in psutil.Process(agent.process.pid).children(recursive=True)}
        groups = {
            "Proxy": [cluster.proxy.process.pid],
            "Agent, with its sensor process": [agent.process.pid, *helpers - {replica["pid"]}],
            "Engine, which is probed every 20 s": [replica["pid"]],
        }
        time.sleep(5)
        before = {name: cpu_seconds(pids) for name, pids in groups.items()}
        time.sleep(SECONDS)
        rows = [
            (name, resident_mib(pids), 100 * (cpu_seconds(pids) - before[name]) / SECONDS)
            for name, pids in groups.items()
        ]
    report.table(f"Idle for {SECONDS} s (real engine)", ("Process", "MiB", "% of a core"), rows)
    for name, mib, percent in rows[:2]:
        report.at_most(f"Idle: {name}, MiB", mib, 100)
        report.at_most(f"Idle: {name}, % of a core", percent, 1)
    starts = [_seconds_for_help() for _ in range(STARTS)]
    print(f"\n`outrider --help` takes {with_range(starts)} s.")
    report.at_most("`outrider --help`, seconds", median(starts), 0.2)


def _seconds_for_help() -> float:
    began = time.monotonic()
    subprocess.run([OUTRIDER, "--help"], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began
