"""Checks on a model's engine, its arguments and its draft. The protocol's package lists them."""

import re
from collections.abc import Iterable

from msgspec import structs

from outrider_protos.engine_flags import ENGINE_KINDS, normalised
from outrider_protos.errors import OutriderError
from outrider_proxy.errors import invalid
from outrider_proxy.estimate.speculation import has_prediction_layers
from outrider_proxy.fleet.attached import PREFIX
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.models import VARIANT, Model, ModelSettings
from outrider_proxy.placement.candidates import why_not_settings
from outrider_proxy.placement.sizing import pooling_of


def checked(settings: ModelSettings) -> ModelSettings:
    """The settings with their engine and its arguments in the form that is stored."""
    engine = (settings.engine or "auto").strip().lower()
    if engine not in ("auto", *ENGINE_KINDS):
        kinds = ", ".join(ENGINE_KINDS)
        raise invalid(f"--engine takes one of {kinds}. Only an agent takes a path.", "engine")
    try:
        arguments = normalised(settings.engine_args)
    except OutriderError as error:
        raise invalid(str(error), "engine_args") from None
    return structs.replace(
        settings,
        engine=None if engine == "auto" else engine,
        engine_args=arguments,
        draft=_checked_draft(settings),
    )


def _checked_draft(settings: ModelSettings) -> str | None:
    source = (settings.draft_source or "").strip()
    if re.fullmatch(r"[\w-]+", source) or source.startswith((VARIANT, PREFIX)):
        raise invalid(
            f"--draft takes ngram, mtp, none, or the source of a GGUF file, and not "
            f"{source[:80]!r}.",
            "draft",
        )
    return source or settings.draft_kind or None


def check_draft(model: Model) -> None:
    """Refuses speculation that the model's files cannot do."""
    kind = model.settings.draft_kind
    if kind and pooling_of(model):
        raise invalid("A model that embeds or reranks makes no tokens. Drop --draft.", "draft")
    if kind == "model" and model.header and model.header.projector:
        raise invalid(
            "A draft model cannot follow images. Use --draft ngram, or --projector none.", "draft"
        )
    if kind == "mtp" and model.header and not has_prediction_layers(model.header):
        raise invalid(
            "This file has no multi-token prediction layers. Use a GGUF that keeps them, or "
            "--draft ngram.",
            "draft",
        )


def no_able_engine(model: Model, hosts: Iterable[Host]) -> list[str]:
    """A warning if no host has an engine for these settings. One may yet, so they are stored."""
    reasons = {
        (host.name, why_not_settings(model, build))
        for host in hosts
        for build in host.reading.builds
    }
    if not reasons or not all(why for _, why in reasons):
        return []
    shown = "; ".join(f"on {host}, {why}" for host, why in sorted(reasons)[:3])
    return [f"No host can run these settings yet ({shown}). A loaded replica keeps its old ones."]
