"""Cards that stay frozen, lifted quarantines and busy CPUs: simulated, with the default policy."""

import pytest
from msgspec.structs import replace

from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.measurements import throughput_key
from tests.support.fleets import host
from tests.support.simulator.faults import reboot
from tests.support.simulator.scenes import HOUR, LARGE, MINUTE, Scene, kept

ATTIC, GARAGE, SHED = host("attic", "4090"), host("garage", "3090"), host("shed", "p40")
CARD = "GPU gpu0 of attic"


def busy(*hosts, model=None, **options):
    scene = Scene(hosts, model or kept(), **options)
    scene.recent_requests.add("m")
    scene.run(1)
    return scene


def heat(scene, name="attic", speed=0.1):
    scene.card(name).speed, scene.card(name).flags = speed, ("thermal",)


def cool(scene, name="attic"):
    scene.card(name).speed, scene.card(name).flags = 1, ()


def rating(scene):
    return scene.snapshot().measurements.throughputs[throughput_key("attic", "gpu0")].bandwidth_gbps


@pytest.mark.parametrize("fault", ["frozen", "dead"])
def test_a_card_that_stays_broken_is_never_shown_as_healthy_and_is_tested_ever_more_rarely(fault):
    scene = busy(ATTIC, GARAGE, longest_step=5 * MINUTE)
    setattr(scene.card("attic"), fault, True)
    scene.until_next("device_suspect", 15)
    assert scene.run(15, until=lambda: scene.where() == ["garage gpu0"])
    assert scene.problems()[0].what.startswith("RTX 4090 at gpu0 of attic is suspect: the engine")

    def looks_well():
        return not scene.problems() or scene.card_states("attic") == ["healthy"]

    assert not scene.run(3 * HOUR, until=lambda: looks_well() or scene.where() != ["garage gpu0"])
    assert scene.gaps_between_loads("attic")[-1] > 30 * MINUTE


def test_a_suspect_card_is_passed_over_for_the_next_move():
    scene = busy(ATTIC, GARAGE, SHED)
    scene.card("attic").frozen = True
    assert scene.run(30, until=lambda: scene.where() == ["garage gpu0"])
    heat(scene, "garage")
    scene.until_next("replica_moved", 30)
    assert scene.loads() == ["attic gpu0", "garage gpu0", "shed gpu0"]


def test_a_suspect_card_is_tried_when_the_only_other_is_throttled():
    scene = busy(ATTIC, GARAGE)
    scene.engine().freeze(scene.now)
    assert scene.run(30, until=lambda: scene.where() == ["garage gpu0"])
    heat(scene, "garage", 0.4)
    scene.until_next("replica_moved", 30)
    assert scene.card_states("attic") == ["healthy"]


def test_a_throttled_card_does_not_get_the_same_model_a_second_time():
    scene = Scene([ATTIC], kept(), longest_step=5 * MINUTE)
    heat(scene, speed=0.25)
    scene.run(HOUR)
    assert scene.loads() == ["attic gpu0"]


def test_a_card_is_cleared_by_a_test_when_only_its_engine_had_frozen():
    scene = busy(ATTIC, GARAGE)
    scene.engine().freeze(scene.now)
    scene.until_next("device_suspect")
    scene.run(30)
    assert (scene.card_states("attic"), scene.quarantines()) == (["suspect"], {})
    scene.until_next("device_cleared", 2 * MINUTE)
    assert (scene.card_states("attic"), scene.problems()) == (["healthy"], [])


def test_a_neighbours_generation_clears_the_card_but_not_one_from_before_a_restart():
    scene = Scene([ATTIC, GARAGE], kept(), kept(name="b", on=("attic",)), longest_step=1)
    neighbour = scene.engine("b")
    scene.recent_requests |= {"m", "b"}
    scene.engine().freeze(scene.now)
    scene.until_next("device_suspect")
    scene.restart_proxy()
    scene.run(10)
    assert scene.card_states("attic") == ["suspect"]
    scene.recent_requests.remove("b")
    scene.until_next("device_cleared", 25)
    assert (scene.engine("b"), scene.loads()) == (neighbour, ["attic gpu0", "garage gpu0"])


def test_a_start_that_is_stuck_is_a_problem_within_seconds_and_the_model_starts_elsewhere():
    scene = Scene([ATTIC, GARAGE], settle=False)
    scene.card("attic").frozen = True
    scene.add(kept(LARGE))
    scene.until_next("replica_stalled", 30)
    assert scene.problems()[0].what == "The start of m on attic (RTX 4090 at gpu0) is stuck."
    scene.run(1)
    assert scene.loads() == ["attic gpu0", "garage gpu0"]


def test_a_move_that_is_stuck_goes_elsewhere():
    scene = busy(GARAGE)
    scene.join(ATTIC).cards["gpu0"].frozen = True
    scene.join(SHED)
    heat(scene, "garage")
    scene.until_next("replica_moved", 40)
    assert scene.loads() == ["garage gpu0", "attic gpu0", "shed gpu0"]


def test_requests_wait_for_a_stuck_start_that_has_no_other_place():
    scene = Scene([ATTIC], kept(gpu_only=True), settle=False)
    scene.card("attic").frozen = True
    scene.until_next("replica_stalled")
    scene.run(5)
    assert (scene.waits["m"].hopeless, len(scene.loads())) == (False, 1)


