"""How much room an agent's settings give to saved prompts."""

from outrider_agent.engines.llama_cpp import tuning
from outrider_agent.prompts.store import Limits
from outrider_agent.settings import AgentSettings

_MIB, _GIB = 2**20, 2**30
# 32,000 tokens of an 8B model.
_PASSING_MIB = 4096


def prompt_limits(settings: AgentSettings) -> Limits:
    cap = settings.max_ram_mib
    return Limits(
        memory=tuning.prompt_cache_mib(settings.engine_arguments) * _MIB,
        passing=(_PASSING_MIB if cap is None else min(_PASSING_MIB, cap // 4)) * _MIB,
        disk=int(settings.prompt_cache_gib * _GIB),
        floor=int(settings.stage_floor_gib * _GIB),
        directory=settings.data_dir,
    )
