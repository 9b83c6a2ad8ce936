"""Adds, changes and removes models. It writes their specs, and never their status."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial

import structlog
from msgspec import structs

from outrider_protos.errors import OutriderError
from outrider_proxy.catalog.attached import unattached
from outrider_proxy.catalog.copies import Changes, handed_over, variants_of
from outrider_proxy.catalog.engine_settings import no_able_engine
from outrider_proxy.catalog.inspector import Inspector
from outrider_proxy.catalog.lookup import ModelLookup
from outrider_proxy.catalog.recipes import preset_of
from outrider_proxy.catalog.references import check_references, check_variant
from outrider_proxy.catalog.validation import (
    check,
    check_typed,
    parse_settings,
    refuse_mistyped,
    unknown_hosts,
)
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.models import Manifest, Model, ModelSettings, ModelSpec, digest_of
from outrider_proxy.fleet.urls import with_kept_secrets, without_secrets
from outrider_proxy.store.base import ConflictError
from outrider_proxy.store.event_log import EventLog
from outrider_proxy.store.state import State

_NO_ALIASES = "--alias ''"

log = structlog.get_logger()


class Catalog(ModelLookup):
    def __init__(self, state: State, cluster: Cluster, events: EventLog) -> None:
        self.inspector = Inspector(cluster)
        self._state = state
        self._cluster = cluster
        self._events = events
        self._editing = asyncio.Lock()

    @property
    def models(self) -> Mapping[str, Model]:
        """With the variants, each laid over its base."""
        return self._state.models_and_variants

    async def add(
        self,
        name: str,
        settings: ModelSettings,
        *,
        up_source: str | None = None,
        host: str | None = None,
    ) -> Model:
        """Add a model. With no host to ask, its source is inspected once one joins."""
        spec = ModelSpec(name, settings, time.time(), up_source=up_source)
        if up_source:
            spec = structs.replace(spec, up_projector=settings.projector, up_draft=settings.draft)
        self._check(spec, is_new=True)
        spec = await self.inspected(spec, host)
        async with self._editing:
            self._check(spec, is_new=True)
            self.check_typed(spec)
            return await self._save(spec, "model_added", "was added")

    async def change(
        self, name: str, changes: Mapping[str, object], *, up_source: str | None = None
    ) -> Model:
        apply = partial(self._applied, changes, up_source)
        spec = self._undeclared(name)
        check_variant(apply(spec).settings)
        if apply(spec).settings.sources != spec.settings.sources:
            return await self.update(name, apply, changes)
        async with self._editing:
            spec = self.spec(name)
            self.check_typed(changed := apply(spec), changes)
            if changed != spec:
                return await self._save(changed, "model_changed", "has new settings")
            # There is nothing to store, so a restarted `up` serves even from a full disk.
            self._forget_failures(spec)
            self._cluster.changed()
            return self.get(name)

    async def update(
        self,
        name: str,
        edit: Callable[[ModelSpec], ModelSpec] = lambda same: same,
        typed: Collection[str] = (),
    ) -> Model:
        """Pin the model to what its source holds now."""
        if "source" not in typed:
            name = self.get(name).served_by
        fresh = await self.resolved(edit(self.spec(name)))
        async with self._editing:
            spec = edit(self.spec(name))
            if spec.settings.sources != fresh.settings.sources:
                message = f"{spec.name} was given another source meanwhile, and keeps that one."
                raise ApiError(409, "store_conflict", f"{message} See `outrider model ls`.")
            spec = _with_findings(spec, fresh)
            self.check_typed(spec, typed)
            if fresh.manifest and fresh.manifest.is_pinned and fresh.files_id == spec.files_id:
                return await self._save(spec, "model_checked", "has the same files as before")
            spec = structs.replace(spec, files_id=fresh.files_id, context_reset_at=time.time())
            return await self._save(spec, "model_updated", "is pinned to its source's files")

    async def pin(self, pulled: ModelSpec, known: Model | None) -> None:
        """Store the files that were pulled: as a new model, or for one that is still `known`."""
        try:
            await self._pin(pulled, known)
        except ConflictError:
            # Another proxy may have ended the same pull at this moment.
            await self._pin(pulled, known)

    async def _pin(self, pulled: ModelSpec, known: Model | None) -> None:
        async with self._editing:
            stored = self._state.model_specs.rows.get(pulled.name)
            if stored is None and known is None:
                await self._save(pulled, "model_added", "was pulled")
            elif stored and stored.files_id in (pulled.files_id, (known or pulled).files_id):
                spec = _with_findings(stored, pulled)
                if pulled.files_id != stored.files_id:
                    await self._state.model_specs.save_all(self._left_behind(stored.name))
                    now = time.time()
                    spec = structs.replace(spec, files_id=pulled.files_id, context_reset_at=now)
                await self._save(spec, "model_updated", "is pinned to the files that were pulled")
            else:
                message = f"{pulled.name} was changed during the pull, and stays so. Pull it again."
                raise ApiError(409, "store_conflict", message)

    async def unload(self, name: str) -> None:
        """Stop the model's replicas. A request loads one again, and `resume` all that it kept."""
        async with self._editing:
            spec = self.spec(self.get(name).served_by)
            kept = spec.settings.replicas or spec.suspended_replicas
            if spec.settings.is_attached and not spec.settings.replicas:
                message = f"{spec.name} is on attached servers. Only they can unload it."
                raise ApiError(409, "model_attached", message)
            ids = tuple(r.id for r in self._cluster.replicas.values() if r.spec.model == spec.name)
            settings = structs.replace(spec.settings, replicas=0)
            spec = structs.replace(spec, settings=settings, unloaded=ids, suspended_replicas=kept)
            await self._save(spec, "model_unloaded", "was unloaded")

    async def resume(self, name: str) -> None:
        """Restore the `replicas` that `unload` suspended."""
        async with self._editing:
            spec = self.spec(self.get(name).served_by)
            if kept := spec.suspended_replicas:
                settings = structs.replace(spec.settings, replicas=kept)
                spec = structs.replace(spec, settings=settings, suspended_replicas=0)
                await self._save(spec, "model_changed", "is kept loaded again")

    async def put(self, spec: ModelSpec) -> Model:
        """Store a model that needs no inspection, in the place of any that has its name."""
        async with self._editing:
            if spec.name not in self.models:
                return await self._save(spec, "model_added", "was added")
            self._undeclared(spec.name)
            return await self._save(spec, "model_changed", "was replaced")

    async def remove(self, name: str, *, hand_over: bool = False) -> None:
        """Remove a model. If it has variants, one of them takes over, or else it is refused."""
        async with self._editing:
            if (model := self.get(name)).name != name:
                raise _only_an_alias(name, model)
            spec = self._undeclared(name)
            heirs = self._handed_over(name) if hand_over else {}
            await self._delete(spec, heirs, lambda: self._check_changes({**heirs, name: None}))

    async def rewrite(self, wanted: Mapping[str, ModelSettings], gone: Iterable[str]) -> None:
        """Add, change and remove models for a file. All are checked before any is stored."""
        fresh, specs = {}, self._state.model_specs.rows
        for name, settings in wanted.items():
            known = specs.get(name)
            if not known or known.settings.sources != settings.sources:
                spec = ModelSpec(name, settings, known.created if known else time.time())
                with about_model(name):
                    fresh[name] = await self.resolved(spec) if self._cluster.sessions else spec
        async with self._editing:
            removed = {name: specs[name] for name in gone if name in specs}
            changed = {}
            for name, settings in wanted.items():
                # Another proxy may have stored the same source meanwhile.
                known = specs.get(name)
                is_known = known is not None and known.settings.sources == settings.sources
                spec = self.spec(name) if is_known or name not in fresh else fresh[name]
                if spec.settings.context != settings.context:
                    spec = structs.replace(spec, context_reset_at=time.time())
                spec = structs.replace(
                    spec, settings=settings, up_source=None, suspended_replicas=0
                )
                if spec != known:
                    changed[name] = spec
            after = {name: spec for name, spec in specs.items() if name not in removed} | changed
            # Clients make variants too, and one of theirs must not keep a file from being applied.
            heirs = {name: self._handed_over(name, [*removed, *wanted]) for name in removed}
            after |= {name: spec for each in heirs.values() for name, spec in each.items()}
            for name in (*changed, *removed):
                with about_model(name):
                    check_references(after, [name])
            for name, spec in changed.items():
                with about_model(name):
                    others = [each for each in after.values() if each is not spec]
                    check(self._state.model(spec), others)
                    self.check_typed(spec, _edited(spec, specs.get(name)))
            for spec in removed.values():
                await self._delete(spec, heirs[spec.name])
            for name, spec in changed.items():
                if name in specs:
                    await self._store(spec, "model_changed", "has new settings from its file")
                else:
                    await self._store(spec, "model_added", "was added by its file")
                for warning in self.warnings(spec):
                    log.warning(warning, model=name)

    def check_typed(
        self, spec: ModelSpec, typed: Collection[str] = ModelSettings.__struct_fields__
    ) -> None:
        check_typed(self._state.model(spec), typed, self._cluster.hosts)

    def warnings(self, spec: ModelSpec) -> list[str]:
        """Return what may be a mistake in its settings."""
        hosts = self._cluster.hosts
        unable = no_able_engine(self._state.model(spec), hosts.values())
        lost = spec.preset.not_carried if spec.preset else ()
        skipped = [f"Not carried from the registry: {each}." for each in lost]
        return (
            unknown_hosts(spec.settings.on, hosts)
            + unable
            + skipped
            + unattached(spec.settings, hosts)
        )

    def declared_in(self, name: str) -> list[str]:
        files = self._state.declarations.rows.values()
        return [each.place for each in files if name in each.models]

    async def resolved(self, spec: ModelSpec, host: str | None = None) -> ModelSpec:
        """Return the spec with the files that a host finds at its source."""
        if spec.settings.base is not None:
            return structs.replace(spec, manifest=None, header=None, files_id="", preset=None)
        found = await self.inspector.inspect(spec.settings, host)
        manifest, header, _ = found
        spec = structs.replace(spec, manifest=manifest, header=header, preset=preset_of(*found))
        return structs.replace(spec, files_id=_files_id(manifest), context_reset_at=time.time())

    async def inspected(self, spec: ModelSpec, host: str | None = None) -> ModelSpec:
        """As `resolved`, but a refusal suggests a source, and with no host nothing is read."""
        if not self._cluster.sessions:
            return spec
        try:
            return await self.resolved(spec, host)
        except ApiError as error:
            message = f"{error}{await self.inspector.suggestion(spec.settings.source)}"
            raise ApiError(error.status, error.code, message, param="source") from error

    def spec(self, name: str) -> ModelSpec:
        return self._state.model_specs.rows[self.get(name).name]

    def with_changes(self, name: str, changes: Mapping[str, object]) -> ModelSpec:
        """The spec that `change` would store, but for the files of a new source."""
        return self._applied(changes, None, self._undeclared(name))

    def tried(self, spec: ModelSpec, typed: Collection[str], *, is_new: bool) -> Model:
        """The model that a spec would be, if it passes the checks of saving."""
        self._check(spec, is_new=is_new)
        self.check_typed(spec, typed)
        return self._state.model(spec)

    def refuse_mistyped_host(self, typed: Mapping[str, object]) -> None:
        """For commands and the page. A file is read before its hosts join, so it is only warned."""
        refuse_mistyped(
            parse_settings({"source": "-", "on": typed.get("on")}).on, self._cluster.hosts
        )

    def _applied(
        self, changes: Mapping[str, object], up_source: str | None, spec: ModelSpec
    ) -> ModelSpec:
        settings = parse_settings(structs.asdict(spec.settings) | dict(changes))
        adapters = with_kept_secrets(settings.adapters, spec.settings.adapters)
        settings = structs.replace(settings, adapters=adapters)
        # Asking for "auto" again is asking for the context to be chosen again.
        if "context" in changes and self._state.model(spec).chosen_context:
            spec = structs.replace(spec, context_reset_at=time.time())
        if "replicas" in changes:
            spec = structs.replace(spec, suspended_replicas=0)
        if up_source and "draft" in changes:
            spec = structs.replace(spec, up_draft=settings.draft)
        if up_source and "projector" in changes:
            spec = structs.replace(spec, up_projector=settings.projector)
        return structs.replace(spec, settings=settings, up_source=up_source or spec.up_source)

    def _undeclared(self, name: str) -> ModelSpec:
        """Return the spec of a model that belongs to no configuration file."""
        spec = self.spec(name)
        if places := self.declared_in(spec.name):
            raise ApiError(
                409,
                "model_declared",
                f"{spec.name} belongs to {' and '.join(places)}. Change it there, and send that "
                "proxy SIGHUP. If the file is gone for good, run `outrider model release` first.",
            )
        return spec

    def _check(self, spec: ModelSpec, *, is_new: bool = False) -> None:
        others = [each for each in self.models.values() if is_new or each.name != spec.name]
        check(self._state.model(spec), others)
        self._check_changes({spec.name: spec})

    def _check_changes(self, changes: Mapping[str, ModelSpec | None]) -> None:
        after = {**self._state.model_specs.rows, **changes}
        check_references({name: spec for name, spec in after.items() if spec}, changes)

    def _handed_over(self, base: str, passed_over: Collection[str] = ()) -> Changes:
        """What lets a base's variants go on without it, but for those that a file declares."""
        variants = variants_of(base, self.models)
        free = [v for v in variants if v.name not in passed_over and not self.declared_in(v.name)]
        return handed_over(self.models[base], free)

    def _left_behind(self, name: str) -> Changes:
        """What lets a base's copies keep its present files, as they would in Ollama."""
        base = self.models[name]
        idle = structs.replace(base.settings, replicas=0)
        variants = variants_of(name, self.models)
        copies = [v for v in variants if not (v.settings.inherit or self.declared_in(v.name))]
        return handed_over(structs.replace(base, settings=idle, suspended_replicas=0), copies)

    async def _save(self, spec: ModelSpec, kind: str, what: str) -> Model:
        # Checked as it is stored, because another proxy may have just given a model that alias.
        return await self._store(spec, kind, what, lambda: self._check(spec))

    async def _store(
        self, spec: ModelSpec, kind: str, what: str, check: Callable[[], None] = lambda: None
    ) -> Model:
        await self._state.model_specs.save_all({spec.name: spec}, check)
        self._forget_failures(spec)
        self._events.record(kind, f"{spec.name} {what}", model=spec.name)
        self._cluster.changed()
        return self._state.model(spec)

    async def _delete(
        self, spec: ModelSpec, heirs: Changes, check: Callable[[], None] = lambda: None
    ) -> None:
        await self._state.model_specs.save_all({**heirs, spec.name: None}, check)
        self._forget_failures(spec)
        then = f", and its variant {next(iter(heirs))} has its files now" if heirs else ""
        self._events.record("model_removed", f"{spec.name} was removed{then}", model=spec.name)
        self._cluster.changed()

    def _forget_failures(self, spec: ModelSpec) -> None:
        """Let the model be tried again at once, since the operator may have mended the cause."""
        state = self._state
        for key, quarantine in list(state.quarantines.rows.items()):
            if quarantine.model == spec.name and not quarantine.needs_trial:
                state.quarantines.note(key, None)
        for key, each in list(state.footprints.rows.items()):
            if each.out_of_memory and each.files_id == spec.files_id:
                state.footprints.note(key, None)


