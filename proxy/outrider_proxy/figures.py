"""Measurements as messages give them."""


def figure(value: float) -> str:
    """Three significant digits. The format `.3g` alone gives 1,780 as 1.78e+03."""
    return f"{float(f'{value:.3g}'):,g}"
