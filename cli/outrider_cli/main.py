"""The entry point."""

import io
import sys

import click

from outrider_cli.commands import (
    bench,
    chat,
    daemons,
    disk,
    doctor,
    engine,
    host,
    key,
    logs,
    model,
    model_pull,
    pause,
    plan,
    quarantine,
    rotate,
    state,
    status,
    usage,
)
from outrider_cli.text import printable
from outrider_protos.errors import OutriderError


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="outrider", message="%(version)s")
def outrider() -> None:
    """Serve language models from a mixed handful of GPU hosts, behind one OpenAI endpoint.

    Start with: outrider up HuggingFaceTB/SmolLM2-360M-Instruct
    """


for command in (
    daemons.up,
    daemons.proxy,
    daemons.agent,
    model.model,
    chat.chat,
    bench.bench,
    status.status,
    logs.logs,
    status.page,
    plan.plan,
    disk.disk,
    key.key,
    usage.usage,
    rotate.rotate,
    host.host,
    host.drain,
    host.undrain,
    pause.pause,
    pause.resume,
    quarantine.quarantine,
    engine.engine,
    doctor.doctor,
    state.state,
):
    outrider.add_command(command)
model.model.add_command(model_pull.pull)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name may hold characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="replace")
    try:
        outrider(prog_name="outrider")
    except OutriderError as error:
        sys.exit(f"Error: {printable(str(error), keep_lines=True)}")
