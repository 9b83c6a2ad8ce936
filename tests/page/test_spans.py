"""A model across two real agents on simulated cards, in the page, the CLI and the metrics."""

import pytest
from playwright.sync_api import expect

from tests.demo.fleet import SimulatedFleet
from tests.support.cluster import until
from tests.support.gpu.hosts import RTX_3090

HOSTS = {"attic": [RTX_3090], "garage": [RTX_3090]}


@pytest.mark.long
def test_every_view_shows_both_parts_also_after_the_proxy_has_restarted(visit, shared_cluster):
    cluster = shared_cluster
    cluster.start_proxy()
    fleet = SimulatedFleet(cluster, HOSTS, pooled=HOSTS)
    for host in fleet.hosts.values():
        host.behave(speed=500)
    until(lambda: all(each["paths"] for each in cluster.status()["hosts"]))
    cluster.load_model("giant", fleet.file("llama-70b-q4_0"), context=4096, slots=1)

    def parts():
        found = (part for each in cluster.replicas("giant", "ready") for part in each["parts"])
        return [(p["host"], p["layers"], p["pid"]) for p in found if p["state"] == "ready"]

    (main, own, _), (remote, layers, _) = before = until(lambda: parts()[1:] and parts())
    assert ({main, remote}, own + layers) == (set(HOSTS), 81)
    cluster.restart_proxy()
    until(lambda: parts() == before)

    visit.sign_in(cluster)
    expect(visit.model("giant")).to_contain_text(f"{remote}RTX 3090, {layers} layers")
    expect(visit.host(remote)).to_contain_text("giant")
    expect(visit.host(remote)).to_contain_text("in the pool")
    visit.press("giant")
    parts_shown = visit.dialog.get_by_role("list", name="Its hosts").get_by_role("listitem")
    expect(parts_shown).to_contain_text([f"{main} holds {own} layers", f"{remote} holds {layers}"])
    expect(visit.dialog).to_contain_text("it spanned hosts, as no one host held it")
    row = next(each for each in cluster.run("status").stdout.split("\n") if "  part " in each)
    assert row.split()[:3] == ["part", "ready", remote]
    key = {"Authorization": f"Bearer {cluster.admin_key}"}
    metrics = cluster.http("/metrics", headers=key).body.decode().split("\n")
    (gauge,) = (each for each in metrics if f'part_host="{remote}"' in each)
    assert gauge.startswith("outrider_replica_part_layers")
    assert gauge.endswith(f" {layers}.0")
    assert f'outrider_pool_path_up{{host="{main}",peer="{remote}"}} 1.0' in metrics
