"""A mixed fleet on one machine: a real proxy and real agents, on simulated cards and engines."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from outrider_proxy.estimate.gpu_ratings import rate
from tests.support.gpu.hosts import RTX_3060, RTX_3090, RTX_4090, hollow_file
from tests.support.gpu.nvml import IDLE, Card
from tests.support.pool_hosts import POOL
from tests.support.stand_in import StandInHost

P40 = Card("Tesla P40", 24576, compute_capability=(6, 1))
HOSTS = {
    "simulated-attic": [RTX_4090, RTX_3060],
    "simulated-garage": [RTX_3090, RTX_3090],
    "simulated-office": [RTX_3090],
    "simulated-shed": [P40],
    "simulated-rack-1": [RTX_3090, RTX_3090],
    "simulated-rack-2": [RTX_3090, RTX_3090],
}
POOL_HOSTS = ("simulated-rack-1", "simulated-rack-2")
# NVML's bits for a card that is slowed by its power cap, and by heat.
_POWER_CAP, _THERMAL = 0x4, 0x20


@dataclass(frozen=True)
class Place:
    host: str
    card: str


class SimulatedFleet:
    def __init__(self, cluster, hosts, *agent_arguments, pooled=()):
        self._cluster = cluster
        self._faults = {}
        self._random = random.Random(0)

        def start(name):
            pool = POOL if name in pooled else ()
            return StandInHost(cluster, name, *agent_arguments, *pool, cards=hosts[name])

        with ThreadPoolExecutor() as pool:
            self.hosts = dict(zip(hosts, pool.map(start, hosts), strict=True))
        self.work(())

    def file(self, shape):
        return hollow_file(self._cluster, shape, *self.hosts)

    def place_of(self, model):
        replica = self._cluster.ready(model)[0]
        return Place(replica["host"], replica["devices"][0])

    def freeze(self, place):
        """Its engines answer /health but make no token, and so do those that start later."""
        self._set_fault(place, {"frozen": True})

    def overheat(self, place, tokens_per_second):
        self._set_fault(place, {"speed": tokens_per_second})

    def mend(self, place):
        self._set_fault(place, {})

    def follow_traffic(self):
        """Makes the cards that have requests read as busy."""
        models = self._cluster.status()["models"]
        replicas = (each for model in models for each in model["replicas"])
        busy = (part for each in replicas if each["active"] for part in each["parts"])
        self.work({Place(part["host"], card) for part in busy for card in part["devices"]})

    def work(self, busy):
        """Gives every card the readings of one at work, if it is among `busy`, or at rest."""
        for name, host in self.hosts.items():
            for card in host.gpus.cards:
                self._update(Place(name, card.pci), card, Place(name, card.pci) in busy)

    def _set_fault(self, place, fault):
        self._faults[place] = fault
        card = next(each for each in self.hosts[place.host].gpus.cards if each.pci == place.card)
        self._update(place, card, is_busy=bool(fault))

    def _update(self, place, card, is_busy):
        host, fault, noise = (
            self.hosts[place.host],
            self._faults.get(place, {}),
            self._random.uniform,
        )
        # What the scheduler expects of its class, so that a healthy card is never suspect.
        usual = rate(card.name, False, None).bandwidth_gbps
        readings = IDLE | {"temperature_celsius": round(noise(40, 42))}
        if is_busy or "frozen" in fault:
            readings |= {
                "busy_percent": 100 if "frozen" in fault else round(noise(88, 97)),
                "clock_mhz": 15 * round(noise(122, 127)),
                "power_milliwatts": round(noise(420, 480) * usual),
                "temperature_celsius": round(noise(64, 67)),
                "throttle_mask": _POWER_CAP,
            }
        if "speed" in fault:
            readings |= {"clock_mhz": 420, "temperature_celsius": 93, "throttle_mask": _THERMAL}
        host.gpus.set(place.card, **readings)
        host.behave(**{place.card: {"bandwidth_gbps": usual * noise(0.97, 1)} | fault})
