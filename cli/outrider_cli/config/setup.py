"""All that a daemon has been told, checked and made into settings."""

import contextlib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import msgspec
from click.core import ParameterSource

from outrider_cli import daemon_options
from outrider_cli.config import layering, sections
from outrider_cli.config.document import spelling
from outrider_cli.text import printable
from outrider_protos.errors import OutriderError
from outrider_protos.link import JoinToken, address, check_host_name
from outrider_proxy.fleet.models import ModelSettings

_MAY_BE_SECRET = re.compile(r"token$|key$|secret|password|redis|webhook|engine_(arg|env)")
_ORIGINS = {
    ParameterSource.COMMANDLINE: "flag",
    ParameterSource.ENVIRONMENT: "variable",
    ParameterSource.DEFAULT_MAP: "file",
}


class Setup:
    def __init__(self, context: click.Context) -> None:
        self.context = context
        self.given: Mapping[str, Any] = context.params
        self.file = layering.file_of(context)
        self.options = sections.options_of(context.command)
        self.has_proxy, self.has_agent = "agent_port" in self.given, "engine" in self.given
        with self._locating_errors():
            if self.has_proxy:
                self.proxy = daemon_options.proxy_settings(self.given)
            if self.has_agent:
                self.agent = daemon_options.agent_settings(self.given)
            if join := self.given.get("join"):
                self.proxies = daemon_options.proxy_addresses(join)
        with self._locating_errors("token"):
            token = self.given.get("token")
            self.token = JoinToken.decode(token) if token else None
        with self._locating_errors("name"):
            if name := self.given.get("name"):
                check_host_name(name)
        self.models: dict[str, ModelSettings] = {}
        if self.file and self.file.models:
            # An agent seldom needs it, and it brings much of the proxy along.
            from outrider_cli.config.models import read_models

            models = read_models(self.file.models, is_used=self.has_proxy)
            self.models = models if self.has_proxy else {}

    def origin(self, name: str) -> str | None:
        source = self.context.get_parameter_source(name)
        return _ORIGINS.get(source) if source else None

    def show(self) -> None:
        """Print what differs from the defaults, and where each value came from."""
        from outrider_proxy.fleet.urls import without_secrets

        for key, option in self.options.items():
            if option.name and (origin := self.origin(option.name)):
                value = self.given[option.name]
                is_hidden = _MAY_BE_SECRET.search(key) and not isinstance(value, Path | int)
                click.echo(f"{key} = {'(hidden)' if is_hidden else _literal(value)}  # {origin}")
        for name, settings in self.models.items():
            click.echo(f"[models.{_literal(name)}]")
            for field in msgspec.structs.fields(settings):
                if (value := getattr(settings, field.name)) != field.default:
                    is_source = value and field.name in ("source", "projector", "draft")
                    value = without_secrets(value) if is_source else value
                    if field.name == "adapters":
                        value = [without_secrets(each) for each in value]
                    is_long = field.name in ("chat_template", "system")
                    shown = f"({len(value):,} characters)" if is_long else _literal(value)
                    click.echo(f"  {field.name} = {shown}")
        for warning in self._warnings():
            click.echo(f"Warning: {printable(warning)}", err=True)
        click.echo("The settings are valid.")

    def _warnings(self) -> list[str]:
        """Warnings about pinned hosts that neither this process nor its running proxy knows."""
        from outrider_agent.app.daemon import default_host_name
        from outrider_cli.admin_client import AdminClient
        from outrider_cli.welcome import local_address
        from outrider_proxy.catalog.validation import unknown_hosts

        pins = [pin for each in self.models.values() for pin in each.on]
        if not (pins := [*pins, *self.given.get("on", ())]):
            return []
        hosts = {self.agent.name or default_host_name()} if self.has_agent else set()
        url = address(local_address(self.proxy.host), self.proxy.port)
        with contextlib.suppress(OutriderError):
            if (self.proxy.data_dir / "admin-key").exists():
                status = AdminClient(url, None, self.proxy.data_dir).call("GET", "status")
                hosts |= {each["name"] for each in status["hosts"]}
        return unknown_hosts(pins, hosts)

    @contextlib.contextmanager
    def _locating_errors(self, name: str = "") -> Iterator[None]:
        """Make an error about a flag name the file and key, if the value came from the file."""
        try:
            yield
        except (click.BadParameter, OutriderError) as error:
            if isinstance(error, click.BadParameter):
                name = spelling(str(error.param_hint))
            if not self.file or self.origin(name) != "file":
                raise
            problem = str(error)
            raise self.file.entries[name].error(problem[:1].upper() + problem[1:]) from None


def _literal(value: object) -> str:
    return printable(msgspec.json.encode(value, enc_hook=str).decode())
