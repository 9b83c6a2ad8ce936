"""The context and slots of a model whose operator gave none, and what would fit instead."""

from collections.abc import Collection

from msgspec import Struct, structs

from outrider_proxy.estimate.architectures import ENCODERS
from outrider_proxy.estimate.buffers import ubatch_of
from outrider_proxy.estimate.memory import can_rank, header_pooling, trained_context
from outrider_proxy.estimate.workload import Workload
from outrider_proxy.fleet.models import Model, Pooling, RunConfig
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.fleet.speculation import DRAFT_TOKENS
from outrider_proxy.placement.layouts import Option
from outrider_proxy.placement.place import place

# The default contexts, largest first. Coding agents want 32k; below 4k even a chat runs out.
_CONTEXTS = (32768, 16384, 8192, 4096)
# The largest default for embedding, whose buffer grows with it, and for fallbacks, which are slow.
_MODEST_CONTEXT = 8192
_SLOTS = (4, 2, 1)
# A default KV cache takes at most twice the weights, or this: others may want the card too.
_KV_ALLOWANCE_MIB = 2048
# The speed that a larger default may cost, by needing a roomier card or more offloading.
_AFFORDABLE_SPEED = 0.85
# Bits per weight.
_QUANTISATIONS = {"Q8_0": 8.5, "Q6_K": 6.6, "Q5_K_M": 5.7, "Q4_K_M": 4.9, "Q3_K_M": 3.9, "Q2_K": 3}


class Choice(Struct, frozen=True):
    workload: Workload
    option: Option | None


def pooling_of(model: Model) -> Pooling | None:
    """The pooling of a model that embeds or reranks, and None for any other."""
    return model.settings.pooling or (header_pooling(model.header) if model.header else None)


def workload_of(model: Model, context: int, slots: int) -> Workload:
    settings, pooling = model.settings, pooling_of(model)
    if pooling in ("mean", "cls") and model.header and model.header.architecture not in ENCODERS:
        # One slot, since engines pool only a part of a decoder's text when several share a step.
        slots = 1
    config = RunConfig(context, slots, settings.kv_type, settings.flash_attention, pooling)
    if draft := settings.draft_kind:
        config = structs.replace(config, draft=draft, draft_tokens=DRAFT_TOKENS[draft])
    return Workload(model, structs.replace(config, ubatch=ubatch_of(settings.engine_args)))


def check_model(model: Model) -> None:
    """Raises ValueError, with a sentence for people, if the model's header makes no sense."""
    if model.header is not None and not model.settings.is_attached:
        if pooling_of(model) == "rank" and not can_rank(model.header):
            raise ValueError("The file has no layer that gives a score, so it cannot rerank.")
        workload_of(model, model.context or min(_longest(model), _CONTEXTS[-1]), 1)


def _longest(model: Model) -> int:
    assert model.header is not None
    # A header without a sensible context is refused, also under YaRN.
    return trained_context(model.header) and model.longest_context


def choose_context(model: Model, fleet: Fleet, now: float) -> int:
    """The model's context, or else the largest default that costs nothing on an empty fleet."""
    if model.context:
        return model.context
    least = min(_CONTEXTS[-1], _longest(model))

    def attempt(context: int) -> Choice:
        workload = workload_of(model, context, model.settings.slots or 1)
        return Choice(workload, place(workload, fleet, now, gone=fleet.replicas.keys()))

    base = attempt(least)
    return next((each for each in _larger(base) if _costs_nothing(attempt(each), base)), least)


def with_grown_context(choice: Choice, fleet: Fleet, now: float) -> Choice:
    """The choice with the largest context that costs nothing in the same place.

    A context that the operator gave stays. So does a first one, which was chosen just now.
    """
    model, option = choice.workload.model, choice.option
    if option is None or model.settings.context or not model.context:
        return choice
    for context in _larger(choice):
        larger = choose(model, context, fleet, now)
        if _costs_nothing(larger, choice) and _where(larger) == _where(choice):
            return larger
    return choice


def _where(choice: Choice) -> set[tuple[str, frozenset[str]]]:
    parts = choice.option.layout.all_parts(choice.option.host) if choice.option else ()
    return {(each.host, frozenset(each.layout.devices)) for each in parts}


