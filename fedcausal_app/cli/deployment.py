"""`fedcausal deploy` and `fedcausal doctor`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fedcausal_app.cli.flags import flag
from fedcausal_app.common.names import counted, printable
from fedcausal_app.errors import RunError
from fedcausal_app.stored.files import user_path

app = typer.Typer(
    help="Set up and run a federation on real machines.",
    rich_markup_mode=None,
    suggest_commands=False,
)

Folder = Annotated[Path, typer.Argument(help="The deployment's folder.")]
Mode = Annotated[str, flag("WHAT", "What the sites run: installed (default), approved or any.")]
Name = Annotated[str, typer.Argument(help="The site's name.")]


@app.command()
def init(
    sites: Annotated[list[str], flag("A,B,C", "The sites' names.")],
    host: Annotated[str, flag("NAME", "The server's name or address, as the sites dial it.")],
    out: Annotated[str, flag("FOLDER", "A new folder.")],
    port: Annotated[str | None, flag("N", "The port that the sites dial (8443).")] = None,
    control_port: Annotated[str | None, flag("N", "The SuperLink's, on loopback (8000).")] = None,
    listen: Annotated[str | None, flag("IP", "The address that the proxy binds to (all).")] = None,
    classes: Annotated[str | None, flag("A,B", "The classes that all sites agree on.")] = None,
    accept: Mode = "installed",
) -> None:
    """Write the certificates, a bundle for each site, and the start commands."""
    from fedcausal_app.deployment.provision import initialise
    from fedcausal_app.settings.values import split_commas

    settings = {"host": host, "port": port, "control-port": control_port, "listen": listen}
    initialise(user_path(out), split_commas(sites), accept=accept, classes=classes, **settings)
    print((user_path(out) / "README.md").read_text().partition("\n\n")[2], end="")
    if not classes:
        print("\nBefore a run, add the agreed classes to server/server.yaml, as `classes: A,B`.")


@app.command()
def add(
    folder: Folder,
    name: Name,
    public_key: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The public half of the site's own key.")
    ] = None,
    accept: Mode = "installed",
) -> None:
    """Register another site, and write its bundle. A running server takes it at once."""
    from fedcausal_app.deployment.provision import add_site

    bundle = add_site(folder, name, public_key and user_path(public_key), accept)
    print(f"Give {bundle} to the site." + (" It adds its own site.key." if public_key else ""))


@app.command()
def revoke(folder: Folder, name: Name) -> None:
    """Shut a site out. A running server does so at once."""
    from fedcausal_app.deployment.provision import revoke_site

    revoke_site(folder, name)
    print(f"Revoked {name}. Models that it helped to train still hold its data.")
    print(f"For one without: fedcausal update RUN --remove {name} --out NEW")


@app.command()
def keygen(out: Annotated[str, flag("FILE", "The private key (site.key).")] = "site.key") -> None:
    """At a site: make its own key, so that the server never sees it."""
    from fedcausal_app.deployment.provision import make_key

    print(f"Send {make_key(user_path(out))} to the server's operator, and keep {out} here.")


@app.command()
def renew(folder: Folder) -> None:
    """Give the server a new certificate. The sites need no change."""
    from fedcausal_app.deployment import provision

    provision.renew(user_path(folder))
    print("Renewed. Start the server again.")


@app.command()
def server(folder: Folder) -> None:
    """Run the SuperLink behind its proxy."""
    from fedcausal_app.deployment.server import serve_server

    serve_server(folder)


@app.command()
def site(
    bundle: Annotated[Path, typer.Argument(help="The site's folder, or its profile.")],
) -> None:
    """Run one site, and keep it connected."""
    from fedcausal_app.deployment.site.node import serve_site

    serve_site(bundle)


@app.command()
def pack(
    backbone: Annotated[str, typer.Argument(help="Such as hf:facebook/dinov2-small.")],
    out: Annotated[str, flag("FOLDER", "A new folder.")],
) -> None:
    """Put all files of an encoder into one folder, for sites without a network."""
    from fedcausal_app.deployment.encoder_pack import pack_encoder
    from fedcausal_app.settings.layers import absolute_backbone

    name = pack_encoder(absolute_backbone(backbone), user_path(out))
    print(f"Copy {out} to each site, and list it under 'encoders' in its profile.")
    print(printable(f"A server without a network takes it as --backbone {name}"))


def status(
    engine: Annotated[str, flag("NAME", "A deployment's folder or connection.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
) -> None:
    """Show a deployment's run, its round, the time left, and what each site is doing."""
    from fedcausal_app.deployment.control import describe_status, read_status

    current = read_status(engine)
    if as_json:
        return print(json.dumps(current, indent=2))
    return print("\n".join(map(printable, describe_status(current))))


def doctor(
    site: Annotated[str | None, flag("BUNDLE", "Also a site: its folder, or its profile.")] = None,
    engine: Annotated[str | None, flag("NAME", "Also a deployment's folder or connection.")] = None,
    data: Annotated[str | None, flag("DATA", "Also a folder, a manifest or a card.")] = None,
    backbone: Annotated[str | None, flag("NAME", "Also a backbone's weights.")] = None,
) -> None:
    """Check this machine, and say how to fix what fails."""
    from fedcausal_app.deployment.doctor import examine

    failed = 0
    for topic, is_ok, text in examine(site, engine, data, backbone):
        mark = "ok" if is_ok else "FAIL"
        print(f"{mark:<5}{topic:<13}{printable(text)}", flush=True)
        failed += not is_ok
    if failed:
        raise RunError(f"{counted(failed, 'check')} failed.")
