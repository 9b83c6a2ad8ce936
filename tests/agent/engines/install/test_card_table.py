"""The manual's table of cards says what the installer really does."""

import platform
import re
import sys
from pathlib import Path

import pytest

from outrider_agent.engines.install import installer, wheels
from outrider_agent.engines.install.advice import remedy
from outrider_agent.engines.install.choice import choose
from outrider_protos.errors import OutriderError
from outrider_protos.v1.host_pb2 import Device

PAGE = (Path(__file__).parents[4] / "docs/engines.md").read_text()
TABLE = PAGE.partition("## By card")[2].partition("| Build |")[0]
ROWS = [
    [cell.strip() for cell in line.split("|")[1:-1]] for line in re.findall(r"^\| .*", TABLE, re.M)
][1:]
*LINUX, APPLE = ROWS


def cards_of(architectures, needs):
    for architecture in architectures.split(", "):
        if architecture.startswith("sm_"):
            # Kepler's last driver is 470.
            for driver in (needs.removeprefix("Driver "), "470" if "37" in architecture else "595"):
                yield Device(vendor="nvidia", architecture=architecture, driver_version=driver)
        else:
            vendor = "amd" if architecture else "intel"
            yield Device(vendor=vendor, architecture=architecture, total_mib=16384)


@pytest.mark.parametrize("row", LINUX, ids=lambda row: row[0])
def test_the_command_is_the_one_advised_and_gives_what_the_row_says(row, tmp_path, monkeypatch):
    _, architectures, needs, install, result = row
    monkeypatch.setattr(platform, "machine", lambda: "x86_64")
    monkeypatch.setenv("ROCM_HOME", str(tmp_path))
    (tmp_path / ".info").mkdir()
    (tmp_path / ".info/version").write_text(needs.removeprefix("ROCm "))
    backend = install.strip("`")
    command = f"`outrider engine install {backend}`"
    for card in cards_of(architectures, needs):
        assert re.search(r"`outrider engine install \w+`", remedy(card))[0] == command
        if result.startswith("A recipe"):
            with pytest.raises(OutriderError, match="--target llama-server"):
                choose(backend, [card])
            continue
        wheel = choose(backend, [card]).wheel
        assert result.startswith(f"{wheel.kind} `{wheel.flavour}`")
        is_ptx = backend == "cuda" and wheels.generation(card) not in wheel.machine_code
        assert ("compiled on first use" in result) == is_ptx


async def test_a_mac_needs_no_install(tmp_path, monkeypatch):
    assert (APPLE[0][:5], APPLE[3]) == ("Apple", "Nothing")
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(OutriderError, match="the default engine drives Metal"):
        await installer.install("vulkan", tmp_path, None, print)
