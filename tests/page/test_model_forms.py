"""The page's forms for models, over a real proxy and agents with simulated cards."""

import re

import pytest
from playwright.sync_api import expect

from outrider_cli.commands import key, model
from outrider_protos.engine_flags import ENGINE_KINDS
from outrider_proxy.fleet.models import ModelSettings
from outrider_proxy.fleet.sampling import Defaults
from tests.demo.fleet import SimulatedFleet
from tests.support.cluster import assert_clear_failure, until
from tests.support.gpu.hosts import RTX_3090
from tests.support.page_forms import MARKUP, assert_fits, expect_refusal, field, fill, sent

SHAPE = "llama3-8b-q4_k_m"


@pytest.fixture(scope="module")
def source(shared_cluster):
    shared_cluster.start_proxy()
    return SimulatedFleet(shared_cluster, {"attic": [RTX_3090], "garage": [RTX_3090]}).file(SHAPE)


@pytest.fixture
def cluster(shared_cluster, source):
    """Emptied before a test: afterwards, its tab would still be asking about the models."""
    for each in sorted(shared_cluster.status()["models"], key=lambda each: not each["base"]):
        shared_cluster.admin("DELETE", "models", each["name"])
    return shared_cluster


def open_settings(visit, cluster, name):
    visit.sign_in(cluster)
    visit.press(name)
    visit.press("Settings")


def names_in(visit):
    form = visit.dialog.locator("form")
    return set(form.evaluate("form => [...form.elements].map((each) => each.name)"))


def test_every_option_of_the_model_and_key_commands_has_a_field(visit, cluster):
    def options(*commands):
        of_any_command = {each.name for each in key.rm.params} - {"name"}
        return {each.name for command in commands for each in command.params} - of_any_command

    page = visit.sign_in(cluster)
    visit.press("Add model")
    fields = names_in(visit)
    for option in model.add.params:
        if choices := getattr(option.type, "choices", ENGINE_KINDS * (option.name == "engine")):
            values = field(visit, option.name).evaluate("it => [...it.options].map(o => o.value)")
            assert set(choices) <= set(values)
    fill(visit, {"source": "model:base"})
    expect(field(visit, "inherit")).to_be_visible()
    wanted = options(model.add, model.change) | set(ModelSettings.__struct_fields__)
    wanted = wanted - {"defaults"} | {f"defaults.{name}" for name in Defaults.__struct_fields__}
    assert wanted - fields - names_in(visit) == set(), "Add these to forms/model-fields.js"

    page.reload()
    visit.press("API keys")
    visit.press("New key")
    wanted = {
        {"model": "models", "all_models": "models"}.get(o, o) for o in options(key.add, key.change)
    }
    assert wanted - names_in(visit) == set(), "Add these to forms/key-fields.js"


def test_a_mistake_is_said_beside_its_field_and_by_the_command(visit, cluster, source):
    visit.expect_errors("status of 400")
    visit.sign_in(cluster)
    visit.press("Add model")
    visit.press("Add")
    expect_refusal(visit, "source", "Say where the model comes from.")
    for name, value, words in [
        ("on", "garage, atic", "No host is named 'atic'. Did you mean attic?"),
        ("slots", 300, "“Slots” takes a whole number from 1 up to 256."),
        ("defaults.top_p", "0,9", "“top_p” takes a number from 0 up to 1."),
        ("defaults.chat_template_kwargs", "{", "Write it as JSON"),
    ]:
        fill(visit, {"source": source, name: value})
        field(visit, name).evaluate("it => it.closest('details')?.removeAttribute('open')")
        visit.press("Add")
        expect_refusal(visit, name, words)
        fill(visit, {name: ""})
        expect(visit.dialog.get_by_role("alert")).to_have_count(0)

    add = ("model", "add", "m", source)
    assert_clear_failure(cluster.run(*add, "--on", "atic"), "Did you mean attic?")
    assert_clear_failure(cluster.run(*add, "--slots", 300), "--slots takes a whole number")
    assert cluster.status()["models"] == []
    cluster.add_model("m", source)
    assert_clear_failure(cluster.run("model", "set", "m", "--on", "atic"), "Did you mean attic?")


def test_the_name_that_is_suggested_is_the_repositorys_or_the_files(visit, cluster):
    visit.sign_in(cluster)
    visit.press("Add model")
    for source, name in {
        "https://huggingface.co/Qwen/Qwen3-8B-GGUF/tree/main": "qwen3-8b-gguf",
        "https://huggingface.co/a/b/blob/main/Big-00001-of-00003.gguf?download=true": "big",
        "owner/repo@v2:Q4_K_M": "repo:q4_k_m",
        "ollama:llama3:latest": "llama3",
    }.items():
        fill(visit, {"source": source})
        expect(field(visit, "name")).to_have_attribute("placeholder", name)


