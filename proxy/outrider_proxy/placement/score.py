"""The order of preference among options. docs/placement.md lists it."""

from collections.abc import Iterable

from outrider_proxy.estimate.workload import Workload
from outrider_proxy.placement.layouts import Option
from outrider_proxy.placement.speeds import speed_class

# Among fallbacks and spans, each further GPU must multiply the speed by this much.
_WORTH_A_GPU = 1.15


def best(workload: Workload, options: Iterable[Option]) -> Option | None:
    """The best of the options that reach the model's least speeds."""
    fast_enough = _fast_enough(workload, options)
    return min(fast_enough, key=lambda each: _score(workload, each), default=None)


def fastest(workload: Workload, options: Iterable[Option | None]) -> Option | None:
    """The best among spans and fallbacks, which compete by speed."""
    return min(_fast_enough(workload, filter(None, options)), key=_by_speed, default=None)


def _fast_enough(workload: Workload, options: Iterable[Option]) -> Iterable[Option]:
    settings = workload.model.settings
    return (
        each
        for each in options
        if each.tokens_per_second >= (settings.min_speed or 0)
        and each.prompt_tokens_per_second >= (settings.min_prompt_speed or 0)
    )


def _by_speed(option: Option) -> tuple[object, ...]:
    # A remote part in RAM takes a host, and is held to the same gain as a GPU.
    devices = option.gpus + sum(not each.layout.shares for each in option.layout.parts)
    worth = option.tokens_per_second / _WORTH_A_GPU ** max(0, devices - 1)
    spread = (option.siblings_on_host / len(option.hosts), option.siblings_on_devices)
    tie_break = (not option.has_files, option.spare_mib, option.host)
    return (spread, -speed_class(worth), option.gpus, option.tight, tie_break)


def _score(workload: Workload, option: Option) -> tuple[object, ...]:
    """A sort key: lower is better."""
    if option.fallback:
        return (True, *_by_speed(option))
    spread = (option.siblings_on_host, option.siblings_on_devices)
    tie_break = (not option.has_files, option.spare_mib, option.host)
    slowness = -speed_class(option.tokens_per_second)
    if workload.model.settings.prefer == "speed":
        return (False, spread, slowness, option.gpus, option.tight, tie_break)
    return (False, option.gpus, option.tight, spread, slowness, tie_break)
