"""Runs the tasks on a model's copies, round by round."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

import click

from outrider_cli.admin_client import AdminClient, RefusedError
from outrider_cli.bench import tasks
from outrider_cli.bench.verdict import ROUNDS
from outrider_cli.text import printable
from outrider_protos.errors import OutriderError

Json = dict[str, Any]

# An answer is cut at about this time, but within these lengths.
_ANSWER_SECONDS, _LEAST_TOKENS, _MOST_TOKENS = 5, 64, 160
_WARM_UP_TOKENS = 24


@dataclass
class Trial:
    """One draft, on its copy of the model."""

    draft: str
    copy: str
    where: str | None = None
    # Why it could not be measured.
    problem: str | None = None
    speeds: dict[str, list[float]] = field(default_factory=lambda: {t: [] for t in tasks.TASKS})


def measure(proxy: AdminClient, name: str) -> tuple[Json, list[Trial]]:
    """The proxy's account of the model, and the trials. The first is without speculation."""
    # The proxy removes the copies when this reply is closed, however this process ends.
    with contextlib.closing(proxy.events("POST", "admin", "api", "models", name, "bench")) as reply:
        held = next(reply, None)
        if held is None:
            raise OutriderError("The proxy hung up. Run the command again.")
        _note(f"Measuring {held['model']} on {held['host']} ({held['where']}).")
        if held["in_turn"]:
            _note("There is no room beside it, so its replica gives way until this ends.")
        trials = [Trial(*each) for each in held["copies"].items()]
        affordable = int(_ANSWER_SECONDS * (held["tokens_per_second"] or 0))
        runner = _Runner(proxy, min(max(affordable, _LEAST_TOKENS), _MOST_TOKENS), held["in_turn"])
        for number in range(ROUNDS):
            _note(f"Round {number + 1} of {ROUNDS}")
            # Forwards and backwards by turns, so that a drift in the host's speed favours none.
            for trial in trials[:: -1 if number % 2 else 1]:
                try:
                    runner.run(trial, number)
                except RefusedError as error:
                    if not _exists(proxy, trial.copy):
                        # The proxy has ended the benchmark. Its last line raises the reason.
                        next(reply, None)
                    if trial.draft in ("none", held["draft"]):
                        raise OutriderError(f"With --draft {trial.draft}: {error}") from error
                    trial.problem = str(error)
    return held, trials


class _Runner:
    def __init__(self, proxy: AdminClient, tokens: int, in_turn: bool) -> None:
        self._proxy = proxy
        self._tokens = tokens
        self._in_turn = in_turn
        self._loaded: Trial | None = None
        self._warm: set[str] = set()

    def run(self, trial: Trial, number: int) -> None:
        if trial.problem:
            return
        self._load(trial)
        for task, speeds in trial.speeds.items():
            speeds.append(self._speed(trial, tasks.prompt(task, number), self._tokens))

    def _load(self, trial: Trial) -> None:
        if self._in_turn and self._loaded and self._loaded is not trial:
            self._proxy.call("POST", "models", self._loaded.copy, "unload")
        self._loaded = trial
        *_, model = self._proxy.follow("POST", "models", trial.copy, "start")
        for replica in (each for each in model["replicas"] if each["state"] == "ready"):
            trial.where = replica["where"]
            if replica["id"] not in self._warm:
                # A GPU compiles the kernels for a batch of guesses at their first use.
                self._speed(trial, tasks.prompt("edits", 0), _WARM_UP_TOKENS)
                self._warm.add(replica["id"])

    def _speed(self, trial: Trial, prompt: str, tokens: int) -> float:
        """By the engine's own clock, which leaves out the queue, the prompt and the network."""
        body = {
            "model": trial.copy,
            "messages": [{"role": "user", "content": prompt}],
            "think": False,
            "options": {"temperature": 0, "num_predict": tokens},
        }
        *_, last = self._proxy.events("POST", "api", "chat", body=body)
        if not last.get("done"):
            raise OutriderError("The proxy hung up. Run the command again.")
        if last["eval_count"] < 2:
            raise OutriderError("The model gave an empty answer. Check its chat template.")
        # The first token comes with the prompt, and takes none of the time.
        return float(1e9 * (last["eval_count"] - 1) / last["eval_duration"])


def _exists(proxy: AdminClient, model: str) -> bool:
    try:
        proxy.call("GET", "models", model, "settings")
    except RefusedError as error:
        return error.code != "model_not_found"
    return True


def _note(text: str) -> None:
    click.echo(printable(text), err=True)