def test_a_change_shows_its_plan_and_a_double_click_does_not_save_it(slow_visit, cluster, source):
    visit = slow_visit
    cluster.load_model("coder", source, on=["attic"], context=4096, defaults={"seed": 2**60 + 1})
    open_settings(visit, cluster, "coder")
    saves = sent(visit, "PATCH", "models/coder")
    fill(visit, {"on": "garage", "context": "8k", "aliases": "gpt-4, fast"})
    visit.press_twice("Preview change", gap_ms=400)
    expect(visit.dialog.get_by_role("heading", name="garage, RTX 3090")).to_be_visible()
    expect(visit.dialog).to_contain_text("Only on hostsattic → garage")
    expect(visit.dialog).to_contain_text("Saving replaces 1 running replica.")
    assert not saves

    fill(visit, {"defaults.temperature": 0.5})
    expect(visit.button("Save")).to_have_count(0)
    cluster.admin("PATCH", "models", "coder", body={"priority": 3, "defaults.top_k": 7})
    visit.press("Preview change")
    visit.press_twice("Save")
    expect(visit.dialog).to_contain_text("Aliasesgpt-4, fast")
    settings = cluster.model("coder")["settings"]
    assert (len(saves), settings["context"], settings["priority"]) == (1, 8192, 3)
    assert settings["defaults"] == {"temperature": 0.5, "top_k": 7, "seed": 2**60 + 1}
    until(lambda: [each["host"] for each in cluster.replicas("coder")] == ["garage"])

    (replica,) = cluster.ready("coder")
    visit.press("Settings")
    fill(visit, {"aliases": ""})
    visit.press("Preview change")
    expect(visit.dialog).to_contain_text("It goes on running on garage, with no restart.")
    expect(visit.dialog).to_contain_text("The size in the list of models is that of the download")
    visit.press("Save")
    expect(visit.button("Settings")).to_be_visible()
    assert [each["id"] for each in cluster.replicas("coder")] == [replica["id"]]


def test_the_preview_says_what_saving_starts_and_unloads(visit, cluster, source):
    cluster.load_model("coder", source, context=4096)
    open_settings(visit, cluster, "coder")

    def preview(typed, words):
        fill(visit, typed)
        visit.press("Preview change")
        expect(visit.dialog.locator(".preview")).to_contain_text(words)

    def save(replicas):
        visit.press("Save")
        until(lambda: [each["state"] for each in cluster.replicas("coder")] == ["ready"] * replicas)
        visit.page.reload()
        visit.press("coder")
        visit.press("Settings")

    preview({"min_speed": 90000, "slots": 1}, "nothing can start in place of its 1 running replica")
    preview({"min_speed": "", "slots": "", "replicas": 2}, "Saving starts 1 replica")
    save(2)
    preview({"replicas": 1}, "Saving unloads 1 of its 2 replicas")
    save(1)
    preview({"replicas": 0}, "1 replica will unload when idle")
    preview({"context": "8k"}, "Saving unloads 1 running replica")
    save(0)


def test_each_kind_of_setting_is_stored_as_typed_and_can_be_emptied(visit, cluster, source):
    cluster.add_model("m", source)
    plain = cluster.model("m")["settings"]
    template = "{% for m in messages %}\n  {{ m.content }}{% endfor %}"
    typed = {
        "system": f" Be {MARKUP}\n", "gpu_only": True, "kv_type": "q8_0", "idle_seconds": "1,200",
        "engine_args": "-b 640\n-ub 320", "defaults.stop": "\\n\\n\n User:",
        "defaults.chat_template_kwargs": '{"think": false}', "draft": "ngram",
    }  # fmt: skip
    open_settings(visit, cluster, "m")
    fill(visit, typed)
    file = {"name": "chat.jinja", "mimeType": "text/plain", "buffer": template.encode()}
    visit.dialog.locator("[type=file]").set_input_files(file)
    expect(field(visit, "chat_template")).to_have_value(template)
    visit.press("Preview change")
    visit.press("Save")
    visit.press("Settings")
    assert cluster.model("m")["settings"] == plain | {
        "system": typed["system"], "gpu_only": True, "kv_type": "q8_0", "idle_seconds": 1200,
        "engine_args": ["--batch-size 640", "--ubatch-size 320"], "chat_template": template,
        "defaults": {"stop": ["\n\n", " User:"], "chat_template_kwargs": {"think": False}},
        "draft": "ngram",
    }  # fmt: skip

    expect(field(visit, "defaults.stop")).to_have_value(typed["defaults.stop"])
    fill(
        visit, dict.fromkeys([*typed, "chat_template"], "") | {"gpu_only": False, "kv_type": "f16"}
    )
    visit.press("Preview change")
    visit.press("Save")
    until(lambda: cluster.model("m")["settings"] == plain)


