"""One replica's requests in flight, and when it would finish one more. It reads no clock."""

from collections.abc import Callable
from dataclasses import dataclass

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.fleet.replicas import PostponedProbes, Replica
from outrider_proxy.link.calls import RelayLink
from outrider_proxy.routing.prompt_cache import Held, Match, PromptCache
from outrider_proxy.routing.request_stats import RequestStats, Work

# The share that each further request adds to every token's time, until that is measured.
_SHARING_COST, _SHARING_PRIOR_TOKENS, _MOST_SHARING_COST = 0.5, 100, 2.0
_DECAY = 0.98
# A conversation that has been silent for this long is half as likely to go on.
_HALF_LIFE_SECONDS = 300
# The share of its answer's time that a conversation must gain to leave its cache. A smaller gain
# comes from loads that have changed by its next turn, while the engine's lost work stays lost.
_LOYALTY = 0.5


def _stay(code: str, why: str) -> bool:
    return False


@dataclass(eq=False, slots=True)
class Slot:
    replica: Replica
    relay: RelayLink
    load: "ReplicaLoad"
    work: Work
    match: Match | None
    # How many other requests the replica had when this one began.
    concurrent: int
    # The seconds that reading its prompt should take, and when that should be done.
    read: float
    read_by: float
    # Its holder counts the answer's tokens here.
    made: int = 0
    # Asks its holder to go on elsewhere, with an error's code and message. False if it cannot.
    leave: Callable[[str, str], bool] = _stay
    # For `Begin`, which explains them.
    prompt_id: bytes = b""
    last_turn: pb.LastTurn | None = None


@dataclass(slots=True)
class Forecast:
    load: "ReplicaLoad"
    match: Match | None
    # The sum of the times below, plus the delay that the request would cause to others.
    cost: float
    # The seconds until its turn, to read the uncached prompt, and to answer.
    wait: float
    read: float
    answer: float


