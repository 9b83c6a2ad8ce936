"""When an engine's tokens count as having stopped, which comes before any alarm."""

from outrider_agent.replicas.health.probe import Timing
from outrider_agent.replicas.health.shared_watchdog import SharedWatchdog
from outrider_agent.replicas.health.watchdog import Watchdog, Work


def streaming(speed=50):
    watchdog, work = Watchdog(Timing(speed, 200), batch=512, frozen_seconds=10), Work(100)
    watchdog.begin(work, 0)
    work.generated = 5
    return watchdog, work


def stage(watchdog, now):
    watchdog.check_rhythm(now)
    if watchdog.is_frozen(now):
        return "frozen"
    return "stalled" if watchdog.stalled else "silent" if watchdog.silent else "fine"


def test_an_engine_is_silent_before_it_is_stalled_and_a_token_ends_that():
    watchdog, _ = streaming()
    assert [stage(watchdog, now) for now in (0.4, 0.7, 1.4)] == ["fine", "silent", "silent"]
    watchdog.progress(1.4)
    assert stage(watchdog, 1.5) == "fine"


def test_a_slow_engine_is_given_several_of_its_own_steps():
    watchdog, _ = streaming(speed=2)
    assert [stage(watchdog, now) for now in (1.5, 2.5)] == ["fine", "silent"]


def test_a_step_that_verifies_guesses_is_no_silence():
    watchdog, _ = streaming()
    # A large model on a CPU, whose first step with 16 guesses takes as long as seven without.
    watchdog.timing = Timing(2, 5, draft_tokens=16)
    assert [stage(watchdog, now) for now in (3.7, 12)] == ["fine", "silent"]


def test_a_pause_behind_another_prompt_is_no_silence_even_if_that_was_cancelled():
    (watchdog, _), other = streaming(), Work(3500)
    watchdog.begin(other, 0)
    assert stage(watchdog, 5) == "fine"
    watchdog.end(other, finished=False)
    assert stage(watchdog, 6) == "fine"


def test_an_engine_that_has_stuttered_may_do_so_again_until_that_is_long_ago():
    watchdog, _ = streaming()
    assert stage(watchdog, 0.8) == "silent"
    watchdog.progress(0.8)
    assert stage(watchdog, 2) == "fine"
    for step in range(100, 15_000):
        watchdog.progress(step / 50)
        assert stage(watchdog, step / 50) == "fine"
    assert stage(watchdog, 300.8) == "silent"


def test_an_engine_whose_stream_has_left_is_still_convicted_under_its_probe():
    watchdog, work = streaming()
    assert stage(watchdog, 0.7) == "silent"
    watchdog.end(work, finished=False)
    watchdog.begin(Work(60), 0.9)
    assert [stage(watchdog, now) for now in (1, 6, 11)] == ["silent", "stalled", "frozen"]


def test_an_attached_server_is_never_silent_since_it_has_other_clients():
    watchdog = SharedWatchdog(Timing(50, 200), frozen_seconds=10)
    watchdog.begin(Work(100, generated=5), 0)
    assert stage(watchdog, 1.2) == "fine"
