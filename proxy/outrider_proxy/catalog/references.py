"""Checks the settings in which one model names another: a variant's base, and a fallback."""

from collections.abc import Collection, Mapping

from outrider_proxy.catalog.field_errors import option_of
from outrider_proxy.catalog.lookup import ModelLookup, plain_name
from outrider_proxy.errors import ApiError, invalid
from outrider_proxy.fleet.models import Model, ModelSettings, ModelSpec
from outrider_proxy.fleet.variants import engine_settings
from outrider_proxy.placement.sizing import pooling_of

_NAMES_SHOWN = 10


def check_variant(settings: ModelSettings) -> None:
    if settings.base is not None and (refused := engine_settings(settings)):
        options = ", ".join(map(option_of, refused))
        raise invalid(
            f"A variant runs on the engines of {settings.base[:80]}, so it cannot have {options}. "
            "Set that on the base, or add the base's source as a model of its own.",
            refused[0],
        )


def check_references(specs: Mapping[str, ModelSpec], changed: Collection[str]) -> None:
    """Refuses the catalog `specs` if a reference from or to a `changed` name is broken."""
    catalog = _Proposed(specs)
    for name in changed:
        variants = [each.name for each in specs.values() if each.settings.base == name]
        users = [each.name for each in specs.values() if each.settings.fallback == name]
        spec = specs.get(name)
        if variants and (spec is None or spec.settings.base not in (None, name)):
            remedy = "Remove those first, or give them another --source."
            raise _in_use(f"{name} is the base of", variants, remedy)
        if users and spec is None:
            remedy = "Run `outrider model set NAME --fallback none` for those first."
            raise _in_use(f"{name} is the fallback of", users, remedy)
        if spec:
            catalog.check_base(spec.settings)
            for each in (name, *users):
                catalog.check_fallback(each)


class _Proposed(ModelLookup):
    def __init__(self, specs: Mapping[str, ModelSpec]) -> None:
        self._models = {name: Model.of(spec, None) for name, spec in specs.items()}

    @property
    def models(self) -> Mapping[str, Model]:
        return self._models

    def check_base(self, settings: ModelSettings) -> None:
        check_variant(settings)
        if settings.base is not None:
            base = self._named(settings.base, "source")
            if base.settings.base is not None:
                is_circular = base.settings is settings
                other = "another model" if is_circular else base.settings.source
                message = f"{base.name} is a variant itself. Give {other} as the source."
                raise invalid(message, "source")

    def check_fallback(self, name: str) -> None:
        model = self._models[name]
        if model.settings.fallback is None:
            return
        for each in (model, self._named(model.settings.fallback, "fallback")):
            if pooling_of(self._base(each)):
                raise invalid(
                    f"{each.name} generates no text, so it can neither have a fallback nor be one: "
                    "another model's vectors and scores would not compare with its own.",
                    "fallback",
                )
        chain = [model]
        while later := self._fallback(chain[-1]):
            if self._base(later).name in (self._base(each).name for each in chain):
                names = " -> ".join(each.name for each in (*chain, later))
                message = f"These fallbacks lead back to the same engines: {names}."
                raise invalid(f"{message} Choose another model.", "fallback")
            chain.append(later)

    def _named(self, name: str, param: str) -> Model:
        plain = {plain_name(each): each for each in self._models}
        own = name if self.find(name) else plain.get(plain_name(name), name)
        try:
            model = self.get(own)
        except ApiError as error:
            raise invalid(str(error), param) from error
        if model.name != name:
            raise invalid(f"Give the model's own name, {model.name}, and not {name}.", param)
        return model

    def _base(self, model: Model) -> Model:
        return self._models.get(model.settings.base or "", model)

    def _fallback(self, model: Model) -> Model | None:
        name = model.settings.fallback or self._base(model).settings.fallback
        return self._models.get(name or "")


def _in_use(subject: str, names: list[str], remedy: str) -> ApiError:
    shown = ", ".join(sorted(names)[:_NAMES_SHOWN]) + " and more" * (len(names) > _NAMES_SHOWN)
    return ApiError(409, "model_in_use", f"{subject} {shown}, and was left as it is. {remedy}")
