"""`outrider model`."""

import json
from typing import TYPE_CHECKING, Any

import click

from outrider_cli import model_options, options
from outrider_cli.text import printable

if TYPE_CHECKING:
    from outrider_cli.admin_client import AdminClient


@click.group()
def model() -> None:
    """Add, change, show, load and remove models."""


@model.command()
@click.argument("name")
@click.argument("source")
@model_options.serving
@model_options.placement
@options.admin
def add(proxy: "AdminClient", name: str, source: str, **settings: Any) -> None:
    """Serve SOURCE as NAME.

    SOURCE is a Hugging Face repository (owner/repo, owner/repo:Q4_K_M, owner/repo/file.gguf), the
    URL of a GGUF file, the path of one inside some agent's --models-dir, or ollama:NAME:TAG for a
    model in some agent's Ollama store or in Ollama's registry. attached:NAME is that model on every
    attached server. `outrider model ls --available` lists what the hosts hold.

    model:BASE is a variant: its own --system and --default, on the engines of the model BASE.
    """
    body = {"name": name, "source": model_options.absolute(source), **model_options.given(settings)}
    added = proxy.call("POST", "models", body=body)
    _warn(added)
    if added.get("base"):
        then = f"It runs on the engines of {printable(added['base'])}."
    elif added["source"].startswith("attached:"):
        then = "The attached servers that have it serve it: see `outrider status`."
    elif not added["files"]:
        then = "No host is connected, so its source will be checked when one joins."
    elif added["settings"]["replicas"]:
        then = "It is loading: follow it with `outrider status`."
    else:
        then = "The first request loads it."
    click.echo(f"Added {printable(name)}. {then}")


@model.command("set")
@click.argument("name")
@options.flag("--source", metavar="SOURCE", help="Serve other files under this name.")
@model_options.serving
@model_options.placement
@options.admin
def change(proxy: "AdminClient", name: str, **settings: Any) -> None:
    """Change a model's settings. "auto" restores a number's default."""
    changes = model_options.given(settings)
    if not changes:
        raise click.UsageError("Give at least one setting to change.")
    if "source" in changes:
        changes["source"] = model_options.absolute(changes["source"])
    _report("Changed", proxy.call("PATCH", "models", name, body=changes))


@model.command()
@click.argument("name")
@options.admin
def update(proxy: "AdminClient", name: str) -> None:
    """Pin a model to the files that its source has now."""
    _report("Updated", proxy.call("POST", "models", name, "update"))


@model.command()
@options.flag("--available", is_flag=True, help="List the GGUF files that the hosts hold instead.")
@options.as_json
@options.admin
def ls(proxy: "AdminClient", available: bool, as_json: bool) -> None:
    """List the models."""
    from outrider_cli import available_models, tables

    if available:
        available_models.show_available(proxy, as_json=as_json)
        return
    models = proxy.call("GET", "status")["models"]
    if as_json:
        click.echo(json.dumps(models, indent=2))
    elif not models:
        click.echo("No models. Add one with `outrider model add NAME SOURCE`.")
    else:
        ready = {m["name"]: sum(r["state"] == "ready" for r in m["replicas"]) for m in models}
        rows = [
            (
                each["name"],
                each["source"],
                tables.number(sum(file["size"] for file in each["files"]) >> 20 or None, " MiB"),
                each["context"] or "auto",
                ready.get(each.get("base") or each["name"]),
                ", ".join(each["settings"]["aliases"]) or None,
            )
            for each in models
        ]
        headings = ("NAME", "SOURCE", "DOWNLOAD", "CONTEXT", "LOADED", "ALIASES")
        tables.console().print(tables.table(headings, rows))


@model.command()
@click.argument("name")
@options.as_json
@options.admin
def show(proxy: "AdminClient", name: str, as_json: bool) -> None:
    """Show what a model is, its settings and files, and where it runs."""
    from outrider_cli import model_view, tables

    found = proxy.call("GET", "models", name)
    if as_json:
        click.echo(json.dumps(found, indent=2))
    else:
        tables.console().print(model_view.render(found))


@model.command()
@click.argument("name")
@options.admin
def load(proxy: "AdminClient", name: str) -> None:
    """Load a model now, as a request would, and wait until it is ready.

    It stays for its --idle-seconds, or for good if it has --replicas.
    """
    from outrider_cli import model_loading

    model_loading.load(proxy, name)


@model.command()
@click.argument("name")
@options.admin
def unload(proxy: "AdminClient", name: str) -> None:
    """Free a model's memory, once its running requests have finished.

    The next request loads it again. Its --replicas is suspended until `outrider model load`.
    """
    from outrider_cli import model_loading

    model_loading.unload(proxy, name)


@model.command("import")
@click.argument("store", type=click.Choice(["ollama"]), metavar="ollama")
@options.flag("--from", "host", metavar="HOST", help="Only from this host's store.")
@options.as_json
@options.admin
def import_(proxy: "AdminClient", store: str, host: str | None, as_json: bool) -> None:
    """Add every model in the hosts' Ollama stores, with its name, parameters and system prompt.

    The files are used where they lie. A model that exists already is left as it is.
    """
    from outrider_cli import available_models

    available_models.import_ollama(proxy, host, as_json=as_json)


@model.command()
@click.argument("name")
@options.admin
def rm(proxy: "AdminClient", name: str) -> None:
    """Remove a model. Requests in flight finish, and `outrider disk prune` deletes its files."""
    keys = proxy.call("GET", "keys")["keys"]
    proxy.call("DELETE", "models", name)
    click.echo(f"Removed {printable(name)}.")
    for key in keys:
        if name in (models := set(key.get("resolved_models", {}).values())):
            left = "keeps its other models" if models - {name, None} else "can call no model now"
            remedy = f"To change that: outrider key set {key['name']} --model NAME"
            click.echo(f"The key {key['name']} was limited to it, and {left}. {remedy}", err=True)


@model.command()
@click.argument("name")
@options.admin
def release(proxy: "AdminClient", name: str) -> None:
    """Take a model from a configuration file that is gone for good."""
    proxy.call("POST", "models", name, "release")
    click.echo(f"No file owns {printable(name)} now. One that still declares it will take it back.")


def _warn(model: dict[str, Any]) -> None:
    for warning in model.get("warnings", ()):
        click.echo(f"Warning: {printable(warning)}", err=True)


def _report(verb: str, model: dict[str, Any]) -> None:
    _warn(model)
    replaced = any(each["outdated"] for each in model["replicas"])
    then = " Its replicas are being replaced: follow that with `outrider status`." * replaced
    click.echo(f"{verb} {printable(model['name'])}.{then}")
