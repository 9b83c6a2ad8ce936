"""Variants and fallbacks name other models, and no change leaves such a name dangling."""

import asyncio
import copy

import pytest
from msgspec import structs

from outrider_protos.errors import OutriderError
from outrider_proxy.catalog import copies
from outrider_proxy.catalog.ollama_import import import_model, shared_context
from outrider_proxy.catalog.validation import parse_settings
from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.available import Recipe
from outrider_proxy.fleet.models import Manifest, ModelFile, ModelSettings, ModelSpec
from outrider_proxy.fleet.sampling import Defaults
from outrider_proxy.store.journal import Journal
from outrider_proxy.store.sqlite import SqliteStore
from outrider_proxy.store.state import State
from tests.proxy.catalog.test_catalog import HEADER, catalog, state  # noqa: F401

BASE = ModelSettings("a", context=512, system="Base.", defaults=Defaults(top_k=1, seed=1))
VARIANT = ModelSettings("model:base", defaults=Defaults(top_k=2))


@pytest.fixture
async def stocked(catalog):  # noqa: F811
    await catalog.add("base", structs.replace(BASE, aliases=("nick",)))
    await catalog.add("variant", VARIANT)
    await catalog.add("vectors", ModelSettings("e", pooling="mean"))
    await catalog.add("big", ModelSettings("b", fallback="variant"))
    return catalog


async def test_a_variant_follows_its_base_and_is_never_scheduled(stocked, tmp_path):
    await stocked.change("base", {"context": 1024, "system": "New."})
    variant = stocked.get("variant")
    assert (variant.context, variant.settings.system) == (1024, "New.")
    assert variant.settings.defaults == Defaults(top_k=2, seed=1)
    alone = (await stocked.change("variant", {"inherit": False})).settings
    assert (alone.system, alone.defaults) == (None, Defaults(top_k=2))

    store = SqliteStore(tmp_path / "state.db")
    reopened = State(Journal(store), await store.load())
    await store.close()
    assert reopened.models_and_variants == stocked.models
    assert "variant" not in reopened.models


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("variant", {"context": 256, "replicas": 1}, "cannot have --context, --replicas"),
        ("variant", {"adapters": ["a"], "engine_args": ["-t 1"]}, r"--adapter, --engine-arg\."),
        ("variant", {"projector": "p"}, "cannot have --projector"),
        ("variant", {"source": "model:bose"}, "no model 'bose'.*such as base"),
        ("variant", {"source": "model:nick"}, "own name, base"),
        ("variant", {"source": "model:Base:latest"}, "own name, base"),
        ("variant", {"source": "model:variant"}, "is a variant itself"),
        ("big", {"source": "model:variant"}, "is a variant itself. Give model:base"),
        ("big", {"fallback": "base:latest"}, "own name, base"),
        ("base", {"source": "model:big", "context": None}, "base is the base of variant"),
        ("big", {"fallback": "gone"}, "no model 'gone'"),
        ("big", {"fallback": "big"}, "big -> big"),
        ("base", {"fallback": "big"}, "base -> big -> variant"),
        ("variant", {"fallback": "base"}, "same engines"),
        ("big", {"fallback": "vectors"}, "vectors generates no text"),
        ("vectors", {"fallback": "big"}, "vectors generates no text"),
    ],
)
async def test_a_broken_reference_is_refused_and_changes_nothing(stocked, name, changes, message):
    before = dict(stocked.models)
    with pytest.raises(ApiError, match=message):
        await stocked.change(name, changes)
    assert stocked.models == before


async def test_neither_a_base_nor_a_fallback_is_removed_from_under_its_users(stocked):
    with pytest.raises(ApiError, match="base is the base of variant"):
        await stocked.remove("base")
    with pytest.raises(ApiError, match="variant is the fallback of big"):
        await stocked.remove("variant", hand_over=True)
    assert len(stocked.models) == 4


async def test_a_variant_can_get_files_of_its_own_and_give_them_up(stocked):
    assert (await stocked.change("variant", {"source": "c"})).manifest.source == "c"
    assert (await stocked.change("variant", {"source": "model:base"})).manifest.source == "a"


