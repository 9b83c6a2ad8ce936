"""`outrider bench`."""

import json
from typing import TYPE_CHECKING

import click

from outrider_cli import options

if TYPE_CHECKING:
    from outrider_cli.admin_client import AdminClient


@click.command()
@click.argument("model")
@options.as_json
@options.admin
def bench(proxy: "AdminClient", model: str, as_json: bool) -> None:
    """Measure MODEL where it runs, with and without speculation, and say which --draft to keep.

    It runs temporary copies of the model, and changes no setting. Where they do not fit beside it,
    they take the place of one of its replicas meanwhile.
    """
    from outrider_cli import tables
    from outrider_cli.bench import measuring, report

    result = report.summary(*measuring.measure(proxy, model))
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        tables.console().print(report.render(result))
