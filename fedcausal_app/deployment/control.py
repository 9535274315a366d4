"""Connect to a SuperLink's control routes, with errors that say what to do."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import httpx

from fedcausal_app._flower.control import Control
from fedcausal_app._flower.environment import proxy_bypass, using_environment
from fedcausal_app.deployment.connection import Connection
from fedcausal_app.deployment.keys import days_left
from fedcausal_app.errors import RunError, one_line


@contextmanager
def controlling(connection: Connection) -> Iterator[Control]:
    """Yield a client for this SuperLink. A request that fails in the block raises `RunError`."""
    address = connection.address
    if connection.certificate:
        days_left(connection.certificate)  # raises if the file is no certificate
    with using_environment(proxy_bypass()):
        control = Control(address, connection.certificate, connection.is_insecure)
    try:
        with closing(control):
            yield control
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        fix = " It takes runs only on the server, from its own user." if status == 403 else ""
        raise RunError(f"{address} refused: {status}.{fix}") from error
    except httpx.TransportError as error:
        raise RunError(
            f"Cannot reach the SuperLink at {address} ({one_line(error)}). Start "
            "`fedcausal deploy server`; `fedcausal resume` then goes on with a run that had begun."
        ) from error
