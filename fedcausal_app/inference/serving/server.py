"""Listen on a port, and serve a model or a page for labelling until the process is stopped."""

import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import uvicorn
from fastapi import FastAPI

from fedcausal_app.common.events import tell
from fedcausal_app.errors import InputError
from fedcausal_app.inference.serving.guard import TimedConnection, is_loopback

if TYPE_CHECKING:
    from fedcausal_app.inference.model import Model

TOKEN_VARIABLE = "FEDCAUSAL_TOKEN"
_SHORTEST_TOKEN = 16
_MOST_CONNECTIONS = 256
_SECONDS_TO_FINISH = 5  # for the requests that are under way at a stop


def serve(load: Callable[[], "Model"], host: str, port: int, token: str | None) -> None:
    """Serve the model that `load` gives."""

    def create(token: str | None) -> FastAPI:
        from fedcausal_app.inference.serving.routes import create_app

        model = load()
        if model.adapt:
            model.adapt = False
            tell("note", "A server does not adapt: its answers would depend on others' images.")
        model.predict(np.zeros((8, 8, 3), np.uint8))  # the first pass is slow
        for text in model.sentences():
            tell("note", text)
        return create_app(model, token)

    listen(create, host, port, token)


def listen(
    create: Callable[[str | None], FastAPI], host: str, port: int, token: str | None
) -> None:
    """Run the application that `create` gives for the token, after a check of the address."""
    token = token or os.environ.get(TOKEN_VARIABLE)
    if not (token or is_loopback(host)):
        raise InputError(
            f"Other machines can reach {host}, so the server needs a token. Put one in "
            f"{TOKEN_VARIABLE} or in --token-file, such as that of `openssl rand -hex 16`."
        )
    if token and (len(token) < _SHORTEST_TOKEN or not (token.isascii() and token.isprintable())):
        raise InputError(f"The token needs {_SHORTEST_TOKEN} or more plain characters on one line.")
    with _bound(host, port) as listener:
        app = create(token)
        if not is_loopback(host):
            tell("warning", "Images and the token travel as plain HTTP. Put a TLS proxy in front.")
        config = uvicorn.Config(
            app,
            http=TimedConnection,
            log_level="warning",
            limit_concurrency=_MOST_CONNECTIONS,
            timeout_graceful_shutdown=_SECONDS_TO_FINISH,
        )
        listener.listen(config.backlog)
        name = f"[{host}]" if ":" in host else host
        tell("note", f"Serving at http://{name}:{listener.getsockname()[1]} until Ctrl-C")
        uvicorn.Server(config).run([listener])


def _bound(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise InputError(
            f"Cannot listen on {host}:{port} ({error}). Give another --host or --port."
        ) from error
    return listener
