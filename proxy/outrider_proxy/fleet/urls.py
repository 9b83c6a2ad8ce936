"""URLs as they may be shown, stored and passed on."""

import re


def without_secrets(source: str) -> str:
    """Return the source without a URL's credentials and query, which may be secret."""
    return re.sub(r"^(https?://)(?:[^/]*@)?([^?#]*).*", r"\1\2", source, flags=re.I | re.S)


def with_kept_secrets(given: tuple[str, ...], stored: tuple[str, ...]) -> tuple[str, ...]:
    """Return an edited list of sources, in which those left as they were shown keep their secrets.

    Giving the whole list as it is shown is no edit of another item, and so drops them.
    """
    whole = {without_secrets(each): each for each in stored}
    return given if given == tuple(whole) else tuple(whole.get(each, each) for each in given)