def _larger(base: Choice) -> list[int]:
    """The default contexts above this choice's that are worth trying, the largest first."""
    model, config = base.workload.model, base.workload.config
    is_modest = config.pooling or (base.option and base.option.fallback)
    most = min(_longest(model), _MODEST_CONTEXT if is_modest else _CONTEXTS[0])
    contexts = dict.fromkeys(min(each, most) for each in _CONTEXTS)
    return [each for each in contexts if each > config.context]


def choose(
    model: Model, context: int, fleet: Fleet, now: float, gone: Collection[str] | None = None
) -> Choice:
    """The best placement, with as many slots as cost nothing there."""

    def attempt(slots: int) -> Choice:
        workload = workload_of(model, context, slots)
        return Choice(workload, place(workload, fleet, now, gone))

    base = attempt(model.settings.slots or 1)
    if model.settings.slots or base.option is None:
        return base
    return next((more for n in _SLOTS[:-1] if _costs_nothing(more := attempt(n), base)), base)


def _costs_nothing(larger: Choice, base: Choice) -> bool:
    option, workload = larger.option, larger.workload
    if option is None or base.option is None:
        return False
    return (
        workload.kv_mib <= max(2 * workload.weights_mib, _KV_ALLOWANCE_MIB)
        and (option.tier, option.gpus) <= (base.option.tier, base.option.gpus)
        and len(option.layout.parts) <= len(base.option.layout.parts)
        and option.siblings_on_host <= base.option.siblings_on_host
        and option.siblings_on_devices <= base.option.siblings_on_devices
        and not option.tight
        and option.suspect <= base.option.suspect
        and option.tokens_per_second >= _AFFORDABLE_SPEED * base.option.tokens_per_second
    )


def what_would_fit(choice: Choice, fleet: Fleet, now: float) -> list[str]:
    """Changes that would place a model that fits nowhere, or get it wholly onto GPUs.

    Each is a single change, unless none of those is enough.
    """
    model, settings = choice.workload.model, choice.workload.model.settings
    # Slots that were chosen because they cost nothing would be chosen again.
    config = structs.replace(choice.workload.config, slots=settings.slots or 1)

    def helps(changed: Model, **changes: object) -> bool:
        option = place(Workload(changed, structs.replace(config, **changes)), fleet, now)
        return bool(option and not option.tight and (choice.option is None or not option.fallback))

    def smaller_file(**changes: object) -> str | None:
        for name, bits in _QUANTISATIONS.items():
            if (shrunk := _requantised(model, bits)) and helps(shrunk, **changes):
                return f"a {name} file, of about {Workload(shrunk, config).weights_mib:,.0f} MiB"
        return None

    ideas = []
    if config.slots > 1 and helps(model, slots=1):
        ideas.append("--slots 1")
    smaller = [2**power for power in range(20, 9, -1) if 2**power < config.context]
    if smaller and helps(model, context=smaller[-1]):
        ideas.append(f"--context {next(each for each in smaller if helps(model, context=each))}")
    if config.flash_attention:
        kinds = (kind for kind in ("q8_0", "q4_0") if helps(model, kv_type=kind))
        if kv_type := next(kinds, None):
            ideas.append(f"--kv-type {kv_type}")
    if file := smaller_file():
        ideas.append(file)
    context = min(config.context, _CONTEXTS[-1])
    if not ideas and (context, 1) != (config.context, config.slots):
        options = f"--context {context} --slots 1"
        if helps(model, context=context, slots=1):
            ideas.append(options)
        elif file := smaller_file(context=context, slots=1):
            ideas.append(f"{options} and {file}")
    lenient = structs.replace(model, settings=structs.replace(settings, gpu_only=False))
    if settings.gpu_only and choice.option is None and helps(lenient):
        ideas.append("--no-gpu-only")
    return ideas


def _requantised(model: Model, bits: float) -> Model | None:
    header = model.header
    assert header is not None
    scale = bits / 8 * header.parameter_count / max(1, sum(header.tensors.values()))
    if not 0 < scale < 0.95:
        return None
    tensors = {name: max(1, int(size * scale)) for name, size in header.tensors.items()}
    return structs.replace(model, header=structs.replace(header, tensors=tensors), files_id="")
