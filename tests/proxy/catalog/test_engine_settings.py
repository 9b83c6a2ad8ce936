"""A model's engine and its arguments: what may be typed, and where such a model may run."""

import re
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner
from msgspec.structs import replace

from outrider_agent.engines.kinds import KINDS
from outrider_cli.main import outrider
from outrider_protos import engine_flags
from outrider_proxy.catalog.engine_settings import no_able_engine
from outrider_proxy.catalog.validation import check, check_typed, parse_settings
from outrider_proxy.errors import ApiError
from outrider_proxy.estimate.workload import Workload
from outrider_proxy.fleet.header import HeaderValue, ModelHeader
from outrider_proxy.fleet.hosts import EngineBuild
from outrider_proxy.fleet.models import RunConfig, digest_of
from outrider_proxy.placement.sizing import workload_of
from tests.support import fleets, hollow
from tests.support.programs import program

DOCS = Path(__file__).parents[3] / "docs"
YARN = ("--rope-scaling yarn", "--rope-scale 4.0")


def stored(*arguments):
    return parse_settings({"source": "a/b", "engine_args": arguments}).engine_args


def refusal(*arguments):
    with pytest.raises(ApiError) as raised:
        stored(*arguments)
    assert (raised.value.status, raised.value.param) == (400, "engine_args")
    return str(raised.value)


@pytest.mark.parametrize(
    "typed",
    [
        ["--temp", "0.5", "--threads", "-1", "--mlock"],
        ["--temperature=0.5", "-t", "-1", "--mlock", "--jinja"],
        ["--temp 0.9 --temp .5 -t -1 --mlock"],
        ["  # for coding\n--temp '0.5' \\\n  --threads=-1\r\n--mlock\n", ""],
        ["temp=0.5", "threads=-1", "--mlock"],
    ],
)
def test_every_way_of_typing_flags_is_stored_alike(typed):
    assert stored(*typed) == ("--temp 0.5", "--threads -1", "--mlock")


@pytest.mark.parametrize(
    "typed",
    [
        ["--chat-template-kwargs", '{"a": "it\'s so"}'],
        ['--chat-template-kwargs={"a": "it\'s so"}'],
        ['--chat-template-kwargs "{\\"a\\":\\"it\'s so\\"}"'],
    ],
)
def test_a_value_keeps_its_spaces_and_quotes_also_when_it_is_stored_again(typed):
    assert stored(*stored(*typed)) == stored(*typed)
    flags = engine_flags.parse_flags(stored(*typed))
    assert flags == {"--chat-template-kwargs": '{"a": "it\'s so"}'}


def test_a_pasted_command_is_refused_with_advice_for_each_flag_and_without_its_secrets():
    message = refusal(
        "llama-server --port ${PORT} -m /m.gguf -c 8192 -ngl 99 --lora a.gguf --temp 0.6 "
        "--cache-ram 4096 --swa-full --log-file /tmp/x --api-key sk-hunter2 --grammar-file g"
    )
    for advice in ("not a flag", "no port", "SOURCE", "--context", "--on", "--adapter", "caches"):
        assert advice in message
    assert "--swa-full is refused: it changes the memory" in message
    assert "hunter2" not in message
    assert "--temp" not in message


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--rope-scal 4", "Did you mean --rope-scale?"),
        ("--rope-scale 0", "from 1 to 1024"),
        ("--temp nan", "a number from 0"),
        ("--top-k 0.5", "a whole number"),
        ("--temp", "takes one value"),
        ("--temp --mlock", "takes one value"),
        ("--mlock 1", "takes no value"),
        ("--reasoning-budget-message 'so", "not closed"),
        ("--chat-template-kwargs [1]", "JSON object"),
        ("--rope-scale 2 --rope-freq-scale 0.25", "one setting"),
        ("model.path=m.gguf", "names a file"),
        ("--ctx_size=4", "--context"),
    ],
)
def test_a_mistake_is_named(typed, said):
    assert said in refusal(typed)


def test_no_flag_of_the_real_server_that_takes_a_file_or_an_address_is_allowed():
    text = subprocess.run(
        [program("llama-server"), "--help"], capture_output=True, text=True
    ).stdout
    found = re.findall(r"(?m)^(-[\w-]+(?:, +-[\w-]+)*) (?:FNAME|FILE|PATH|URL|HOST|PORT)", text)
    assert len(found) > 20
    for flag in re.split(r"[, ]+", " ".join(found)):
        assert re.search("is refused|not a flag that", refusal(flag, "1"))


def test_an_engine_is_named_by_its_kind():
    assert KINDS == engine_flags.ENGINE_KINDS
    assert parse_settings({"source": "a/b", "engine": "Llama-Server"}).engine == "llama-server"
    assert parse_settings({"source": "a/b", "engine": "auto"}).engine is None
    with pytest.raises(ApiError, match="one of xllamacpp"):
        parse_settings({"source": "a/b", "engine": "llama-server=/bin/sh"})


