"""Runs the guide's commands, in order, in a shell.

The three hosts are three home directories, and `desk` is loopback. The repositories hold
SmolLM2-135M. `engine install` meets simulated cards and stand-in wheels, and the models then run
on the CPU. The hosts share one clone and one pipx, so what installs Outrider runs only once.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import UNSTEADY_SPEED, Cluster, Daemon
from tests.support.gpu.files import write
from tests.support.gpu.nvml import Card, FakeNvidia
from tests.support.hub import Hub
from tests.support.infill_model import with_infill_tokens
from tests.support.package_index import Index
from tests.support.programs import program

pytestmark = [pytest.mark.engine, pytest.mark.long]

ROOT = Path(__file__).parents[2]
CARDS = {
    "desk": [Card("NVIDIA GeForce RTX 3090", 24576)],
    "tesla": [Card("Tesla P40", 24576, compute_capability=(6, 1))],
    "radeon": [],
}
# The stand-in ROCm wheel has a Radeon under WSL2.
ROCM = {"root/dev/dxg": "", "rocm/.info/version": "7.2.4", "rocm/lib/rocblas/library/a.dat": ""}


def steps():
    """Each shell block, with the hosts that its first line names."""
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.S):
        heading, _, script = block.partition("\n")
        yield re.split(", | and ", heading.removeprefix("# On ")), script


def git(directory, *arguments):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    command = [program("git"), *identity, "-c", "commit.gpgsign=false", *arguments]
    return subprocess.check_output(command, cwd=directory, text=True)


class Owner:
    """Types the guide's blocks on its hosts."""

    def __init__(self, cluster, hub):
        self.cluster, self.directory = cluster, cluster.directory
        self.running, self.printed = {}, []
        self.origin, self.clone = self.directory / "origin", self.directory / "clone"
        self._publish_working_tree()
        programs = (self.directory / "bin", Path(sys.executable).parent, os.environ["PATH"])
        options = zip(UNSTEADY_SPEED[::2], UNSTEADY_SPEED[1::2], strict=True)
        self.environment = cluster.environment | {
            "PATH": os.pathsep.join(map(str, programs)),
            "PIPX_HOME": str(self.directory / "pipx"),
            "PIPX_BIN_DIR": str(self.directory / "bin"),
            "PIPX_MAN_DIR": str(self.directory / "man"),
            "PIP_CONSTRAINT": str(ROOT / "constraints.txt"),
            "HF_ENDPOINT": hub.url,
            "OUTRIDER_HOST": "127.0.0.1",
            "OUTRIDER_PORT": "0",
            "OUTRIDER_AGENT_PORT": "0",
            **{f"OUTRIDER_{name[2:].upper().replace('-', '_')}": str(n) for name, n in options},
        }
        del self.environment["XDG_DATA_HOME"]
        self.hardware = {host: self._fit(host) for host in CARDS}

    def _publish_working_tree(self):
        for name in git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").split():
            if (ROOT / name).is_file():
                (self.origin / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, self.origin / name)
        git(self.origin, "init")
        git(self.origin, "add", "--all")
        git(self.origin, "commit", "--message", "installed")
        git(self.directory, "clone", self.origin, self.clone)
        git(self.origin, "commit", "--allow-empty", "--message", "upgraded")

    def _fit(self, host):
        (home := self.directory / host).mkdir()
        environment = FakeNvidia(home, CARDS[host], "580.65").environment | {"HOME": str(home)}
        if host == "radeon":
            write(home, ROCM)
            environment["ROCM_HOME"] = str(home / "rocm")
        return environment

    def follow(self, hosts, script):
        if "pipx " in script:
            # The guide stops Outrider before it upgrades.
            while self.running:
                assert self.running.popitem()[1].stop() == 0
            self._run(script, self.environment)
            return
        for host in hosts:
            environment = self.environment | self.hardware[host]
            if "engine install" in script:
                self._install_engine(host, script, environment)
            elif re.search(r"outrider (up|agent)", script):
                self._start(host, script, environment)
            else:
                self._run(script, environment)

    def _install_engine(self, host, script, environment):
        with Index(self.directory / host / "index").serving() as index:
            index.publish_engine("3001", backend=script.split()[-1])
            index.publish_cuda_runtime()
            own = {k: v for k, v in environment.items() if not k.startswith("PIP_")}
            indexes = dict.fromkeys(("OUTRIDER_INDEX_URL", "PIP_INDEX_URL"), index.url)
            self._run(script, own | indexes | {"PIP_CONFIG_FILE": os.devnull})

    def _start(self, host, script, environment):
        # With `exec`, Ctrl-C reaches the daemon and not its shell.
        shell = ["bash", "-c", f"exec env {self._on_loopback(script)}"]
        daemon = Daemon(f"{host}-{len(self.cluster.daemons)}", self.directory, shell, environment)
        self.cluster.daemons.append(daemon)
        self.running[host] = daemon
        daemon.until(lambda: daemon.log("joined"))
        if "outrider up" in script:
            (self.ports,) = daemon.until(lambda: daemon.log("listening"))
            self.cluster.url = f"http://127.0.0.1:{self.ports['port']}"
            data = self.directory / host / ".local/share/outrider"
            token = (data / "join-token").read_text().strip()
            self.environment |= {"TOKEN": token, "OUTRIDER_URL": self.cluster.url}
            self.cluster.admin_key = (data / "admin-key").read_text().strip()

    def _on_loopback(self, script):
        ports = {"7400": "port", "7401": "agent_port"}
        return re.sub(r"desk:(\d+)", lambda at: f"127.0.0.1:{self.ports[ports[at[1]]]}", script)

    def _run(self, script, environment):
        """Runs a block, and keeps the keys that it puts into variables."""
        kept = self.directory / "variables"
        shell = ["bash", "-eac", f"{self._on_loopback(script)}env | grep _KEY= > {kept} || true"]
        result = subprocess.run(
            shell, cwd=self.clone, env=environment, input="", capture_output=True, text=True
        )
        assert result.returncode == 0, script + result.stdout + result.stderr
        self.printed.append((script, result.stdout))
        self.environment |= dict(line.split("=", 1) for line in kept.read_text().splitlines())

    def saw(self, command):
        """The output of the first block that has this command."""
        return next(output for script, output in self.printed if command in script)

    def models_for(self, variable):
        key = {"Authorization": f"Bearer {self.environment[variable]}"}
        return {each["id"] for each in self.cluster.http("/v1/models", headers=key).json["data"]}


