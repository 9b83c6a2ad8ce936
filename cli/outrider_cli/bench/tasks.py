"""What a benchmark asks: answers that repeat their prompt, and answers that do not."""

from collections.abc import Sequence

_CODE = '''def read_prices(path):
    """Return each item's price in cents, by its name."""
    prices = {}
    with open(path, encoding="utf-8") as file:
        for number, line in enumerate(file, start=1):
            if not line.strip() or line.startswith("#"):
                continue
            name, separator, amount = line.partition("=")
            if not separator:
                raise ValueError(f"line {number} has no equals sign")
            prices[name.strip()] = round(float(amount) * 100)
    if not prices:
        raise ValueError("the file lists nothing")
    return prices
'''
_PROSE = (
    "The ferry leaves the north pier at seven on Monday, and calls at three islands before noon. "
    "Passengers with bicycles should board first, since the lower deck is closed once the cars are "
    "on. Tickets are sold at the kiosk beside the lighthouse, but not on board. In strong wind the "
    "captain may leave out the smallest island, whose harbour has no breakwater. Dogs travel free "
    "if they stay on a lead, and hot drinks are served until the last stop. The return trip "
    "begins at four, and reaches the town in time for the evening train."
)

TASKS: dict[str, Sequence[str]] = {
    "edits": (
        f"```python\n{_CODE}```\nChange the encoding from utf-8 to ascii. Give the whole code.",
        f"{_PROSE}\n\nRepeat the text above word for word, but change Monday to Friday.",
    ),
    "questions": (
        "Explain why the sky is blue by day and red at sunset.",
        "How does a refrigerator keep food cold? Answer in detail.",
        "Write a short story about a lighthouse keeper who finds a letter.",
        "What should I think about before I adopt a dog?",
        "Describe how a bank decides whether to grant a loan.",
        "Why did people begin to live in cities? Give the main reasons.",
    ),
}


def prompt(task: str, round_number: int) -> str:
    prompts = TASKS[task]
    return prompts[round_number % len(prompts)]
