"""Downloads, disks and the hosts' own models on the page, over a real agent and a stand-in hub."""

import pytest
from playwright.sync_api import expect

from tests.support.babbler import babbler
from tests.support.caches import ollama_model
from tests.support.cluster import UNSTEADY_SPEED, until
from tests.support.hub import Hub
from tests.support.model_files import MIB
from tests.support.page_forms import MARKUP, assert_fits, field, fill, sent
from tests.support.vllm_stand_in import StandInServer


@pytest.fixture(scope="module")
def hub():
    with Hub() as running:
        yield running


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return babbler(tmp_path_factory.mktemp("weights")).read_bytes()


@pytest.fixture(scope="module")
def cluster(shared_cluster, hub, weights):
    store, config = shared_cluster.directory / "ollama", shared_cluster.directory / "outrider.toml"
    ollama_model(store, "tiny/1b", model=weights, system=b"Recite.")
    config.write_text('[models.filed]\nsource = "attached:counter"\n')
    shared_cluster.environment |= {"HF_ENDPOINT": hub.url, "OLLAMA_MODELS": str(store)}
    with StandInServer() as server:
        server.models = ["counter", MARKUP]
        shared_cluster.start_proxy(*UNSTEADY_SPEED, "--config", config)
        shared_cluster.start_agent("attic", "--attach", server.url)
        yield shared_cluster


def test_a_download_shows_its_progress_and_its_files_are_pruned(slow_visit, cluster, hub, weights):
    visit = slow_visit
    hub.publish("ann/big", {"big.gguf": weights.ljust(32 * MIB, b"\0")})
    cluster.add_model("big", "ann/big")
    hold = hub.hold(16 * MIB)
    visit.sign_in(cluster)
    pulls = sent(visit, "POST", "models/big/pull")
    visit.press("big")
    visit.press_twice("Download")
    expect(visit.dialog.locator(".pull")).to_contain_text("% of 32 MiB")
    visit.press("Close")
    visit.press("big")
    expect(visit.dialog.locator(".pull")).to_contain_text("Downloading · attic")
    assert len(pulls) == 1
    visit.press("Stop")
    expect(visit.dialog.locator(".pull")).to_be_empty()
    hold.release()
    visit.press("Download")
    expect(visit.toast).to_contain_text("big is on attic.")
    assert cluster.replicas("big") == []

    visit.press("Close")
    visit.press("Disk")
    expect(visit.dialog).to_contain_text("used by big")
    cluster.admin("DELETE", "models", "big")
    visit.press("Close")
    visit.press("Disk")
    prunes = sent(visit, "POST", "disk/prune")
    visit.press_twice("Prune")
    expect(visit.question).to_contain_text("No model uses 1 file (32 MiB).")
    assert not prunes
    visit.confirm()
    expect(visit.toast).to_contain_text("Deleted 1 file (32 MiB).")
    assert cluster.admin("GET", "disk")["hosts"][0]["used"] < MIB


def test_a_small_file_is_not_shown_as_empty(visit, cluster):
    shown = visit.sign_in(cluster).evaluate("""async () => {
      const main = document.querySelector("script[type=module]").src;
      const { bytes } = await import(new URL("lib/format.js", main));
      return [0, 846, 300_000, 2 ** 20].map((each) => bytes(each));
    }""")
    assert shown == ["0 MiB", "1 KiB", "293 KiB", "1 MiB"]


def test_a_failed_download_says_why_and_an_update_takes_new_files(visit, cluster, hub, weights):
    hub.publish("ann/moving", {"m.gguf": weights + b"1" * 32})
    cluster.add_model("moving", "ann/moving")
    before = cluster.model("moving")["files"]
    visit.sign_in(cluster)
    visit.press("moving")
    # A download that fails before its first line of progress is answered with a status.
    visit.expect_errors("status of 502")
    hub.fail(404)
    visit.press("Download")
    expect(visit.dialog.get_by_role("alert")).to_contain_text("moving was not downloaded.")
    hub.publish("ann/moving", {"m.gguf": weights + b"2" * 32})
    visit.press_twice("Update")
    expect(visit.question).to_contain_text("Update moving?")
    assert visit.posted == ["models/moving/pull"]
    visit.confirm()
    until(lambda: cluster.model("moving")["files"] != before)


def test_an_attached_servers_model_is_added_and_ollamas_are_imported(slow_visit, cluster):
    visit = slow_visit
    visit.page.set_viewport_size({"width": 320, "height": 640})
    visit.sign_in(cluster)
    visit.press("Add model")
    visit.press("Choose from what the hosts have")
    visit.press_twice("Import 1 from Ollama")
    expect(visit.dialog).to_contain_text("Imported as tiny:1b.")
    assert cluster.model("tiny:1b")["settings"]["system"] == "Recite."
    assert visit.posted == ["import"]
    assert_fits(visit)

    visit.press(f"Add attached:{MARKUP}")
    expect(field(visit, "kv_type")).to_have_count(0)
    fill(visit, {"name": "served"})
    visit.press("Preview plan")
    expect(visit.dialog).to_contain_text("The attached servers that have it serve it")
    visit.press("Add")
    expect(visit.model("served")).to_contain_text("attic")
    assert cluster.model("served")["source"] == f"attached:{MARKUP}"


def test_a_model_of_a_file_says_so_and_has_settings_once_it_is_released(visit, cluster):
    visit.sign_in(cluster)
    visit.press("filed")
    expect(visit.dialog).to_contain_text("outrider.toml")
    expect(visit.button("Settings")).to_have_count(0)
    visit.press("Release")
    visit.confirm()
    expect(visit.button("Settings")).to_be_visible()


def test_one_of_50_hosts_is_pruned_of_its_last_copies_on_a_phone(visit, cluster):
    real = cluster.admin("GET", "disk")["hosts"][0]
    file = {"name": MARKUP * 4, "path": "/x", "size": MIB, "kind": "file", "in_use": False}
    file |= {"models": [], "former_models": [MARKUP], "kept": "It is the last copy."}
    reply = {"hosts": [real | {"name": f"node-{n}", "files": [file]} for n in range(50)]}
    visit.page.route("**/admin/api/disk**", lambda route: route.fulfill(json=reply))
    visit.page.route("**/admin/api/disk/prune", lambda route: route.fulfill(json=reply))
    visit.page.set_viewport_size({"width": 320, "height": 640})
    visit.sign_in(cluster)
    prunes = sent(visit, "POST", "disk/prune")
    visit.press("Disk")
    expect(visit.dialog).to_contain_text("No model uses 50 files (50 MiB).")
    fill(visit, {"host": "node-7", "last_copies": True})
    visit.press("Prune")
    expect(visit.question).to_contain_text("may be lost for good")
    visit.confirm()
    expect(visit.dialog).to_contain_text("Kept. It is the last copy.")
    assert [each.post_data_json for each in prunes] == [{"host": "node-7", "last_copies": True}]
    assert_fits(visit)
