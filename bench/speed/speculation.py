"""Outrider with `--draft ngram`, against its own engine called directly and without a draft."""

import difflib
import math
from dataclasses import dataclass
from statistics import fmean, geometric_mean, median, stdev

import uvloop

from bench.speed import client
from bench.speed.report import Report, interleaved
from bench.speed.rig import MODEL, Rig, Target, as_target
from outrider_cli.bench import tasks
from tests.support.cluster import until
from tests.support.smol import LARGER, smol_gguf

PAIRS, TOKENS = 6, 128
# Student's t for a 95% interval from six pairs.
_T = 2.571
_WARM_UP_TOKENS = 24
_LOAD_SECONDS = 300
# A shorter run of characters may be in both texts by chance.
_LEAST_COPIED = 20

_CODE, _PROSE = tasks.TASKS["edits"]
# The prompts of each task, and its target.
_TASKS = {
    "Code with one change": ([_CODE], 1.8),
    "Prose with one change": ([_PROSE], 1.8),
    "Ordinary questions": (tasks.TASKS["questions"], 0.97),
}


@dataclass(frozen=True)
class Answer:
    text: str
    # From the first token to the last.
    tokens_per_second: float


def against_no_draft(report: Report) -> None:
    with Rig() as rig:
        cluster = rig.cluster()
        # It would probe its idle engine while the other is being timed, on the same cores.
        cluster.start_agent("host", "--threads", 1, "--probe-seconds", 3600)
        cluster.add_model(MODEL, smol_gguf(LARGER), replicas=1, slots=1, context=1024)
        (plain,) = until(lambda: cluster.replicas(MODEL, "ready"), _LOAD_SECONDS)
        bare = Target("Engine", f"http://{rig.twin(plain['pid'])}")
        cluster.admin("PATCH", "models", MODEL, body={"draft": "ngram"})
        until(lambda: plain["id"] not in [r["id"] for r in cluster.replicas(MODEL)], _LOAD_SECONDS)
        until(lambda: cluster.replicas(MODEL, "ready"), _LOAD_SECONDS)
        targets = [bare, as_target(cluster)]
        for target in targets:
            uvloop.run(_ask(target, _CODE, _WARM_UP_TOKENS))
        rows = [_compare(report, targets, name) for name in _TASKS]
    report.table(
        f"Tokens/s of SmolLM2-360M Q8_0 on one core, {PAIRS} pairs (real engine)",
        (
            *("Task", "Copied from the prompt", "Same text", "Bare engine", "--draft ngram"),
            *("Ratio", "95% interval"),
        ),
        rows,
    )


def _compare(report: Report, targets: list[Target], name: str) -> tuple[object, ...]:
    listed, least = _TASKS[name]
    prompts = [listed[pair % len(listed)] for pair in range(PAIRS)]
    answers: dict[str, list[Answer]] = {each.name: [] for each in targets}
    for target in interleaved(targets, PAIRS):
        given = answers[target.name]
        given.append(uvloop.run(_ask(target, prompts[len(given)], TOKENS)))
    bare, ours = answers.values()
    pairs = list(zip(bare, ours, strict=True))
    ratios = [b.tokens_per_second / a.tokens_per_second for a, b in pairs]
    ratio = geometric_mean(ratios)
    margin = math.exp(_T * stdev(map(math.log, ratios)) / math.sqrt(PAIRS))
    report.at_least(f"--draft ngram, {name.lower()}: tokens/s ÷ the bare engine's", ratio, least)
    return (
        name,
        f"{fmean(map(_copied_share, prompts, ours)):.0%}",
        f"{sum(a.text == b.text for a, b in pairs)} of {PAIRS}",
        *(median(each.tokens_per_second for each in side) for side in (bare, ours)),
        ratio,
        f"{ratio / margin:.3f} to {ratio * margin:.3f}",
    )


async def _ask(target: Target, prompt: str, tokens: int) -> Answer:
    body = client.chat(prompt, max_tokens=tokens, temperature=0)
    async with client.session() as http:
        got = await client.stream(http, target, body | {"stream_options": {"include_usage": True}})
    assert got.usage
    # The first token comes with the prompt, and takes none of the time.
    speed = (got.usage["completion_tokens"] - 1) / (got.arrivals[-1] - got.arrivals[0])
    return Answer("".join(got.pieces), speed)


def _copied_share(prompt: str, answer: Answer) -> float:
    runs = difflib.SequenceMatcher(None, prompt, answer.text, autojunk=False).get_matching_blocks()
    return sum(each.size for each in runs if each.size >= _LEAST_COPIED) / len(answer.text)
