"""The result of a benchmark, as JSON and for people."""

import shlex
from collections.abc import Sequence
from statistics import geometric_mean

from rich.console import Group, RenderableType

from outrider_cli.bench.measuring import Json, Trial
from outrider_cli.bench.verdict import ROUNDS, choose, compare
from outrider_cli.tables import line, number, table


def summary(held: Json, trials: Sequence[Trial]) -> Json:
    measured = {each.draft: each.speeds for each in trials if not each.problem}
    keep, reason = choose(held["draft"], measured)
    command = shlex.join(["outrider", "model", "set", held["model"], "--draft", keep])
    return {name: held[name] for name in ("model", "host", "where", "draft")} | {
        "rounds": ROUNDS,
        "results": [_result(each, trials[0]) for each in trials],
        "keep": {"draft": keep},
        "reason": reason,
        "command": None if keep == held["draft"] else command,
    }


def _result(trial: Trial, plain: Trial) -> Json:
    tasks = {}
    for task, speeds in () if trial.problem else trial.speeds.items():
        against = None if trial is plain else compare(speeds, plain.speeds[task])
        tasks[task] = {
            "tokens_per_second": round(geometric_mean(speeds), 2),
            "runs": [round(each, 2) for each in speeds],
            "ratio": against and round(against.ratio, 3),
            "interval": against and [round(against.low, 3), round(against.high, 3)],
            "verdict": against and against.verdict,
        }
    return {"draft": trial.draft, "where": trial.where, "problem": trial.problem, "tasks": tasks}


def render(result: Json) -> RenderableType:
    rows = [
        (
            *(each["draft"], each["where"], task, number(found["tokens_per_second"])),
            found["ratio"] and f"{found['ratio']:.2f}",
            found["interval"] and "{:.2f} to {:.2f}".format(*found["interval"]),
            found["verdict"],
        )
        for each in result["results"]
        for task, found in each["tasks"].items()
    ]
    headings = ("DRAFT", "RUNS ON", "TASK", "TOKENS/S", "RATIO", "99% INTERVAL", "VERDICT")
    notes = [
        f"--draft {each['draft']} was not measured. {each['problem']}"
        for each in result["results"]
        if each["problem"]
    ]
    notes.append(result["reason"])
    if result["command"] is None:
        notes.append(f"Keep --draft {result['draft']}, as it is.")
    else:
        notes.append(f"Nothing was changed. To change it, run: {result['command']}")
        if result["draft"] == "none":
            notes.append("With a draft, requests for logprobs are refused.")
    return Group(table(headings, rows), "", *map(line, notes))
