"""Models: the spec that the operator gives, the status that the leader adds, and both as one."""

import hashlib
from functools import cached_property
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, structs

from outrider_proxy.fleet.attached import PREFIX
from outrider_proxy.fleet.bench import BenchLease
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.sampling import Defaults
from outrider_proxy.fleet.speculation import DraftKind, kind_of
from outrider_proxy.fleet.yarn import scaled_context

KvType = Literal["f32", "f16", "bf16", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl"]
Pooling = Literal["mean", "cls", "last", "rank"]
_Count = Annotated[int, Meta(ge=0, le=1000)]
_Source = Annotated[str, Meta(min_length=1, max_length=4096)]
_Argument = Annotated[str, Meta(max_length=16 * 1024)]
_Speed = Annotated[float, Meta(gt=0, le=1e9)]

# What the source of a variant begins with.
VARIANT = "model:"


class RunConfig(Struct, frozen=True):
    """The settings that decide how much memory a replica takes."""

    # With 0, an attached server chooses.
    context: int = 0
    slots: int = 1
    kv_type: KvType = "f16"
    flash_attention: bool = False
    pooling: Pooling | None = None
    # The most tokens that the engine computes at once. With 0 the agent chooses, up to 512.
    ubatch: int = 0
    draft: DraftKind = ""
    # The most tokens that are guessed for one step of one request.
    draft_tokens: int = 0


class ModelFile(Struct, frozen=True):
    name: str
    location: str
    size: int = 0
    sha256: str = ""
    role: Literal["weights", "projector", "adapter", "draft"] = "weights"

    @property
    def is_remote(self) -> bool:
        return "://" in self.location


class Manifest(Struct, frozen=True):
    source: str
    revision: str = ""
    files: tuple[ModelFile, ...] = ()
    convert_to: str = ""
    converter: int = 0
    architecture: str = ""

    @property
    def is_pinned(self) -> bool:
        return all(file.sha256 for file in self.files)

    @property
    def is_path(self) -> bool:
        return not all(file.is_remote for file in self.files)


class ModelSettings(Struct, frozen=True, forbid_unknown_fields=True):
    """What `outrider model add` takes. None leaves the choice to the scheduler.

    A field here is also a key of the configuration file and of the admin API, and is stored. A new
    one needs a default, and an option in the command line's `model_options.py`.
    """

    source: _Source
    context: Annotated[int, Meta(ge=64, le=2**24)] | None = None
    slots: Annotated[int, Meta(ge=1, le=256)] | None = None
    replicas: _Count = 0
    max_replicas: _Count | None = None
    on: tuple[str, ...] = ()
    prefer: Literal["fewest-gpus", "speed"] = "fewest-gpus"
    priority: Annotated[int, Meta(ge=-1000, le=1000)] = 0
    aliases: tuple[str, ...] = ()
    kv_type: KvType = "f16"
    flash_attention: bool = True
    chat_template: Annotated[str, Meta(min_length=1, max_length=256 * 1024)] | None = None
    pooling: Pooling | None = None
    gpu_only: bool = False
    min_speed: _Speed | None = None
    min_prompt_speed: _Speed | None = None
    idle_seconds: Annotated[float, Meta(ge=0, le=1e9)] = 900
    defaults: Defaults = Defaults()
    # For a chat that brings no system message.
    system: Annotated[str, Meta(max_length=256 * 1024)] | None = None
    # Whether a variant takes the system prompt and the defaults that it lacks from its base.
    inherit: bool = True
    # The model that answers while this one can get no replica.
    fallback: Annotated[str, Meta(min_length=1, max_length=1024)] | None = None
    # The source of a projector to use in place of the model's own, or "none".
    projector: _Source | None = None
    # The sources of LoRA adapters to add to the model's own, which "none" drops.
    adapters: Annotated[tuple[_Source, ...], Meta(max_length=8)] = ()
    # Only builds of this kind may run it.
    engine: Annotated[str, Meta(min_length=1, max_length=4096)] | None = None
    # Once checked, each item is one flag under its full name, with its value.
    engine_args: Annotated[tuple[_Argument, ...], Meta(max_length=256)] = ()
    # The names of attached servers' models that serve it too.
    attached: Annotated[tuple[str, ...], Meta(max_length=16)] = ()
    # What guesses tokens ahead: "ngram", "mtp", or the source of a draft model.
    draft: _Source | None = None

    @property
    def is_attached(self) -> bool:
        """Whether only attached servers serve it."""
        return self.source.startswith(PREFIX)

    @property
    def attached_names(self) -> tuple[str, ...]:
        names = (self.source, *self.attached) if self.is_attached else self.attached
        return tuple(each.removeprefix(PREFIX) for each in names)

    @property
    def sources(self) -> str:
        """All that decides which files the model has."""
        draft = ["", self.draft_source] if self.draft_source else []
        return "\0".join([self.source, self.projector or "", *self.adapters, *draft]).rstrip("\0")

    @property
    def draft_kind(self) -> DraftKind:
        return kind_of(self.draft)

    @property
    def draft_source(self) -> str | None:
        return self.draft if self.draft_kind == "model" else None

    @property
    def base(self) -> str | None:
        """For a variant, the name of the model whose engines it uses."""
        return self.source.removeprefix(VARIANT) if self.source.startswith(VARIANT) else None

    @property
    def most_replicas(self) -> int:
        return max(self.replicas, self.max_replicas or 1)


class Preset(Struct, frozen=True):
    """The settings that came with a model from Ollama's registry."""

    system: str | None = None
    defaults: Defaults = Defaults()
    context: int | None = None
    # In words, what else came with it.
    not_carried: tuple[str, ...] = ()

    def under(self, given: ModelSettings) -> ModelSettings:
        """The operator's settings, with these for any that are left out."""
        own = {k: value for k, value in structs.asdict(given.defaults).items() if value is not None}
        return structs.replace(
            given,
            system=self.system if given.system is None else given.system,
            defaults=structs.replace(self.defaults, **own),
            context=given.context or self.context,
        )


class ModelSpec(Struct, frozen=True):
    """The stored record that the catalog writes: settings, and the files that they stand for."""

    name: str
    settings: ModelSettings
    created: float = 0
    # Both are None until some host has inspected the source.
    manifest: Manifest | None = None
    header: ModelHeader | None = None
    # Names the files for as long as they stay the same; measurements are filed under it.
    files_id: str = ""
    # When the context was last left to be chosen afresh. A choice from before then is void.
    context_reset_at: float = 0
    # What `outrider up` was given. If it is a path, later runs of `up` may still open it.
    up_source: str | None = None
    up_projector: str | None = None
    # The ids of the replicas that the operator last unloaded. Whichever proxy leads stops them.
    unloaded: tuple[str, ...] = ()
    # The `replicas` that an unload set to 0, and that a load restores.
    suspended_replicas: int = 0
    preset: Preset | None = None
    up_draft: str | None = None
    # Set if this is a temporary copy that `outrider bench` measures.
    bench: BenchLease | None = None


class ModelStatus(Struct, frozen=True):
    """The stored record that the leader writes. It is void once the spec has other files."""

    files_id: str
    # Of each file, as the first host found them, where the source gave none.
    checksums: tuple[str, ...] = ()
    # The context that Outrider chose. It grows where that costs nothing, and never shrinks.
    chosen_context: int | None = None
    # As the spec had it when the context was chosen.
    context_reset_at: float = 0
    # Of the first attached server that made embeddings for it: see `Attachment`.
    fingerprint: tuple[float, ...] = ()


class Model(ModelSpec, frozen=True, dict=True):
    """A spec with its status applied. It is only read, and never stored."""

    chosen_context: int | None = None
    fingerprint: tuple[float, ...] = ()
    # A variant's settings as they were given. `settings` has them laid over its base's.
    own: ModelSettings | None = None

    @property
    def base(self) -> str | None:
        return self.own.base if self.own else None

    @property
    def served_by(self) -> str:
        """The name that its replicas and its queue go by."""
        return self.base or self.name

    @classmethod
    def of(cls, spec: ModelSpec, status: ModelStatus | None) -> "Model":
        model = cls(*structs.astuple(spec))
        if spec.preset:
            model = structs.replace(model, settings=spec.preset.under(spec.settings))
        if status is None or status.files_id != spec.files_id:
            return model
        model = structs.replace(model, fingerprint=status.fingerprint)
        if status.context_reset_at == spec.context_reset_at:
            model = structs.replace(model, chosen_context=status.chosen_context)
        if spec.manifest and len(status.checksums) == len(spec.manifest.files):
            pairs = zip(spec.manifest.files, status.checksums, strict=True)
            files = tuple(structs.replace(file, sha256=sha256) for file, sha256 in pairs)
            model = structs.replace(model, manifest=structs.replace(spec.manifest, files=files))
        return model

    @cached_property
    def longest_context(self) -> int:
        """What it was trained for, or what YaRN makes of that; 0 while that is unknown."""
        if self.header is None:
            return 0
        scaled = scaled_context(self.settings.engine_args, self.header)
        return scaled or self.header.integer("context_length")

    @property
    def context(self) -> int | None:
        """Tokens per request: no more than the longest, which is all that engines serve."""
        context = self.settings.context or self.chosen_context
        return self.longest_context if context and 0 < self.longest_context < context else context

    @cached_property
    def digest(self) -> str:
        """A hash that changes when running replicas are no longer what the operator asked for."""
        given = self.settings
        return digest_of(
            self.files_id,
            *(given.context, given.slots, given.kv_type, given.flash_attention, given.pooling),
            *(given.chat_template, given.on, given.prefer, given.gpu_only),
            # Only if set, so that the replicas of an earlier release keep their digest.
            *filter(None, (given.engine, given.engine_args, given.draft_kind)),
        )


def digest_of(*parts: object) -> str:
    return hashlib.sha256(msgspec.json.encode(parts)).hexdigest()[:16]
