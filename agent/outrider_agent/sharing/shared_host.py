"""Takes the host out of the fleet while its owner wants it, and brings it back."""

import asyncio
import contextlib
import math
import time
from collections import defaultdict

import structlog

from outrider_agent.inventory import Inventory
from outrider_agent.replicas.supervisor import Supervisor
from outrider_agent.sharing.gpu_use import GpuUseWatch
from outrider_agent.sharing.pause_file import PAUSED, PauseFiles, Presence
from outrider_agent.ticks import until_tick

_TICK_SECONDS = 0.25
_READING_SECONDS = 1.0

log = structlog.get_logger()


class SharedHost:
    def __init__(self, inventory: Inventory, replicas: Supervisor) -> None:
        self._inventory = inventory
        self._replicas = replicas
        self._limits = inventory.settings.sharing
        self._pause_files = PauseFiles(inventory.settings.data_dir)
        self._cards = defaultdict[str, GpuUseWatch](lambda: GpuUseWatch(self._limits))
        # What showed that the owner uses a card. It is kept until the cards have been quiet.
        self._use = ""
        self._used_at = -math.inf

    async def run(self) -> None:
        with self._pause_files.publishing() as publish:
            published = None
            while True:
                self._look()
                presence = Presence(self._replicas.withdrawn, bool(self._replicas.tenants()))
                if presence != published:
                    publish(published := presence)
                await asyncio.sleep(until_tick(_TICK_SECONDS))

    async def is_caused_by_owner(self) -> bool:
        """Whether the owner caused an engine's failure. One sign of another program is enough."""
        if self._limits.is_on:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._inventory.monitor.refresh(), _READING_SECONDS)
            self._look(is_sign_enough=True)
        return bool(self._replicas.withdrawn)

    def _look(self, *, is_sign_enough: bool = False) -> None:
        if self._limits.is_on:
            self._watch_cards(is_sign_enough=is_sign_enough)
        reason, before = (
            PAUSED if self._pause_files.is_paused else self._use,
            self._replicas.withdrawn,
        )
        if reason != before:
            log.info(f"standing aside: {reason}" if reason else "taking models again")
            self._replicas.withdraw(reason)

    def _watch_cards(self, *, is_sign_enough: bool) -> None:
        now, tenants = time.monotonic(), self._replicas.tenants()
        for device in self._inventory.devices():
            if device.undriven:
                continue
            card = self._cards[device.id]
            card.observe(device, [each[device.id] for each in tenants if device.id in each], now)
            if card.is_taken or (card.sign and is_sign_enough):
                self._use, self._used_at = self._use or card.sign, now
        # Our own engines hide the signs, so the quiet time begins once they are gone.
        if self._use and tenants:
            self._used_at = now
        is_in_doubt = any(card.sign for card in self._cards.values())
        if now - self._used_at > self._limits.quiet_seconds and not is_in_doubt:
            self._use = ""