def test_the_only_card_is_tried_before_the_cpu_and_used_again_after_a_reboot():
    scene = busy(ATTIC)
    scene.card("attic").frozen = True
    assert scene.run(MINUTE, until=lambda: scene.where() == ["attic cpu"])
    assert scene.loads() == ["attic gpu0", "attic gpu0", "attic cpu"]
    scene.run(HOUR)
    reboot(scene.machines["attic"])
    assert scene.run(2 * MINUTE, until=lambda: scene.where() == ["attic gpu0"])
    assert scene.card_states("attic") == ["healthy"]


@pytest.mark.parametrize("others", [[], [SHED]], ids=["its replica is there", "it has moved"])
def test_lifting_the_quarantine_of_a_card_that_is_still_hot_only_tests_it_again(others):
    scene = Scene([ATTIC, *others], kept(LARGE))
    usual = rating(scene)
    heat(scene)
    scene.run(MINUTE)
    scene.lift(scene.quarantines()[CARD])
    assert scene.quarantines() == {}
    scene.run(2 * MINUTE, until=lambda: scene.quarantines() or not scene.problems())
    assert scene.quarantines()[CARD].count == 2
    assert rating(scene) == usual

    cool(scene)
    scene.lift(scene.quarantines()[CARD])
    assert scene.run(2 * MINUTE, until=lambda: not scene.problems())
    assert scene.card_states("attic") == ["healthy"]


def test_an_accepted_speed_is_replaced_by_a_faster_measurement():
    scene = Scene([ATTIC], kept(LARGE))
    usual = rating(scene)
    heat(scene, speed=0.25)
    scene.run(MINUTE)
    scene.accept(scene.quarantines()[CARD])
    scene.run(HOUR)
    assert (scene.problems(), rating(scene)) == ([], pytest.approx(usual / 4))
    cool(scene)
    scene.run(MINUTE)
    assert rating(scene) == pytest.approx(usual)
    heat(scene, speed=0.4)
    assert scene.until_next("replica_degraded").evidence["against"] == "baseline"


def test_an_accepted_speed_does_not_keep_models_from_the_card_for_ever():
    scene = Scene([ATTIC, SHED], kept(), longest_step=15 * MINUTE)
    heat(scene)
    scene.until_next("replica_moved")
    scene.accept(scene.quarantines()[CARD])
    scene.run(HOUR)
    assert (scene.problems(), len(scene.seen("replica_degraded"))) == ([], 1)
    assert scene.where() == ["shed gpu0"]
    cool(scene)
    assert scene.run(7 * HOUR, until=lambda: scene.where() == ["attic gpu0"])


def test_only_slowness_can_be_accepted():
    scene = Scene([ATTIC], kept(gpu_only=True), settle=False)
    scene.card("attic").defect = "garbage"
    scene.until_next("quarantine_imposed")
    (quarantine,) = scene.quarantines().values()
    with pytest.raises(ApiError, match="no speed to accept"):
        scene.accept(quarantine)
    assert list(scene.quarantines().values()) == [quarantine]


def test_a_model_on_a_busy_cpu_is_not_loaded_there_again_and_the_status_says_why():
    scene = Scene([host("box", cpu_threads=4)], kept(), longest_step=5 * MINUTE)
    scene.machines["box"].busy_loops = 4
    scene.run(2 * HOUR)
    (problem,) = scene.problems()
    assert "other programs hold the CPU: the engine gets 20%" in problem.what
    assert problem.todo == "Stop the programs that hold the CPU of box, or add a host."
    assert scene.loads() == ["box cpu"]
    scene.machines["box"].busy_loops = 0
    assert scene.run(2 * MINUTE, until=lambda: not scene.problems())


def test_a_model_leaves_a_busy_cpu_only_for_one_that_is_free():
    scene = Scene([host("a")], kept())
    scene.machines["a"].busy_loops = scene.join(host("b")).busy_loops = 4
    scene.run(10 * MINUTE)
    assert scene.loads() == ["a cpu"]
    scene.machines["b"].busy_loops = 0
    scene.until_next("replica_moved", MINUTE)


def test_sharing_its_cores_is_told_but_raises_no_alarm():
    scene = busy(host("a"), host("spare"))
    for machine in scene.machines.values():
        machine.busy_loops = 2
    scene.run(10 * MINUTE)
    assert ([each for each in scene.events if each.trouble], scene.loads()) == ([], ["a cpu"])
    assert "other programs hold the CPU" in scene.problems()[0].what


def test_a_model_that_was_loaded_on_a_busy_cpu_does_not_move_to_another_that_is_as_busy():
    scene = Scene([host("a"), host("spare")], kept(), settle=False)
    for machine in scene.machines.values():
        machine.busy_loops = 1
    scene.run(10 * MINUTE)
    assert len(scene.loads()) == 1


def test_a_changed_file_blames_no_card_and_its_repair_is_noticed_within_a_minute():
    model = kept()
    local = replace(model.manifest.files[0], location="/models/m.gguf")
    scene = Scene([host("attic", "4090", files=[model])], settle=False)
    scene.run(1)
    scene.cluster.found_path("attic", model.settings.sources, "")
    scene.add(replace(model, manifest=replace(model.manifest, files=(local,))))
    scene.until_next("replica_ready")
    scene.machines["attic"].changed_files.add("m")
    scene.run(20 * MINUTE)
    assert (scene.where(), scene.card_states("attic")) == ([], ["healthy"])
    scene.machines["attic"].changed_files.clear()
    assert scene.run(MINUTE, until=scene.serving)
    assert scene.quarantines() == {}
