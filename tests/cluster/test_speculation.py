"""`--draft` through a real proxy, agent and engine."""

import psutil
import pytest

from tests.support import drafting_models
from tests.support.cluster import UNSTEADY_SPEED, assert_clear_failure, user

pytestmark = [pytest.mark.long, pytest.mark.engine]

RECITAL = "The river runs past farms and small towns to the sea. " * 4 + "The river runs"


@pytest.fixture(scope="module")
def cluster(shared_cluster, smol_gguf):
    shared_cluster.start_proxy(*UNSTEADY_SPEED)
    shared_cluster.start_agent("host")
    shared_cluster.load_model("smol", smol_gguf, draft="NGram", slots=1)
    return shared_cluster


def test_a_model_that_speculates_answers_and_counts_every_token(cluster):
    asked = {"model": "smol", "prompt": RECITAL, "max_tokens": 24, "temperature": 0}
    reply = cluster.http("/v1/completions", asked).json
    assert RECITAL.removeprefix("The river runs").startswith(reply["choices"][0]["text"])
    assert reply["usage"]["completion_tokens"] == 24
    assert cluster.model("smol")["settings"]["draft"] == "ngram"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "asked"),
    [
        ("/v1/chat/completions", {"messages": user("Hi"), "logprobs": True}),
        ("/v1/completions", {"prompt": "Hi", "logprobs": 0}),
        ("/v1/responses", {"input": "Hi", "include": ["message.output_text.logprobs"]}),
        ("/api/chat", {"messages": user("Hi"), "logprobs": True}),
        ("/api/generate", {"prompt": "Hi", "logprobs": True}),
    ],
)
def test_logprobs_are_refused_in_every_dialect(cluster, path, asked, stream):
    reply = cluster.http(path, {"model": "smol", "stream": stream, **asked})
    assert reply.status == 400
    assert b"--draft none" in reply.body


def test_an_answer_too_short_for_a_guess_has_true_logprobs(cluster):
    asked = {"model": "smol", "prompt": RECITAL, "max_tokens": 2, "temperature": 0, "logprobs": 2}
    logprobs = cluster.http("/v1/completions", asked).json["choices"][0]["logprobs"]
    assert [each < 0 for each in logprobs["token_logprobs"]] == [True, True]
    assert [len(each) for each in logprobs["top_logprobs"]] == [2, 2]


def test_a_draft_that_cannot_work_is_refused_and_changes_nothing(cluster):
    other = drafting_models.write(cluster.models_dir / "other.gguf")
    before = cluster.model("smol")["settings"]
    for draft, said in {
        "mtp": "no multi-token prediction layers",
        "ngrams": "--draft takes ngram, mtp, none",
        other: "does not have the model's vocabulary",
    }.items():
        assert_clear_failure(cluster.run("model", "set", "smol", "--draft", draft), said)
    assert cluster.model("smol")["settings"] == before


def test_a_draft_model_is_loaded_with_its_model_until_it_is_dropped(cluster):
    large, small = (drafting_models.write(cluster.models_dir / f"{n}.gguf") for n in "ab")
    cluster.load_model("pair", large, draft=str(small), slots=1)
    assert cluster.admin("GET", "models", "pair")["file_roles"] == ["weights", "draft"]
    (replica,) = cluster.ready("pair")
    # The first prompt returns to the slot that the second took.
    for prompt in ("a" * 300, "b" * 10, "a" * 310):
        asked = {"model": "pair", "prompt": prompt, "max_tokens": 1, "grammar": "root ::= [a]"}
        assert cluster.http("/v1/completions", asked).status == 200
    assert str(small) in psutil.Process(replica["pid"]).cmdline()[-1]
    assert (
        cluster.admin("PATCH", "models", "pair", body={"draft": "none"})["settings"]["draft"]
        is None
    )
    assert cluster.admin("GET", "models", "pair")["file_roles"] == ["weights"]
