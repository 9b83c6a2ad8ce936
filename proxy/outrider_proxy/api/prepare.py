"""Turns a chat or a completion into the bodies that engines get, one for each choice."""

from outrider_proxy.api import fallback
from outrider_proxy.api.images.client import decode_images
from outrider_proxy.api.openai.messages import Json
from outrider_proxy.api.openai.requests import MOST_CHOICES, Chat, Completion, Losses
from outrider_proxy.errors import invalid
from outrider_proxy.fleet.abilities import takes_token_ids, unenforced_fields
from outrider_proxy.fleet.models import Model
from outrider_proxy.http.middleware import Trace
from outrider_proxy.http.warnings import (
    IGNORED,
    RELAXED_ATTACHED,
    RELAXED_FORMAT,
    RELAXED_TOOLS,
    warn,
)
from outrider_proxy.routing.offload import off_loop, off_loop_if_large

# For a model whose first load has yet to choose its context.
_ANY_CONTEXT = 2**17


async def engine_bodies(asked: Chat | Completion, model: Model, trace: Trace) -> list[Json]:
    """Leaves a warning in the trace for whatever an engine will not obey."""
    has_ids = _has_token_prompt(asked)
    if has_ids and not takes_token_ids(model):
        message = f"{model.name} has a projector, so its engine takes no token ids. Send text."
        raise invalid(message, "prompt")
    # Token ids mean something only to models with this one's vocabulary.
    if not (has_ids or asked.logit_bias):
        fallback.allow(model)
    asked, losses = asked.with_defaults(fallback.settings_for(model)), Losses()
    run = off_loop if asked.has_schemas else off_loop_if_large
    bodies = await run(asked.for_engine, losses)
    warn(trace, IGNORED, losses.fields)
    warn(trace, RELAXED_TOOLS, losses.in_tools)
    warn(trace, RELAXED_FORMAT, losses.in_format)
    warn(trace, RELAXED_ATTACHED, unenforced_fields(model) & bodies[0].keys())
    for body in bodies:
        # Newer engines no longer take -1 for the whole context.
        for name in ("repeat_last_n", "dry_penalty_last_n"):
            if body.get(name) == -1:
                body[name] = model.context or _ANY_CONTEXT
    if isinstance(asked, Chat) and asked.has_images:
        asked.check_images(model)
        # The choices share their messages.
        await decode_images(bodies[0]["messages"])
    return bodies


def _has_token_prompt(asked: Chat | Completion) -> bool:
    prompts = asked.prompt if isinstance(asked, Completion) else ""
    return isinstance(prompts, list) and not all(isinstance(p, str) for p in prompts[:MOST_CHOICES])
