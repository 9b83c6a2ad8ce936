"""What a model's replicas can be asked for, whether they are engines or attached servers."""

from outrider_proxy.fleet.models import Model


def takes_token_ids(model: Model) -> bool:
    """Whether a prompt may be token ids. An engine with a projector takes only text."""
    # An attached server is taken to read images unless it says otherwise, and judges ids itself.
    return model.settings.is_attached or not (model.header and model.header.projector)


def unenforced_fields(model: Model) -> set[str]:
    """The fields of a request that some replica may accept and not obey."""
    return {"thinking_budget_tokens"} if model.settings.attached_names else set()
