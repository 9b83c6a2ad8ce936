"""A common beat for the agent's periodic work, so that the work shares its wakings.

Each waking stops an engine that computes on every core.
"""

import asyncio


def until_tick(period: float) -> float:
    """The seconds until the multiple of `period` that is nearest to one period from now."""
    now = asyncio.get_running_loop().time()
    return (round(now / period) + 1) * period - now
