"""A data directory on a disk that is really full."""

import errno
import os
import signal
import subprocess

import pytest

from tests.support.cluster import assert_clear_failure, until
from tests.support.programs import program
from tests.support.redis_server import RedisServer
from tests.support.stand_in import StandInHost


@pytest.fixture
def small_disk(cluster):
    mount, umount = program("mount"), program("umount")
    cluster.data_dir.mkdir()
    command = [mount, "-t", "tmpfs", "-o", "size=1m,nr_inodes=64", "none", cluster.data_dir]
    if subprocess.run(command, check=False).returncode:
        pytest.skip("needs root, to mount a small file system")
    yield cluster.data_dir
    subprocess.run([umount, "--lazy", cluster.data_dir], check=True)


def fill(disk):
    """Of inodes too, because here a directory takes no block, as it does on most disks."""
    with pytest.raises(OSError, match=os.strerror(errno.ENOSPC)):
        (disk / "filler").write_bytes(bytes(2 << 20))
    for number in range(os.statvfs(disk).f_ffree):
        (disk / f"filler-{number}").touch()


def empty(disk):
    for filler in disk.glob("filler*"):
        filler.unlink()


def test_revocations_on_a_full_disk_outlive_a_crash(cluster, small_disk):
    cluster.start_proxy()
    for name in "abc":
        cluster.admin("POST", "keys", body={"name": name})
    fill(small_disk)
    cluster.admin("DELETE", "keys", "a")
    removal = cluster.run("key", "rm", "b")
    assert (removal.returncode, removal.stderr) == (0, "")
    assert [each["id"] for each in cluster.status()["problems"]] == ["store"]
    cluster.proxy.stop(signal.SIGKILL)
    cluster.restart_proxy()
    assert [each["name"] for each in cluster.admin("GET", "keys")["keys"]] == ["c"]


def test_revocations_hold_on_a_full_disk_and_are_stored_once_it_has_room(cluster, small_disk):
    def status_for(key, path="/v1/models"):
        return cluster.http(path, headers={"Authorization": f"Bearer {key}"}).status

    def problems():
        return {each["id"]: each["severity"] for each in cluster.status()["problems"]}

    def assert_revoked():
        assert status_for(revoked) == 401
        assert status_for(session) == status_for(old_admin_key) == 401
        assert cluster.status()["hosts"] == []
        assert [each["max_concurrent"] for each in cluster.admin("GET", "keys")["keys"]] == [2]

    cluster.start_proxy()
    StandInHost(cluster, "attic").agent.stop()
    revoked, _ = (cluster.admin("POST", "keys", body={"name": name})["key"] for name in "ab")
    session, old_admin_key = (
        cluster.admin("POST", "sign-in", "sessions")["token"],
        cluster.admin_key,
    )
    # As if another program took the space that was set aside, as soon as it was let go.
    (small_disk / "state.reserve").unlink()
    (small_disk / "state.reserve").symlink_to("absent/reserve")
    fill(small_disk)

    removal = cluster.run("key", "rm", "a")
    assert (removal.returncode, "not stored yet" in removal.stderr) == (0, True)
    cluster.admin("PATCH", "keys", "b", body={"max_concurrent": 2})
    cluster.admin("DELETE", "hosts", "attic")
    cluster.http("/admin/api/sign-out", {}, headers={"Authorization": f"Bearer {session}"})
    assert status_for(session) == 401
    cluster.admin_key = cluster.admin("POST", "rotate", "admin-key")["secret"]
    assert (small_disk / "admin-key").read_text().strip() == cluster.admin_key
    admin = {"Authorization": f"Bearer {cluster.admin_key}"}
    assert cluster.http("/admin/api/keys/b", {"max_concurrent": 3}, "PATCH", admin).status == 507
    assert_revoked()
    assert problems() == {"revocation": "critical", "store": "warning"}

    empty(small_disk)
    until(lambda: not problems())
    cluster.restart_proxy()
    assert_revoked()


def test_a_proxy_on_redis_takes_changes_on_a_full_disk_and_then_brings_its_copy_up_to_date(
    cluster, small_disk, tmp_path
):
    def is_copy_behind():
        return "store copy" in [each["id"] for each in cluster.status()["problems"]]

    with RedisServer(tmp_path) as redis:
        cluster.start_proxy("--redis", redis.url)
        fill(small_disk)
        cluster.admin("POST", "keys", body={"name": "ann"})
        until(is_copy_behind)
        empty(small_disk)
        until(lambda: not is_copy_behind())
        cluster.proxy.stop(signal.SIGKILL)
        redis.client.flushall()
        cluster.restart_proxy()
        assert [each["name"] for each in cluster.admin("GET", "keys")["keys"]] == ["ann"]


def test_up_restarts_and_serves_from_a_full_disk_and_refuses_changes(
    cluster, small_disk, smol_gguf
):
    engine = StandInHost(cluster, "here", start=False).arguments

    def up():
        daemon = cluster.start_proxy(smol_gguf, *engine, command="up")
        daemon.until(lambda: "curl" in daemon.stdout)
        return daemon

    up().stop()
    fill(small_disk)
    up()
    assert_clear_failure(cluster.run("key", "add", "k"), "state.db", "Nothing was changed")
    asked = {"model": str(smol_gguf), "prompt": "Hi", "max_tokens": 1}
    assert cluster.http("/v1/completions", asked).status == 200
    # Neither the stop nor the restart was news.
    assert cluster.events("host_lost") == cluster.events("model_changed") == []
    assert cluster.events("host_draining") == []
