"""Flower's SuperLink, with its routes closed to the other users of this machine.

Flower's control and runtime routes take no credentials, and whoever reaches them can run code. So
each connection's owner is looked up in the kernel. It takes the arguments of `flower-superlink`.
"""

import asyncio
import os
import re
import socket
import sys
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import uvicorn
from starlette.responses import PlainTextResponse
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_FLEET_ROUTE = re.compile(r"/v1/fleet/[a-z-]+")
_ESTABLISHED = "01"

Address = tuple[str, int]


def is_own_connection(client: Address, server: Address) -> bool:
    """Whether this user, or root, holds the client's end of an IPv4 connection on loopback."""
    if sys.platform != "linux":
        return any(_holds(process, client, server) for process in psutil.process_iter())
    ends = [_as_in_kernel(client), _as_in_kernel(server), _ESTABLISHED]
    for line in Path("/proc/net/tcp").read_text().splitlines():
        fields = line.split()
        if fields[1:4] == ends:  # a closed socket is listed as root's, so the state matters
            return int(fields[7]) in (os.getuid(), 0)
    return False


def _as_in_kernel(address: Address) -> str:
    host, port = address
    return f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"


def _holds(process: psutil.Process, client: Address, server: Address) -> bool:
    with suppress(psutil.Error):
        if process.uids().real == os.getuid():
            return (client, server) in [
                (link.laddr, link.raddr) for link in process.net_connections()
            ]
    return False


class OwnerOnly(HttpToolsProtocol):
    """A connection that serves another user only the routes on which sites sign their requests."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        app, has_site_keys = self.app, "--enable-supernode-auth" in sys.argv
        ends = map(transport.get_extra_info, ("peername", "sockname"))
        is_own = cache(partial(is_own_connection, *ends))

        async def guarded(scope: Any, receive: Any, send: Any) -> None:
            if (has_site_keys and _FLEET_ROUTE.fullmatch(scope["path"])) or is_own():
                await app(scope, receive, send)
            else:
                refusal = PlainTextResponse("This SuperLink belongs to another user.", 403)
                await refusal(scope, receive, send)

        self.app = guarded


def main() -> None:
    """Run `flower-superlink`, on connections of the kind above."""
    from flwr.superlink.cli import flower_superlink

    with patch.object(uvicorn, "run", partial(uvicorn.run, http=OwnerOnly, ws="none")):
        flower_superlink()


if __name__ == "__main__":
    main()