@contextlib.contextmanager
def about_model(name: str) -> Iterator[None]:
    """Say which of a file's models is refused."""
    try:
        yield
    except ApiError as error:
        raise OutriderError(f"models.{without_secrets(name)[:80]}: {error}") from error


def _only_an_alias(alias: str, model: Model) -> ApiError:
    kept = " ".join(f"--alias {shlex.quote(e)}" for e in model.settings.aliases if e != alias)
    name = shlex.quote(model.name)
    return ApiError(
        409,
        "model_alias",
        f"{alias} is an alias of {model.name}, and nothing was removed. To drop the alias, run "
        f"`outrider model set {name} {kept or _NO_ALIASES}`. To remove the model, run "
        f"`outrider model rm {name}`.",
    )


def _edited(spec: ModelSpec, stored: ModelSpec | None) -> list[str]:
    """The names of the settings that differ from the stored ones."""
    before = structs.asdict(stored.settings) if stored else {}
    return [k for k, value in structs.asdict(spec.settings).items() if value != before.get(k)]


def _with_findings(spec: ModelSpec, fresh: ModelSpec) -> ModelSpec:
    return structs.replace(spec, manifest=fresh.manifest, header=fresh.header, preset=fresh.preset)


def _files_id(manifest: Manifest) -> str:
    # Until their checksums are known, files cannot be told from earlier ones of the same name.
    files = [file.sha256 or time.time() for file in manifest.files] or [time.time()]
    return digest_of(files, manifest.convert_to, manifest.converter)