async def test_a_file_may_list_a_variant_first_and_must_keep_its_base(catalog):  # noqa: F811
    await catalog.rewrite({"variant": VARIANT, "base": BASE}, [])
    assert catalog.get("variant").context == 512
    with pytest.raises(OutriderError, match=r"models\.base: base is the base of variant"):
        await catalog.rewrite({"variant": VARIANT}, ["base"])
    await catalog.rewrite({}, ["base", "variant"])
    assert not catalog.models


async def test_variants_that_no_file_declares_outlive_a_base_that_leaves_its_file(stocked):
    await stocked.add("other", parse_settings({"source": "model:base", "system": "Other."}))
    before = {name: stocked.get(name) for name in ("variant", "other")}
    await stocked.rewrite({}, ["base"])
    assert [stocked.get(name).base for name in before] == [None, "variant"]
    for name, was in before.items():
        now = stocked.get(name)
        assert (now.manifest, now.context) == (was.manifest, 512)
        assert (now.settings.system, now.settings.defaults) == (
            was.settings.system,
            was.settings.defaults,
        )


async def test_copies_keep_their_weights_when_a_pull_brings_their_base_others(stocked):
    old = await stocked.change("base", {"replicas": 1})
    for name in ("backup", "spare"):
        await stocked.put(copies.copy(old, name, old.settings, None))
    manifest = Manifest("a", files=(ModelFile("blob", "/blob", 1, "new"),))
    await stocked.pin(structs.replace(old, manifest=manifest, files_id="new"), old)
    files = [stocked.get(name).files_id for name in ("base", "variant", "backup", "spare")]
    assert files == ["new", "new", old.files_id, old.files_id]
    backup = stocked.get("backup").settings
    assert (backup.system, backup.replicas, stocked.get("spare").base) == ("Base.", 0, "backup")


async def test_two_proxies_that_finish_one_pull_together_both_succeed(catalog):  # noqa: F811
    other = copy.copy(catalog)
    other._editing = asyncio.Lock()
    pulls = [await catalog.resolved(ModelSpec("new", BASE, created)) for created in (1, 2)]
    await asyncio.gather(catalog.pin(pulls[0], None), other.pin(pulls[1], None))
    assert catalog.get("new").created == 1


async def test_the_context_that_was_chosen_is_not_reported_as_lost(stocked):
    await stocked.change("base", {"context": None})
    variant = structs.replace(stocked.get("variant"), chosen_context=256)
    assert [len(shared_context(variant, asked)) for asked in (256, 128)] == [0, 1]


async def test_ollama_models_that_share_a_blob_import_as_variants(catalog):  # noqa: F811
    recipes = {
        "ollama:mario": Recipe(system="Mario.", parameters='{"top_k": 1}'),
        "ollama:plain": Recipe(),
        "ollama:long": Recipe(parameters='{"num_ctx": 8192}'),
    }

    async def inspect(settings, host):
        manifest = Manifest(settings.source, files=(ModelFile("blob", "/blob", 1, "abc"),))
        return manifest, HEADER, recipes[settings.source]

    catalog.inspector.inspect = inspect
    bases = [(await import_model(catalog, source, None)).base for source in recipes]
    assert bases == [None, "mario", None]
    plain = catalog.get("plain").settings
    assert (plain.system, plain.defaults) == (None, Defaults())
    assert {(await import_model(catalog, each, None)).result for each in recipes} == {"present"}


async def test_an_adapter_keeps_its_hidden_password_when_another_is_added(catalog):  # noqa: F811
    whole, shown = "https://ann:secret@a.invalid/a.gguf?token=1", "https://a.invalid/a.gguf"
    await catalog.add("tuned", ModelSettings("a", adapters=(whole,)))

    def after(*adapters):
        return catalog.with_changes("tuned", {"adapters": adapters}).settings.adapters

    assert after(shown, "/b.gguf") == (whole, "/b.gguf")
    assert after(f"{shown}?token=2") == (f"{shown}?token=2",)
    assert after(shown) == (shown,)
