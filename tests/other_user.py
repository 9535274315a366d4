"""Send requests to a test's own SuperLink as another user of the machine."""

import os
import subprocess
import sys

import pytest

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")

ASK = """
import http.client, os, ssl, sys
user, port, has_tls, *paths = sys.argv[1:]
trust = ssl._create_unverified_context()
"".encode("idna")  # imports what the other user may not be able to read
os.setuid(int(user))
for path in paths:
    own = {"context": trust} if has_tls else {}
    kind = http.client.HTTPSConnection if has_tls else http.client.HTTPConnection
    connection = kind("127.0.0.1", int(port), **own)
    connection.request("POST", path, headers={"content-type": "application/protobuf"})
    print(b"another user" in connection.getresponse().read())
"""

PATHS = ["/v1/control/start-run", "/v1/control/list-nodes", "/v1/runtime/pull-pending-tasks"]
PATHS += ["/v1/fleet/../control/list-nodes", "/v1/fleet/pull-messages"]


def refused(user, port, has_tls):
    command = [sys.executable, "-c", ASK, str(user), str(port), "tls" * has_tls, *PATHS]
    return [word == "True" for word in subprocess.check_output(command, text=True).split()]