@pytest.mark.timeout(1200)
def test_the_guide_ends_with_three_upgraded_hosts_two_models_and_limited_keys(tmp_path, smol_gguf):
    program("curl")
    coder = with_infill_tokens(smol_gguf, tmp_path / "coder.gguf")
    with Hub() as hub, Cluster(tmp_path) as cluster:
        hub.publish("Qwen/Qwen3-8B-GGUF", {"Qwen3-8B-Q4_K_M.gguf": smol_gguf})
        hub.publish("ggml-org/Qwen2.5-Coder-1.5B-Q8_0-GGUF", {"coder-1.5b-q8_0.gguf": coder})
        owner = Owner(cluster, hub)
        for hosts, script in steps():
            if "state export" in script:
                assert len({each["host"] for each in cluster.ready("qwen", 2)}) == 2
            owner.follow(hosts, script)

        assert "xllamacpp (cu128)" in owner.saw("engine install cuda")
        assert owner.saw("outrider chat").strip()
        assert all(host in owner.saw("outrider status") for host in CARDS)
        assert '"tokens_predicted"' in owner.saw("/infill")
        assert re.search(r"kim +qwen +1 ", owner.saw("outrider usage"))
        assert json.loads((tmp_path / "desk/outrider-backup.json").read_text())

        upgraded = git(owner.origin, "rev-parse", "HEAD")[:7]
        hosts = {each["name"]: upgraded in each["version"] for each in cluster.status()["hosts"]}
        assert hosts == dict.fromkeys(CARDS, True)
        # Desk is back first, so both may be there until one has moved.
        assert len(cluster.ready("qwen", 2)) == 2
        assert [each["host"] for each in cluster.ready("coder")] == ["tesla"]
        assert owner.models_for("WEBUI_KEY") == {"qwen", "coder"}
        assert owner.models_for("KIM_KEY") == {"qwen"}
        # Each model was downloaded once, and copied from then on.
        assert len(hub.downloads()) == 2