def test_only_yarn_permits_a_longer_context_and_no_longer_than_its_scale():
    def check(context, *arguments, header="llama3-8b-q4_k_m"):
        model = fleets.model(header, context=context, engine_args=stored(*arguments))
        check_typed(model, ["engine_args"], {})
        return model.context

    assert check(32768, *YARN) == 32768
    assert check(16384, "--rope-scaling yarn --rope-freq-scale 0.5") == 16384
    for arguments in ([], ["--rope-scale 4"], ["--rope-scaling yarn"]):
        with pytest.raises(ApiError, match="trained for 8,192"):
            check(8193, *arguments)
    with pytest.raises(ApiError, match="takes 16,384"):
        check(32768, *YARN, "--yarn-orig-ctx 4096")
    header = hollow.header("llama3-8b-q4_k_m")
    original = HeaderValue("rope.scaling.original_context_length", (1024,))
    with pytest.raises(ApiError, match="takes 4,096"):
        check(8192, *YARN, header=replace(header, values=(*header.values, original)))


def test_the_physical_batch_is_budgeted_and_an_embedding_model_has_none_to_choose():
    def compute(line):
        return workload_of(fleets.model(engine_args=stored(line)), 8192, 1).estimate.compute

    assert compute("-b 4096 -ub 2048") == pytest.approx(4 * compute(""), rel=0.02)
    assert compute("-b 4096") == compute("")
    assert compute("-b 256 -ub 2048") == compute("-ub 256") < compute("")
    with pytest.raises(ApiError, match="in place of -b and -ub"):
        check(fleets.model(pooling="mean", engine_args=stored("-ub 8192")), [])


def test_other_settings_replace_replicas_and_none_keep_the_digest_of_the_first_release():
    plain = fleets.model()
    first = (None, None, "f16", True, None, None, (), "fewest-gpus", False)
    assert plain.digest == digest_of(plain.files_id, *first)
    others = (fleets.model(engine="xllamacpp"), fleets.model(engine_args=YARN))
    assert len({each.digest for each in (plain, *others)}) == 3


def with_adapter(tensors):
    header = hollow.header("llama3-8b-q4_k_m")
    return fleets.model(replace(header, adapters=(ModelHeader("llama", tensors=tensors),)))


@pytest.mark.parametrize(
    ("model", "unable", "said"),
    [
        (fleets.model(engine="llama-server"), {"kind": "xllamacpp"}, "--engine is llama-server"),
        (fleets.model(engine_args=YARN), {"takes_settings": False}, "too old"),
        (with_adapter({}), {"takes_settings": False}, "too old"),
        (fleets.model(engine_args=YARN), {"lacks_flags": ("--rope-scale",)}, "take --rope-scale"),
    ],
)
def test_a_model_runs_only_on_a_build_that_obeys_its_settings(model, unable, said):
    able = EngineBuild("cpu", "llama-server")
    attic = fleets.host("attic", builds=(replace(able, **unable),))
    cellar = fleets.host("cellar", builds=(able,))
    assert fleets.placed(model, fleets.fleet(attic)) is None
    assert said in no_able_engine(model, [attic])[0]
    assert fleets.placed(model, fleets.fleet(attic, cellar)) == ("cellar",)
    assert no_able_engine(model, [attic, cellar]) == []


def test_an_adapter_is_budgeted_beside_the_layers_that_it_changes():
    mib = {"blk.0.attn_q": 1, "blk.31.attn_q": 2, "output": 4, "token_embd": 8}
    model = with_adapter({f"{name}.weight.lora_a": size << 20 for name, size in mib.items()})
    plain, tuned = (Workload(each, RunConfig(4096, 1)) for each in (fleets.model(), model))
    for measure, more in (
        (lambda each: each.whole.need(0, 16, first=True), 1),
        (lambda each: each.whole.need(16, 33, first=False), 6),
        (lambda each: each.ram_mib(1), 9),
        (lambda each: each.ram_mib(33), 15),
    ):
        assert measure(tuned) - measure(plain) == pytest.approx(more)


def test_the_manual_lists_the_flags_that_are_allowed():
    page = (DOCS / "engines.md").read_text()
    rows = re.findall(r"(?m)^\|.*\| (?:Yes|No) \|$", page)
    assert set(re.findall(r"`(--[\w-]+)`", "".join(rows))) == set(engine_flags.FLAGS)


def test_the_example_for_people_from_llama_swap_is_a_valid_configuration(tmp_path):
    page = (DOCS / "migrating.md").read_text()
    (file := tmp_path / "outrider.toml").write_text(re.search(r"```toml\n(.*?)```", page, re.S)[1])
    result = CliRunner().invoke(outrider, ["up", "--config", str(file), "--check"])
    assert '"--rope-scale 4.0"' in result.stdout, result.output
    assert 'adapters = ["/models/legal.gguf"]' in result.stdout
