"""The server's folder in a deployment: its settings, and its reverse proxy's configuration.

Flower's control and runtime routes share the SuperLink's port and take no credentials, so the proxy
lets only the sites' routes through.
"""

import ipaddress
import os
import re
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from fedcausal_app.errors import InputError
from fedcausal_app.settings.options import Options
from fedcausal_app.settings.values import Classes
from fedcausal_app.stored.files import user_path
from fedcausal_app.stored.yaml_files import read_yaml

_NGINX = """\
# Written from server.yaml at each start. Paths start at this folder.
daemon off;
pid nginx.pid;
error_log stderr error;
events {{}}
http {{
    access_log off;
    server_tokens off;
    client_body_temp_path buffers;
    proxy_temp_path buffers;
    fastcgi_temp_path buffers;
    scgi_temp_path buffers;
    uwsgi_temp_path buffers;
    upstream superlink {{
        server 127.0.0.1:{control_port};
        keepalive 32;
        keepalive_timeout 3s;  # below the SuperLink's own, or a request could meet its closing
    }}
    server {{
        listen {listen} ssl;
        ssl_certificate server.crt;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.2 TLSv1.3;
        client_max_body_size 32m;  # Flower sends arrays in pieces of 5 MB

        location ~ "^/v1/fleet/[a-z-]+\\z" {{
            limit_except POST {{ deny all; }}
            # The path as it was matched, and not as it was sent.
            proxy_pass https://superlink$uri;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
            proxy_buffering off;
            proxy_request_buffering off;
        }}
{revoked}        location / {{ return 403; }}
    }}
}}
"""


def _address(text: str) -> str:
    return str(ipaddress.ip_address(text))


def _host(text: str) -> str:
    try:
        return _address(text)
    except ValueError:
        if re.fullmatch(r"(?=.{1,253}$)[a-z0-9]([a-z0-9.-]*[a-z0-9])?", text.lower()):
            return text.lower()
    raise ValueError("it must be a host's name or IP address, with no scheme and no port")


def join_address(host: str, port: int) -> str:
    """Return `host:port`, with an IPv6 address in brackets."""
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class ServerConfig(Options):
    """The content of `server.yaml`: the server's addresses and ports, and the classes."""

    host: Annotated[str, AfterValidator(_host)]  # as the sites dial it
    port: int = Field(8443, ge=1, le=65535)
    listen: Annotated[str, AfterValidator(_address)] = "0.0.0.0"  # the proxy's address
    control_port: int = Field(8000, ge=1, le=65535)  # the SuperLink's, on loopback
    classes: Classes = ()  # that the sites have agreed on

    @model_validator(mode="after")
    def _distinct_ports(self) -> Self:
        if self.port == self.control_port:
            raise ValueError("'port' and 'control-port' must differ")
        return self


@dataclass(frozen=True)
class ServerFolder:
    """The folder `server/` of a deployment, with its settings."""

    path: Path
    config: ServerConfig

    @classmethod
    def find(cls, given: str | Path) -> Self:
        """Open it, given the deployment's folder or its `server/`."""
        folder = user_path(given).absolute()
        for path in (folder / "server", folder):
            if (path / "server.yaml").is_file():
                return cls(path, ServerConfig.parse(read_yaml(path / "server.yaml")))
        raise InputError(f"{folder} holds no deployment. Make one with `fedcausal deploy init`.")

    @property
    def control_address(self) -> str:
        """The loopback address of the SuperLink, behind the proxy."""
        return f"127.0.0.1:{self.config.control_port}"

    @property
    def public_keys(self) -> dict[str, Path]:
        """The key file of each registered site, by the site's name."""
        return {path.stem: path for path in sorted((self.path / "sites").glob("[!.]*.pub"))}


def nginx_config(config: ServerConfig, revoked: Iterable[str] = ()) -> str:
    """Return the text of `nginx.conf`. It tells the `revoked` fingerprints that they are."""
    gone = "".join(
        f"        location = /v1/revoked/{key} {{ return 410; }}\n" for key in sorted(revoked)
    )
    listen = join_address(config.listen, config.port)
    return _NGINX.format(listen=listen, control_port=config.control_port, revoked=gone)


def find_nginx() -> str:
    """Return the path of the nginx program, or raise `InputError`."""
    path = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/usr/local/sbin"])
    if program := shutil.which("nginx", path=path):
        return program
    raise InputError("The server needs nginx. Install it, as with `apt-get install nginx-light`.")