class ReplicaLoad:
    def __init__(self, replica: Replica, relay: RelayLink, stats: RequestStats) -> None:
        self.stats = stats
        self.slots = replica.spec.config.slots
        self.held: set[Slot] = set()
        self.from_other_proxies = 0
        self.is_unhealthy = False
        self.is_backing_off = False
        # 0 if batching is free, and 1 if requests only take turns. Others' prompts add to it.
        self.sharing_cost = _SHARING_COST
        self._cache = PromptCache(self.slots)
        self._slowed = _SHARING_COST * _SHARING_PRIOR_TOKENS
        self._shared = float(_SHARING_PRIOR_TOKENS)
        self.follow(replica, relay)

    def follow(self, replica: Replica, relay: RelayLink) -> None:
        self.replica, self.relay, self.speed = replica, relay, speed_of(replica)
        expected = replica.status.postponed or PostponedProbes()
        measured = replica.status.prompt_tokens_per_second
        self._prompt_speed = measured or expected.prompt_speed or self.speed

    @property
    def free_slots(self) -> int:
        """The slots that this proxy does not hold. Other proxies' requests queue at the agent."""
        return 0 if self.is_backing_off else self.slots - len(self.held)

    def forecast(self, work: Work, now: float, booked: float = 0) -> Forecast:
        """How long a request would take here, behind `booked` seconds of waiting work."""
        usual, match = self.stats.answer_tokens, self._cache.match(work.prompt)
        tokens = min(work.limit, usual)
        to_read = work.prompt.size * self.stats.tokens_per_byte
        if work.limit and self.replica.context:
            # A longer one will be refused at once.
            to_read = min(to_read, self.replica.context)
        if match:
            to_read = max(0, to_read - self._cache.likely_tokens(match))
        read = to_read / self._prompt_speed
        concurrent = len(self.held) + self.from_other_proxies
        # The tokens that others will make beside this one's.
        wait, shared = 0.0, concurrent * tokens
        for each in self.held:
            # The engine reads one prompt at a time, and answers nobody meanwhile.
            if each.read_by > now and not each.made:
                wait += min(each.read, each.read_by - now)
            if (left := each.work.limit - each.made) < tokens:
                shared -= tokens - left
        if concurrent >= self.slots:
            wait += booked + self._seconds_until_free(usual)
            concurrent, shared = self.slots - 1, (self.slots - 1) * tokens
        answer = (tokens + self.sharing_cost * shared) / self.speed
        harm = concurrent * read + self._eviction_cost(work, match, now)
        cost = wait + read + answer + harm
        if (
            match
            and match.is_sequel
            and work.last_turn
            and work.last_turn.replica == self.replica.id
        ):
            cost -= _LOYALTY * answer * self._cache.likely_tokens(match) / match.tokens
        return Forecast(self, match, cost, wait, read, answer)

    def take(self, work: Work, forecast: Forecast, now: float) -> Slot:
        concurrent, read = len(self.held) + self.from_other_proxies, forecast.read
        read_by = now + forecast.wait + read
        slot = Slot(self.replica, self.relay, self, work, forecast.match, concurrent, read, read_by)
        self.held.add(slot)
        return slot

    def give_back(self, slot: Slot, end: pb.End | None, now: float) -> None:
        """Free a slot and learn from its `end`, which has no `finish_reason` if it broke off."""
        self.held.remove(slot)
        # The holder and the slot refer to each other, which would keep the request in memory.
        slot.leave = _stay
        prompt, match = slot.work.prompt, slot.match
        if end is None or not (end.prompt_tokens and prompt.marks):
            return
        is_whole, tokens = bool(end.finish_reason), end.completion_tokens
        held = Held(prompt, end.prompt_tokens, tokens, now)
        # An attached server's count may be withheld.
        is_counted = is_whole and (end.cached_tokens or not self.replica.spec.attached)
        self._cache.add(held, match, end.cached_tokens if is_counted else None)
        if not is_whole:
            return
        self.stats.learn(prompt, end, is_sequel=bool(match and match.is_sequel))
        concurrent = (slot.concurrent + len(self.held) + self.from_other_proxies) / 2
        # With a draft, an answer's speed depends on its text more than on who shares its steps.
        is_comparable = end.seconds_per_token and not self.replica.spec.config.draft
        if concurrent and tokens > 1 and is_comparable:
            # The first token comes with the prompt, and takes none of the time.
            slowed = tokens * end.seconds_per_token * self.speed - (tokens - 1)
            self._slowed = _DECAY * self._slowed + slowed
            self._shared = _DECAY * self._shared + concurrent * tokens
            self.sharing_cost = min(max(0, self._slowed / self._shared), _MOST_SHARING_COST)

    def _seconds_until_free(self, usual: float) -> float:
        """The expected time until the first of the running requests ends."""
        lefts = (min(each.work.limit - each.made, usual) for each in self.held)
        steps = 1 / (sum(1 / max(n, 1) for n in lefts) + self.from_other_proxies / usual)
        return steps * (1 + self.sharing_cost * (self.slots - 1)) / self.speed

    def _eviction_cost(self, work: Work, match: Match | None, now: float) -> float:
        """The expected seconds to read again the conversation whose slot a new one takes."""
        is_new = work.prompt.marks and not (match and match.is_sequel and match.is_in_slot)
        if not (is_new and (pushed_out := self._cache.next_to_go())):
            return 0
        held, lost = pushed_out
        half_lives = max(0, now - held.used_at) / _HALF_LIFE_SECONDS
        chance: float = self.stats.sequel_share * 0.5**half_lives
        return chance * lost * (held.prompt_tokens + held.answer_tokens) / self._prompt_speed


def speed_of(replica: Replica) -> float:
    status = replica.status
    known = status.probe or status.postponed
    return status.tokens_per_second or (known.speed if known else 0) or 1
