"""`make demo`: a simulated fleet under light traffic, in which two cards go wrong."""

import contextlib
import io
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click

from tests.demo.fleet import HOSTS, POOL_HOSTS, Place, SimulatedFleet
from tests.demo.traffic import light_traffic
from tests.support.cluster import Cluster

# Shapes of hollow files, and settings. Those with a replica get traffic.
MODELS = {
    "coder-32b": ("qwen2-32b-q4_k_m", {"replicas": 1, "context": 4096, "slots": 2}),
    "chat-12b": ("gemma3-12b-q4_k_m", {"replicas": 1, "context": 8192, "slots": 2}),
    "quick-8b": ("llama3-8b-q4_k_m", {"replicas": 1, "context": 8192, "slots": 2}),
    "large-70b": ("llama-70b-q4_0", {"context": 4096}),
}
# It fits on no single host, and runs across the pool hosts.
SPANNING = {"giant-123b": ("mistral-123b-q4_k_m", {"replicas": 1, "context": 8192, "slots": 1})}
SPARE = "gemma3-27b-q4_k_m"


@click.command()
@click.option("--seconds", type=click.FloatRange(0), default=600, help="How long it runs.")
@click.option("--pause", type=click.FloatRange(0), default=40, help="Seconds between faults.")
@click.option(
    "--hosts",
    type=click.IntRange(1, len(HOSTS)),
    default=len(HOSTS),
    help="How many hosts, with models to match.",
)
def demo(seconds, pause, hosts):
    """Run a real proxy and real agents on simulated GPUs."""
    if sys.platform != "linux" or not shutil.which("cc"):
        raise click.ClickException("Its simulated driver needs Linux, and a C compiler as `cc`.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    say("Starting a SIMULATED fleet. Its GPUs and engines are stand-ins; its speeds are made up.")
    with contextlib.suppress(KeyboardInterrupt), quiet_cluster() as cluster:
        pooled = POOL_HOSTS if hosts == len(HOSTS) and can_pool() else ()
        models = (SPANNING if pooled else {}) | first(hosts, MODELS)
        fleet = start(cluster, first(hosts, HOSTS), models, pooled)
        code = cluster.admin("POST", "sign-in", "codes")["code"]
        say(f"Open the admin page:\n\n  {cluster.url}/admin#code={code}\n")
        access = f"--url {cluster.url} --data-dir {cluster.data_dir}"
        say(f"Or watch it in a terminal:\n\n  {cluster.program} status --watch {access}\n")
        say(f"A source to try under Add model:\n\n  {fleet.file(SPARE)}\n")
        say(f"It ends after {seconds:g} s, or on Ctrl-C.\n")
        with light_traffic(cluster, [name for name, (_, s) in models.items() if "replicas" in s]):
            run(cluster, fleet, seconds, pause)
    say("The simulated fleet has stopped, and its files are gone.")


@contextlib.contextmanager
def quiet_cluster():
    with tempfile.TemporaryDirectory(prefix="outrider-demo-") as directory:
        cluster = Cluster(Path(directory))
        try:
            yield cluster
        finally:
            # It prints every daemon's log, for a test that has failed.
            with contextlib.redirect_stdout(io.StringIO()):
                cluster.__exit__()


def first(count, named):
    return dict(list(named.items())[:count])


def can_pool():
    refused = subprocess.run(
        ["sh", "-c", "unshare -rn true"], capture_output=True, check=False
    ).returncode
    if refused:
        say("No model will span hosts, as this system allows no user namespaces.")
    return not refused


def start(cluster, hosts, models, pooled):
    cluster.start_proxy()
    fleet = SimulatedFleet(cluster, hosts, "--probe-seconds", 4, pooled=pooled)
    if office := fleet.hosts.get("simulated-office"):
        # A desktop session, which shows as "other programs".
        office.gpus.hold(0, 2300)
    for name, (shape, settings) in models.items():
        cluster.add_model(name, fleet.file(shape), **settings)
    return fleet


def run(cluster, fleet, seconds, pause):
    began, acts = time.monotonic(), story(cluster, fleet)
    due = began + pause
    while (now := time.monotonic()) < began + seconds:
        fleet.follow_traffic()
        if now >= due and (told := next(acts, None)):
            say(f"{time.strftime('%H:%M:%S')}  Simulated: {told}")
            due = now + pause
        time.sleep(0.5)


def story(cluster, fleet):
    frozen = yield from victim(cluster, "coder-32b")
    fleet.freeze(frozen)
    yield f"GPU {frozen.card} of {frozen.host} freezes."
    hot = yield from victim(cluster, "chat-12b", spared=frozen)
    fleet.overheat(hot, tokens_per_second=9)
    yield f"that card stays frozen, and GPU {hot.card} of {hot.host} overheats and slows down."
    yield "nothing more goes wrong. Try to drain a host, or to add a model."
    fleet.mend(hot)
    yield "the hot card has cooled down. Lift its quarantine to test it. The other stays frozen."


def victim(cluster, model, spared=None):
    """The card under this model; or under another, since a visitor may have unloaded it."""
    while True:
        models = sorted(cluster.status()["models"], key=lambda each: each["name"] != model)
        for replica in (each for found in models for each in found["replicas"]):
            places = [Place(replica["host"], card) for card in replica["devices"]]
            if replica["state"] == "ready" and places and spared not in places:
                return places[0]
        yield None


def say(text):
    print(text, flush=True)


if __name__ == "__main__":
    demo(prog_name="python -m tests.demo")
