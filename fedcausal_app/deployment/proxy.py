"""The reverse proxy, which lets only the sites' routes through to the SuperLink.

Flower's control and runtime routes share the SuperLink's port and take no credentials, so only
its own user on its own machine may reach them.
"""

import os
import shutil
from collections.abc import Iterable

from fedcausal_app.deployment.server_folder import ServerConfig, join_address
from fedcausal_app.errors import InputError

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
    if found := shutil.which("nginx", path=path):
        return found
    raise InputError("The server needs nginx. Install it, as with `apt-get install nginx-light`.")
