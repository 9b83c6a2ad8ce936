"""Variants: names with a system prompt and defaults of their own, on another model's engines."""

from msgspec import structs

from outrider_proxy.fleet.models import Model, ModelSettings, ModelSpec
from outrider_proxy.fleet.sampling import Defaults

# The settings that need no engine of their own. A variant has only these.
OWN_SETTINGS = ("aliases", "system", "defaults", "inherit", "fallback")


def variant_of(base: Model | None, spec: ModelSpec) -> Model:
    """The base's files and engine settings, under the variant's name and with its own settings."""
    own = spec.settings
    if base is None:
        # One proxy removed the base while another stored the variant.
        return Model(spec.name, own, spec.created, own=own)
    given = {name: getattr(own, name) for name in OWN_SETTINGS}
    given["fallback"] = own.fallback or base.settings.fallback
    if own.inherit:
        given["system"] = own.system or base.settings.system
        given["defaults"] = overlaid(base.settings.defaults, own.defaults)
    settings = structs.replace(base.settings, **given)
    named = structs.replace(base, name=spec.name, created=spec.created, settings=settings, own=own)
    return structs.replace(named, up_source=None, up_projector=None, up_draft=None)


def overlaid(under: Defaults, over: Defaults) -> Defaults:
    """Both sets of defaults. Where they differ, the second counts."""
    if (thinks := over.thinks) is not None:
        under = under.agreeing(thinks=thinks, has_effort=over.reasoning_effort is not None)
    given = {name: value for name, value in structs.asdict(over).items() if value is not None}
    if under.chat_template_kwargs and over.chat_template_kwargs:
        given["chat_template_kwargs"] = under.chat_template_kwargs | over.chat_template_kwargs
    return structs.replace(under, **given)


def engine_settings(settings: ModelSettings) -> list[str]:
    """The names of the settings that are given, and that a variant cannot have."""
    plain = structs.asdict(ModelSettings(settings.source))
    given = structs.asdict(settings)
    return [name for name in given if name not in OWN_SETTINGS and given[name] != plain[name]]
