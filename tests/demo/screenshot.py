"""`python -m tests.demo.screenshot`: the picture of the admin page that the README shows."""

import time
from pathlib import Path

import click

from tests.demo.__main__ import MODELS, SPANNING, can_pool, quiet_cluster, start, story
from tests.demo.fleet import HOSTS, POOL_HOSTS
from tests.demo.traffic import light_traffic
from tests.support.browser import Visit, chromium
from tests.support.cluster import until

# Between two faults, so that the charts have something to show. With more, the picture would catch
# the test of the frozen card, a minute after it froze.
_PAUSE_SECONDS = 8


@click.command()
@click.argument("file", type=click.Path(path_type=Path), default="docs/admin-page.png")
def screenshot(file):
    """Run the demo's fleet until a card has frozen and another overheated, and save the page."""
    with quiet_cluster() as cluster:
        pooled = POOL_HOSTS if can_pool() else ()
        models = (SPANNING if pooled else {}) | MODELS
        fleet = start(cluster, HOSTS, models, pooled)
        kept = [name for name, (_, settings) in models.items() if "replicas" in settings]
        for name in kept:
            cluster.ready(name)
        with light_traffic(cluster, kept):
            faults = story(cluster, fleet)
            for outcome in ("replica_replaced", "replica_moved"):
                work(fleet)
                next(faults)
                until(lambda kind=outcome: cluster.events(kind), seconds=180)
            work(fleet)
            with chromium() as browser:
                size = {"width": 1440, "height": 1200}
                page = Visit(browser.new_page(viewport=size)).sign_in(cluster)
                page.screenshot(path=file, animations="disabled")
    click.echo(f"Saved {file}.")


def work(fleet):
    end = time.monotonic() + _PAUSE_SECONDS
    while time.monotonic() < end:
        fleet.follow_traffic()
        time.sleep(0.5)


if __name__ == "__main__":
    screenshot(prog_name="python -m tests.demo.screenshot")
