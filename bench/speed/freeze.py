"""A stream's pause when its real engine freezes, and what watching for that costs under load."""

import signal
import statistics
import sys
import time
from collections import Counter

from bench.faults.pauses import engine_gets, pause, two_hosts
from bench.faults.rig import MODEL, STORY, checked_request, load
from bench.speed.report import Report, interleaved, with_range
from bench.speed.rig import Rig
from tests.support.cluster import Cluster, user

ROUNDS, LOAD_SECONDS = 3, 40
_ALARMS = ("replica_stalled", "replica_frozen", "host_frozen", "request_refused")
# Busy for 2 s in every 4, so that the engines' pace keeps changing. It ends by itself.
_HOG = f"""
import time
end = time.time() + {LOAD_SECONDS}
while time.time() < end:
    if time.time() % 4 > 2:
        time.sleep(0.05)
"""


def frozen_engine(report: Report) -> None:
    pauses: dict[int, list[float]] = {signal.SIGSTOP: [], signal.SIGKILL: []}
    for number in interleaved(list(pauses), ROUNDS):
        with two_hosts() as (cluster, _):
            pauses[number].append(pause(cluster, engine_gets(number))[0])
    frozen, killed = pauses.values()
    ratios = [one / other for one, other in zip(frozen, killed, strict=True)]
    report.table(
        "The longest pause in a stream, in seconds, with a second real engine ready",
        ("Engine frozen", "Engine killed, which needs no detection", "Ratio"),
        [(with_range(frozen), with_range(killed), with_range(ratios))],
    )
    report.at_most("Pause when an engine freezes, s", statistics.median(frozen), 1.2)
    _under_load(report)


def _under_load(report: Report) -> None:
    with two_hosts() as (cluster, _), Rig() as rig:
        for _ in range(4):
            rig.start("hog", [sys.executable, "-c", _HOG])
        clients = (_stream, _stream, checked_request, _long_prompt)
        with load(*(lambda n, each=each: each(cluster, n) for each in clients)) as outcomes:
            time.sleep(LOAD_SECONDS)
        log = cluster.proxy.log()
    moves = Counter(line["code"] for line in log if line["event"] == "moving on")
    alarms = sum(line.get("kind") in _ALARMS for line in log)
    answered = outcomes.pop("ok", 0)
    report.table(
        f"Nothing freezes for {LOAD_SECONDS} s: streams, long prompts and four busy processes",
        ("Answers", "Failures", "False alarms", "Needless early moves", "Other moves"),
        [(answered, outcomes.total(), alarms, moves.pop("engine_silent", 0), moves.total())],
    )
    report.at_most("False alarms of a freeze under load", alarms, 0)
    report.at_most("Failed requests under that load", outcomes.total(), 0)


def _stream(cluster: Cluster, number: int, messages: object = STORY, tokens: int = 60) -> None:
    *_, last = cluster.client().chat.completions.create(
        model=MODEL,
        messages=messages,
        max_tokens=tokens,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    assert last.choices[0].finish_reason == "length"


def _long_prompt(cluster: Cluster, number: int) -> None:
    """About 600 tokens that no cache holds. Then it rests, since only streams alone can move."""
    text = f"{number}. " + "The keeper climbed the stairs and lit the lamp. " * 60
    _stream(cluster, number, user(text), tokens=4)
    time.sleep(5)
