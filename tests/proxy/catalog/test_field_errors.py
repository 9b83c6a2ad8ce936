"""A refused setting is named, and explained in plain words."""

import pytest

from outrider_proxy.catalog.field_errors import converted
from outrider_proxy.catalog.validation import parse_settings, refuse_mistyped
from outrider_proxy.errors import ApiError
from outrider_proxy.store.state import Terms

HOSTS = ("attic", "Garage", "gpu1", "rack-a")


@pytest.mark.parametrize(
    ("given", "field", "message"),
    [
        ({"slots": 300}, "slots", "--slots takes a whole number from 1 up to 256."),
        ({"prefer": "fast"}, "prefer", "--prefer takes one of fewest-gpus, speed."),
        ({"aliases": [1]}, "aliases", "--alias takes a list, each a text."),
        ({"slot": 1}, "slot", "There is no setting 'slot'. Did you mean slots?"),
        ({"defaults.top_p": 2}, "defaults.top_p", "--default top_p takes a number from 0 up to 1."),
        ({"defaults": {"topp": 1}}, "defaults.topp", "Did you mean top_p?"),
        (
            {"defaults": {"chat_template_kwargs": {"a": []}}},
            "defaults.chat_template_kwargs",
            "JSON",
        ),
        ({"source": None}, "source", "SOURCE takes a text of 1 to 4,096 characters."),
    ],
)
def test_a_refusal_names_the_field_and_what_it_takes(given, field, message):
    with pytest.raises(ApiError) as refusal:
        parse_settings({"source": "a/b"} | given)
    assert refusal.value.param == field
    assert message in str(refusal.value)


def test_a_term_of_a_key_is_refused_in_the_same_way():
    with pytest.raises(ApiError, match="--priority takes a whole number from -10 up to 10"):
        converted({"priority": 11}, Terms)


def test_one_default_is_changed_or_dropped_and_the_others_stay():
    before = {"source": "a/b", "defaults": {"top_p": 0.5, "seed": 7}}
    defaults = parse_settings(before | {"defaults.top_p": None, "defaults.top_k": 9}).defaults
    assert (defaults.top_p, defaults.top_k, defaults.seed) == (None, 9, 7)


@pytest.mark.parametrize(("pin", "meant"), [("atic", "attic"), ("garage:0", "Garage")])
def test_a_near_miss_of_a_host_is_refused_with_that_hosts_name(pin, meant):
    with pytest.raises(ApiError, match=f"Did you mean {meant}"):
        refuse_mistyped(["gpu1", "gpu2", "rack-b", "cellar", pin], HOSTS)
