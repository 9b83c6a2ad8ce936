"""A store that the real Ollama made: listed, imported and served, and compared with Ollama."""

import json

import numpy as np
import pytest

from tests.support.babbler import babbler
from tests.support.caches import ollama_model, state_of
from tests.support.cluster import UNSTEADY_SPEED, assert_clear_failure, user
from tests.support.converted import minilm_gguf
from tests.support.model_files import gguf
from tests.support.real_ollama import Ollama

TEXTS = ["The river runs to the sea.", "Привет, WORLD, 你好 🦙!  def f(x):\n\treturn x"]
LONG = " ".join(f"Entry {number} is about rivers and towns." for number in range(80))


@pytest.fixture(scope="module")
def store(shared_cluster):
    return shared_cluster.directory / "ollama"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory, store):
    home = tmp_path_factory.mktemp("ollama")
    babbler(home).rename(home / "tiny.gguf")
    (home / "mmproj.gguf").write_bytes(gguf(architecture="clip", **{"general.type": "projector"}))
    with Ollama(home, store).running() as running:
        running.create("minilm", f"FROM {minilm_gguf()}", "PARAMETER num_thread 1")
        running.create(
            "ann/tiny:v2",
            "FROM ./tiny.gguf",
            "SYSTEM Recite the alphabet.",
            'TEMPLATE "{{ .System }} {{ .Prompt }}"',
            *("PARAMETER temperature 0", "PARAMETER num_predict 3", "PARAMETER num_ctx 256"),
            *("PARAMETER stop <end>", "PARAMETER num_gpu 0"),
        )
        running.create("eye", "FROM ./tiny.gguf", "FROM ./mmproj.gguf")
        running.create("taken", "FROM ./tiny.gguf")
        yield running


@pytest.fixture(scope="module")
def cluster(shared_cluster, ollama, store):
    ollama_model(store, "gpt-oss/20b", model=gguf(architecture="gptoss"))
    tiny = ollama.home.joinpath("tiny.gguf").read_bytes()
    ollama_model(store, "newest/latest", model=tiny.replace(b"attn_q.", b"attn_x."))
    before = state_of(store)
    shared_cluster.start_proxy(*UNSTEADY_SPEED)
    shared_cluster.start_agent("attic")
    shared_cluster.add_model("taken:latest", "ollama:ann/tiny:v2")
    shared_cluster.imported = shared_cluster.run("model", "import", "ollama")
    yield shared_cluster
    assert state_of(store) == before


def test_an_import_carries_names_and_settings_and_lists_the_rest(cluster):
    lines = cluster.imported.stdout.splitlines()
    assert lines[:3] == [
        "ann/tiny:v2: imported",
        "  not carried: its Go template: the GGUF's own is used, unless you give --chat-template",
        "  not carried: the parameter num_gpu 0, which has no counterpart",
    ]
    assert "gpt-oss:20b: skipped. On attic: ollama:gpt-oss:20b is in a layout" in "\n".join(lines)
    assert lines[-2].startswith("taken: skipped. That name is taken")
    assert lines[-1] == "4 imported, 0 already here, 2 skipped."
    settings = cluster.model("ann/tiny:v2")["settings"]
    assert (settings["system"], settings["context"]) == ("Recite the alphabet.", 256)
    assert settings["defaults"] == {"temperature": 0, "max_tokens": 3, "stop": ["<end>"]}
    assert "vision" in cluster.http("/api/show", {"model": "eye:latest"}).json["capabilities"]


def test_a_second_import_changes_nothing(cluster):
    cluster.admin("PATCH", "models", "eye", body={"system": "Mine."})
    before = [each["settings"] for each in cluster.status()["models"]]
    again = json.loads(cluster.run("model", "import", "ollama", "--json").stdout)
    assert sorted(each["result"] for each in again) == ["present"] * 4 + ["skipped"] * 2
    assert [each["settings"] for each in cluster.status()["models"]] == before


