"""Reads and checks the models that attached servers serve."""

from collections.abc import Mapping

import msgspec

from outrider_proxy.errors import ApiError, invalid
from outrider_proxy.fleet.available import Available, Recipe
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.models import Manifest, Model, ModelSettings
from outrider_proxy.fleet.offers import available, offers, why_none
from outrider_proxy.placement.sizing import pooling_of

# The settings that only an engine which Outrider starts can obey.
_OWN_ONLY = (
    *("kv_type", "flash_attention", "chat_template", "projector", "adapters", "engine"),
    *("engine_args", "prefer", "gpu_only", "min_speed", "min_prompt_speed", "priority", "draft"),
)


def inspect(
    settings: ModelSettings, hosts: Mapping[str, Host]
) -> tuple[Manifest, ModelHeader, Recipe]:
    """What the servers tell of a source. It has no files."""
    found = offers(settings, hosts)
    if usable := [each for each in found if not each.model.problem]:
        best = max(usable, key=lambda each: (each.model.is_loaded, each.model.trained_context))
        return Manifest(settings.source), best.header(), Recipe()
    why = f"{found[0].describe()}: {found[0].model.problem}" if found else why_none(settings, hosts)
    raise ApiError(422, "bad_source", why, param="source")


def with_attached(found: Available, host: Host | None) -> Available:
    if host is None:
        return found
    broken = (
        f"{each.describe()}: {each.problem}" for each in host.reading.attached if each.problem
    )
    return Available(found.models + available(host), found.problems + tuple(broken))


def check_attached(model: Model) -> None:
    settings = model.settings
    if any("://" in name or not name.strip() for name in settings.attached_names):
        raise invalid(
            "Give the name of a server's model, as in `outrider model ls --available`. Only an "
            "agent's --attach names a URL.",
            "attached" if settings.attached else "source",
        )
    if settings.attached_names and pooling_of(model) == "rank":
        raise invalid(
            "Attached servers are not used for reranking. Give the model's files.", "pooling"
        )
    if not settings.is_attached:
        if settings.attached and pooling_of(model):
            raise invalid(
                "Nothing shows that an attached server has the weights of these files, and vectors "
                "of different weights must not mix. Serve the two under different names.",
                "attached",
            )
        return
    for field in msgspec.structs.fields(settings):
        if field.name in _OWN_ONLY and getattr(settings, field.name) != field.default:
            raise invalid(
                f"An attached server takes no `{field.name}`. Set that on the server.", field.name
            )
    if settings.pooling not in (None, "mean"):
        raise invalid("An attached server chooses its own pooling. `mean` marks any.", "pooling")
    if any(":" in pin for pin in settings.on):
        raise invalid("An attached server chooses its own GPUs. Give --on only hosts.", "on")


def refuse_plan(settings: ModelSettings) -> None:
    if settings.is_attached:
        message = "An attached server places its models itself, so there is no plan."
        raise ApiError(409, "model_attached", f"{message} See `outrider status`.")


def unattached(settings: ModelSettings, hosts: Mapping[str, Host]) -> list[str]:
    """A warning if no server has what --attached names. One may yet, so it is not refused."""
    return [why_none(settings, hosts)] if settings.attached and not offers(settings, hosts) else []
