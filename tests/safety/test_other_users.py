"""Another user of the machine can submit nothing to our SuperLink or our Ray.

`tests/deployment/test_federation.py` checks the same of a deployment's SuperLink.
"""

import socket
import subprocess
import sys

import pytest
from deployed import wait_for
from other_user import needs_root, refused

from fedcausal_app._flower.environment import SUPERLINK, flower_environment, free_port
from fedcausal_app._flower.superlink import is_own_connection

pytestmark = pytest.mark.ray


@needs_root
def test_a_simulations_superlink_gives_other_users_nothing():
    port = free_port()
    command = [*SUPERLINK, "--insecure", "--simulation", "--port", str(port)]
    with subprocess.Popen(command, env=flower_environment()) as superlink:
        try:
            wait_for(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0)
            assert refused(65534, port, False) == [True] * 5
        finally:
            superlink.terminate()


def test_a_connection_whose_client_has_gone_is_nobodys():
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        ends = client.getsockname(), server.getsockname()
        assert is_own_connection(*ends)
        client.close()
        assert not is_own_connection(*ends)


START_RAY = """
import os, subprocess, sys
import ray  # as a user's program may have done
from fedcausal_app._flower.environment import quieten_ray
quieten_ray()
address = ray.init("local", num_cpus=1, include_dashboard=False).address_info["gcs_address"]
print(ray.get(ray.remote(lambda: "served").remote()))
ask = f'''
import grpc
try:
    call = grpc.insecure_channel({address!r}).unary_unary("/ray.rpc.JobInfoGcsService/GetNextJobID")
    print(call(b"", timeout=20))
except grpc.RpcError as error:
    print(error.code().name)
'''
print(subprocess.check_output([sys.executable, "-c", ask], env={}, text=True))
"""


def test_our_ray_serves_only_those_who_have_its_token():
    environment = flower_environment() | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    said = subprocess.check_output([sys.executable, "-c", START_RAY], env=environment, text=True)
    assert said.split()[-2:] == ["served", "UNAUTHENTICATED"]