def test_the_store_is_listed_and_a_near_miss_is_pointed_at_it(cluster):
    listed = cluster.run("model", "ls", "--available").stdout.splitlines()
    assert ["ollama:minilm:latest", "45", "MiB", "attic", "-"] in [each.split() for each in listed]
    added = cluster.run("model", "add", "small", "mini-lm")
    assert_clear_failure(added, "Did you mean ollama:minilm:latest?")


def test_a_blob_is_served_in_place_and_copied_to_a_host_without_ollama(cluster):
    def ask():
        reply = cluster.http(
            "/v1/chat/completions", {"model": "ann/tiny:v2", "messages": user("a")}
        )
        assert reply.json["usage"]["completion_tokens"] == 3
        return cluster.logged(reply)["host"]

    assert ask() == "attic"
    assert not list(cluster.directory.glob("attic/models/files/*"))
    cellar = cluster.start_agent("cellar", environment={"OLLAMA_MODELS": "/nonexistent"})
    cluster.add_model("moved", "ollama:ann/tiny:v2", on=["cellar"], replicas=1, context=256)
    assert cluster.ready("moved")[0]["host"] == "cellar"
    cellar.stop()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/api/embed", {"input": TEXTS, "model": "MiniLM"}),
        ("/api/embed", {"input": TEXTS, "dimensions": 64}),
        ("/api/embed", {"input": LONG}),
        ("/api/embed", {"input": LONG, "options": {"num_ctx": 64.0}}),
        ("/api/embeddings", {"prompt": TEXTS[0]}),
        ("/v1/embeddings", {"input": TEXTS}),
    ],
    ids=["embed", "dimensions", "truncated", "num_ctx", "legacy", "openai"],
)
def test_embeddings_agree_with_ollamas(cluster, ollama, path, body):
    def vectors(reply):
        listed = reply.get("embeddings") or [x["embedding"] for x in reply.get("data") or [reply]]
        return np.array(listed)

    body = {"model": "minilm"} | body
    theirs, ours = ollama.post(path, body)[1], cluster.http(path, body).json
    distance = np.linalg.norm(vectors(ours) - vectors(theirs), axis=1).max()
    print(f"distance {distance:.5f}")
    assert distance < 0.005
    assert ours.get("prompt_eval_count") == theirs.get("prompt_eval_count")


def test_accents_are_dropped_as_the_model_expects_though_ollama_keeps_them(cluster, ollama):
    """The known difference, which docs/migrating.md warns of."""
    body = {"model": "minilm", "input": ["café", "cafe"]}
    assert np.dot(*cluster.http("/api/embed", body).json["embeddings"]) > 0.999
    assert np.dot(*ollama.post("/api/embed", body)[1]["embeddings"]) < 0.5


@pytest.mark.parametrize(
    ("path", "body"),
    [("/api/embed", {"input": LONG, "truncate": False}), ("/api/embeddings", {"prompt": LONG})],
)
def test_a_text_that_ollama_refuses_as_too_long_is_refused(cluster, ollama, path, body):
    body = body | {"model": "minilm"}
    assert "context length" in ollama.post(path, body)[1]["error"]
    assert "context length" in cluster.http(path, body).error


def test_openais_route_refuses_a_long_text_though_ollama_cuts_it(cluster, ollama):
    """The other known difference."""
    body = {"model": "minilm", "input": LONG}
    assert ollama.post("/v1/embeddings", body)[1]["usage"]["prompt_tokens"] == 512
    assert cluster.http("/v1/embeddings", body).error["code"] == "context_length_exceeded"


def test_a_blob_that_only_the_engine_finds_fault_with_says_what_to_use(cluster):
    message = cluster.http("/api/generate", {"model": "newest", "prompt": "a"}).error
    assert "attn_q.weight" in message
    assert "Use the same model from a GGUF repository" in message
