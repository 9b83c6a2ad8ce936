"""Settings of llama.cpp's server whose defaults do not suit a shared host."""

import re
from collections.abc import Sequence

# For the host's saved prompts, in RAM. The engine's own cache, of 8 GiB by default, is off.
PROMPT_CACHE_MIB = 256
# Each copies a slot's recurrent or sliding-window state to RAM. The default is 32.
CHECKPOINTS_PER_SLOT = 4
# Buffer sizes are logged from 4, prompts from 5.
VERBOSITY = 4

_CACHE_ARGUMENT = re.compile(r"(?:--cache-ram |-cram |cache_ram_mib=)(\d+)")


def prompt_cache_mib(arguments: Sequence[str]) -> int:
    """The size of the agent's prompt cache: the operator's figure for the engine's, or ours."""
    given = _CACHE_ARGUMENT.findall(" ".join(arguments))
    return int(given[-1]) if given else PROMPT_CACHE_MIB