def test_a_plan_that_comes_after_a_further_edit_is_not_shown(visit, cluster, source):
    cluster.add_model("m", source)
    open_settings(visit, cluster, "m")
    held = []
    visit.page.route("**/preview", lambda route: held.append(route))
    fill(visit, {"slots": 2})
    with visit.page.expect_request("**/preview"):
        visit.press("Preview change")
    fill(visit, {"slots": 3})
    held[0].continue_()
    expect(visit.button("Preview change")).to_have_attribute("aria-disabled", "false")
    expect(visit.dialog.locator(".preview")).to_be_empty()

    visit.page.keyboard.press("Escape")
    visit.press("Cancel", visit.question)
    expect(field(visit, "slots")).to_have_value("3")


def test_a_variant_is_added_once_and_shows_what_it_inherits(slow_visit, cluster, source):
    visit = slow_visit
    cluster.add_model(MARKUP, source, defaults={"temperature": 0.25})
    visit.sign_in(cluster)
    additions = sent(visit, "POST", "models")
    visit.press(MARKUP)
    visit.press("Add variant")
    expect(field(visit, "name")).to_be_focused()
    expect(field(visit, "slots")).to_have_count(0)
    fill(visit, {"name": "poet", "system": "Rhyme."})
    visit.press_twice("Add")
    visit.press("poet")
    expect(visit.dialog).to_contain_text(f"Variant of{MARKUP}")
    assert (len(additions), cluster.model("poet")["settings"]["system"]) == (1, "Rhyme.")
    visit.press("Settings")
    expect(field(visit, "defaults.temperature")).to_have_attribute("placeholder", "0.25")

    visit.press("Cancel")
    visit.press(MARKUP, visit.dialog)
    visit.press("Remove")
    expect(visit.toast).to_contain_text(f"{MARKUP} was not removed. It is the base of poet.")
    expect(visit.page.locator("img[onerror]")).to_have_count(0)


def test_a_model_is_loaded_until_idle_with_its_settings_left_alone(slow_visit, cluster, source):
    visit = slow_visit
    cluster.add_model("m", source)
    visit.sign_in(cluster)
    visit.press("m")
    visit.press_twice("Load until idle")
    expect(visit.toast).to_contain_text("Loaded m.")
    assert visit.posted == ["models/m/start"]
    assert (len(cluster.ready("m")), cluster.model("m")["settings"]["replicas"]) == (1, 0)


def test_removing_a_model_asks_and_names_the_keys_limited_to_it(slow_visit, cluster, source):
    visit = slow_visit
    # The drawer may ask about the model while the reply to its removal is on its way.
    visit.expect_errors("status of 404")
    cluster.add_model("a", source, aliases=["first"])
    cluster.add_model("b", source, fallback="a")
    for name, models in {"ann": ["first"], "bob": ["a", "b"], "eve": None}.items():
        cluster.admin("POST", "keys", body={"name": name, "models": models})
    visit.sign_in(cluster)
    visit.press("a")
    visit.press("Remove")
    expect(visit.toast).to_contain_text("a was not removed. It is the fallback of b.")
    cluster.admin("PATCH", "models", "b", body={"fallback": None})
    visit.page.reload()
    visit.press("a")
    visit.press_twice("Remove", gap_ms=400)
    expect(visit.question).to_contain_text("The key ann may use only this model")
    expect(visit.question).to_contain_text("The key bob will lose this model")
    assert cluster.model("a")
    visit.confirm()
    expect(visit.model("a")).to_have_count(0)
    expect(visit.page.locator("#models:focus, main:focus")).to_be_attached()
    visit.press("API keys")
    expect(visit.dialog.get_by_role("listitem", name="ann")).to_contain_text("its models are gone")
    expect(visit.dialog.get_by_role("listitem", name="bob")).to_contain_text("only a (removed), b")

    visit.press("Change bob")
    fill(visit, {"priority": 2})
    visit.press("Save")
    expect(visit.dialog.get_by_role("listitem", name="bob")).to_contain_text("priority 2")
    assert re.search("key bob .* can call no model", cluster.run("model", "rm", "b").stderr)


def test_the_settings_work_by_keyboard_on_a_phone(visit, cluster, source):
    name = "long-name" * 12
    cluster.add_model(name, source)
    visit.page.set_viewport_size({"width": 320, "height": 640})
    open_settings(visit, cluster, name)
    expect(field(visit, "context")).to_be_focused()
    visit.page.keyboard.type("2k\n")
    expect(visit.button("Save")).to_be_in_viewport()
    expect(visit.dialog.get_by_role("heading", name="If you save")).to_be_in_viewport()
    visit.dialog.locator("details").evaluate_all("all => all.forEach((it) => (it.open = true))")
    assert_fits(visit)
    visit.press("Save")
    expect(visit.button("Settings")).to_be_visible()
    assert_fits(visit)
    assert cluster.model(name)["context"] == 2048
