"""A server and a site of different releases."""

import logging

import pytest
from messages import ROLL_CALL
from support import QUICK, TappedGrid, run_on_grid

from fedcausal_app import InputError
from fedcausal_app.deployment.site.worker import DeployedSite
from fedcausal_app.protocol import VERSION, requests
from fedcausal_app.protocol.packing import pack


def of_a_later_release(reply):
    reply.content["config"]["protocol"] = VERSION + 1
    reply.content["config"]["info"] = '{"something": "new"}'
    return reply


def of_release_0_1(reply):
    del reply.content["config"]["protocol"]
    return reply


@pytest.mark.parametrize(
    ("change", "theirs"),
    [(of_a_later_release, VERSION + 1), (of_release_0_1, 1)],
)
def test_the_server_stops_at_the_roll_call(change, theirs):
    grid = TappedGrid(alter=lambda replies: list(map(change, replies)))
    with pytest.raises(InputError, match=f"version {theirs} reached one that speaks {VERSION}. In"):
        run_on_grid(grid, **QUICK)
    assert {message.metadata.message_type for message in grid.traffic} == {ROLL_CALL}


def test_a_site_says_so_in_its_log_and_to_the_server_before_it_reads_anything(caplog):
    content = pack(requests.RollCall(plan="not of this release"))
    content["config"]["protocol"] = VERSION + 1
    logging.getLogger("flwr").addHandler(caplog.handler)
    try:
        error = DeployedSite("no such profile.yaml").respond(ROLL_CALL, content)
    finally:
        logging.getLogger("flwr").removeHandler(caplog.handler)
    assert "Install the same release on both" in error.reason
    assert error.reason in caplog.text
