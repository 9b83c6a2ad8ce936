"""A draft model is found, checked and fetched with its model."""

import pytest

from outrider_protos.errors import OutriderError
from outrider_protos.v1.model_pb2 import FILE_ROLE_DRAFT
from tests.support import model_files
from tests.support.drafting_models import TOKENS, write
from tests.support.model_files import Progress, gguf

hub = model_files.hub
library = model_files.library
models = model_files.models
store = model_files.store


@pytest.fixture
def weights(models):
    return str(write(models / "m.gguf", add_bos_token=True))


async def test_a_draft_on_the_hub_is_fetched_beside_local_weights(library, hub, weights, tmp_path):
    content = write(tmp_path / "d.gguf", tokens=[*TOKENS, "<pad>"]).read_bytes()
    hub.publish("org/small", {"small-Q8_0.gguf": content})
    found = await library.inspect(weights, draft="org/small")
    assert found.header.draft.vocabulary_size == len(TOKENS) + 1
    model = await library.fetch(found.manifest, Progress())
    assert model.components[FILE_ROLE_DRAFT].read_bytes() == content


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"tokens": [*TOKENS[:-1], "b"]}, "its token 260 is 'b', and the model's 'a'"),
        ({"tokens": TOKENS[:100]}, "it has 100 tokens, and the model 261"),
        ({"add_bos_token": False}, "the same BOS token"),
    ],
)
async def test_a_draft_with_another_vocabulary_is_refused(library, models, weights, changes, said):
    with pytest.raises(OutriderError, match="does not have the model's vocabulary") as refusal:
        await library.inspect(weights, draft=str(write(models / "d.gguf", **changes)))
    assert said in str(refusal.value)


async def test_a_file_that_is_no_language_model_is_no_draft(library, models, weights):
    (models / "d.gguf").write_bytes(gguf(architecture="clip"))
    with pytest.raises(OutriderError, match="not a whole language model"):
        await library.inspect(weights, draft=str(models / "d.gguf"))
