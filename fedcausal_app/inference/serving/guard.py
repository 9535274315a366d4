"""What a request must pass: the host's name or the token, and limits on its size and time."""

import asyncio
import ipaddress
import secrets

from fastapi import HTTPException, Request
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_BYTES = 64 * 2**20
HEAD_SECONDS = 10.0  # that a client may take to send a request's head
BODY_SECONDS = 10.0  # that an upload may pause for, or fall behind the slowest rate
_SLOWEST_RATE = 2**15  # bytes a second
_TOO_LARGE = f"The body is over {MOST_BYTES // 2**20} MB. Send a smaller image."


def is_loopback(host: str) -> bool:
    """Whether only this machine can reach the host."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def check_caller(request: Request, token: str | None) -> None:
    """With a token, require it. Without one, refuse requests from other sites' pages."""
    if token:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(given.encode(), token.encode()):
            text = "Send the server's token, as the header 'Authorization: Bearer TOKEN'."
            raise HTTPException(401, text, {"WWW-Authenticate": "Bearer"})
        return
    origin = request.headers.get("origin")
    is_foreign = origin and origin.partition("://")[2] != request.headers.get("host")
    if is_foreign or not is_loopback(request.url.hostname or ""):
        raise HTTPException(403, "Without a token, this server answers only to a loopback address.")


async def read_body(request: Request) -> bytes:
    """The body, in memory. One that is too large is refused before it has been read."""
    if int(request.headers.get("content-length", 0)) > MOST_BYTES:
        raise HTTPException(413, _TOO_LARGE)
    body, clock = bytearray(), asyncio.get_running_loop().time
    started = clock()
    try:
        async with asyncio.timeout(BODY_SECONDS) as timeout:
            async for chunk in request.stream():
                body += chunk
                if len(body) > MOST_BYTES:
                    raise HTTPException(413, _TOO_LARGE)
                timeout.reschedule(BODY_SECONDS + min(clock(), started + len(body) / _SLOWEST_RATE))
    except TimeoutError:
        text = "The upload stalled. Send it again."
        raise HTTPException(408, text, {"Connection": "close"}) from None
    return bytes(body)


class TimedConnection(H11Protocol):
    """An HTTP connection that is closed if its client is slow to send a request's head.

    Uvicorn's own timeout starts only after a response, and any byte cancels it.
    """

    _deadline: asyncio.TimerHandle

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._deadline = self.loop.call_later(HEAD_SECONDS, self._close_if_idle)

    def on_response_complete(self) -> None:
        self._deadline.cancel()
        self._deadline = self.loop.call_later(HEAD_SECONDS, self._close_if_idle)
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        if self.cycle and self.cycle.more_body:  # a stop does not wait for an upload
            self.transport.abort()
        else:
            super().shutdown()

    def _close_if_idle(self) -> None:
        if self.cycle is None or self.cycle.response_complete:
            self.transport.abort()
