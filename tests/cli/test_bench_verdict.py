"""What `outrider bench` concludes from its speeds."""

import random

import pytest

from outrider_cli.bench.verdict import ROUNDS, choose, compare


def speeds(edits, questions, noise=0.01):
    chance = random.Random(f"{edits} {questions}")
    means = {"edits": edits, "questions": questions}
    return {
        t: [m * chance.lognormvariate(0, noise) for _ in range(ROUNDS)] for t, m in means.items()
    }


def test_noise_alone_is_seldom_called_a_difference():
    chance = random.Random(0)
    runs = [[chance.lognormvariate(3, 0.2) for _ in range(ROUNDS)] for _ in range(4000)]
    verdicts = [compare(*pair).verdict for pair in zip(runs[::2], runs[1::2], strict=True)]
    assert verdicts.count("within noise") > 0.98 * len(verdicts)


def test_a_steady_but_tiny_difference_is_not_claimed():
    assert compare([101] * ROUNDS, [100] * ROUNDS).verdict == "within noise"


@pytest.mark.parametrize(
    ("current", "ngram", "kept", "said"),
    [
        ("none", speeds(100, 50), "ngram", "ngram is faster than none at edits."),
        ("ngram", speeds(50, 30), "none", "none is faster than ngram at questions."),
        ("none", speeds(100, 30), "none", "none is faster at questions, but ngram at edits."),
        ("none", speeds(500, 40, noise=0.3), "none", "could hide a loss at questions"),
        ("none", speeds(60, 50, noise=0.5), "none", "within the noise"),
        ("ngram", speeds(60, 50, noise=0.5), "ngram", "within the noise"),
    ],
)
def test_a_change_is_advised_only_for_a_clear_gain_without_a_loss(current, ngram, kept, said):
    keep, reason = choose(current, {"none": speeds(50, 50), "ngram": ngram})
    assert keep == kept
    assert said in reason
