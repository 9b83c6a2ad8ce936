import pytest

from outrider_proxy.figures import figure


@pytest.mark.parametrize(
    ("value", "text"),
    [(0.04567, "0.0457"), (12.0, "12"), (123.4, "123"), (999.7, "1,000"), (1784, "1,780")],
)
def test_a_figure_has_three_digits_and_no_exponent(value, text):
    assert figure(value) == text
