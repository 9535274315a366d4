"""What a request must pass: the host's name or the token, and limits on its size and time."""

import asyncio
import ipaddress
import secrets

from fastapi import HTTPException, Request

MOST_BYTES = 64 * 2**20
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
