import json

import numpy as np
import pytest
from fedcausal_app.wire import Parcel
from flwr.app import Message
from hypothesis import given
from hypothesis import strategies as st
from support import FOLDER_RUN, QUICK, TappedGrid, quick_run, rounds_of, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app import InputError, RunError, wire
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.privacy.fixed_point import BASE, FINE, WIDE, from_bytes

RUN = QUICK | {"clients": 3, "method": "fedavg", "rounds": 1, "test_p": 0}
SECURE = {"secure_aggregation": True}


def assert_alike(secure, plain, tolerance=1e-6):
    for name, array in weights_of(plain).items():
        assert weights_of(secure)[name].dtype == array.dtype
        np.testing.assert_allclose(weights_of(secure)[name], array, atol=tolerance, rtol=tolerance)
    assert secure.result["validation"] == pytest.approx(plain.result["validation"], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "feduni", "clip_norm": 0.5},
        {"method": "scaffold", "clients": 4, "fraction_train": 0.5, "rounds": 2},
        {"method": "fediir"},
        {"method": "fedcausal", "fedcausal": {"leave_out": False}, "rounds": 0},
        *({"method": name, "clip": True} for name in ("caufed-clip", "faa-clip", "fed3r")),
    ],
    ids=lambda settings: settings["method"],
)
def test_it_matches_the_plain_run(settings, domains, clip):
    settings = FOLDER_RUN | {"data": domains, "rounds": 1, "optimizer": "sgd"} | settings
    if settings.pop("clip", False):
        settings |= {"backbone": f"open_clip:local-dir:{clip}", "image_size": None}
    assert_alike(fedcausal_app.run(**settings | SECURE), fedcausal_app.run(**settings), 1e-4)


def dropping(sites, stage):
    """These sites fall silent at one stage of the first round's sum. Without one, in the round."""
    grid = TappedGrid()

    def send_and_receive(messages, timeout=None):
        def is_lost(message):
            info = json.loads(message.content["config"]["info"])
            kind = info.get("kind", message.metadata.message_type)
            now = message.content["stage"]["stage"] if "stage" in message.content else None
            return info.get("site") in sites and kind == wire.TRAIN and now == stage

        return TappedGrid.send_and_receive(grid, [one for one in messages if not is_lost(one)])

    grid.send_and_receive = send_and_receive
    return grid


@pytest.fixture
def uneven(monkeypatch):
    """The sites count as 300,000, 10 and 10 images."""

    def counts(host, site, real=SiteRuntime._counts):
        half = 150_000 if site == "client-0" else 5
        return {split: dict.fromkeys(own, half) for split, own in real(host, site).items()}

    monkeypatch.setattr(SiteRuntime, "_counts", counts)


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_it_survives_a_drop_out_at_any_stage_whatever_the_sizes(stage, uneven):
    secure, _ = run_on_grid(dropping(["client-0"], stage), **RUN | SECURE, weighting="examples")
    lost = [] if stage == "unmask" else ["client-0"]  # by then its update is in the sum
    assert list(rounds_of(secure)[0]["absent"]) == lost
    assert_alike(secure, run_on_grid(dropping(lost, None), **RUN, weighting="examples")[0], 1e-7)


def test_two_drop_out_of_five_but_not_three():
    settings, lost = RUN | {"clients": 5}, ["client-1", "client-3"]
    secure, _ = run_on_grid(dropping(lost, "collect_masked_vectors"), **settings | SECURE)
    assert_alike(secure, run_on_grid(dropping(lost, None), **settings)[0])
    with pytest.raises(RunError, match="too few were left for a secure sum, which needs 3"):
        run_on_grid(dropping([*lost, "client-4"], "collect_masked_vectors"), **settings | SECURE)


def test_the_server_receives_no_sites_update_counts_or_scores():
    plain, secure = TappedGrid(), TappedGrid()
    run_on_grid(plain, **RUN)
    run, _ = run_on_grid(secure, **RUN | SECURE)
    replies = [m for m in plain.traffic if m.metadata.message_type == wire.TRAIN][3:]
    start = Parcel.unpack(plain.traffic[2].content).arrays
    updates = {
        reply.metadata.group_id: np.concatenate(
            [(a - start[n]).ravel() for n, a in Parcel.unpack(reply.content).arrays.items()]
        )
        for reply in replies
    }
    masked = 0
    for reply in (m for m in secure.traffic if m.metadata.dst_node_id == 1):
        parcel, kind = Parcel.unpack(reply.content), reply.metadata.message_type
        if kind == wire.ROLL_CALL:
            sources = [site for site in parcel.info["sites"] if site["role"] == "source"]
            assert {n for site in sources for n in site["counts"]["train"].values()} == {0}
        elif kind != wire.TEST:
            assert kind == wire.SECURE
            assert parcel.info.keys() <= {"layouts", "dtypes", "saved"}
        if "1" in parcel.arrays and parcel.arrays["1"].size:
            masked, update = masked + 1, updates[reply.metadata.group_id]
            assert np.bincount(parcel.arrays["1"].ravel()).std() < 80  # about 1,550 of each byte
            for digit in from_bytes(parcel.arrays["1"]):
                assert abs(np.corrcoef(digit, update)[0, 1]) < 0.03
    assert masked == 3
    assert all(log == {"train": {}} for log in rounds_of(run)[0]["sites"].values())


def test_a_site_answers_only_in_a_sum_that_hides_it():
    def unmasked(messages, timeout=None):
        for message in messages:
            if "stage" in message.content:
                message.content["stage"]["threshold"] = 1
        return TappedGrid.send_and_receive(grid, messages)

    grid = TappedGrid()
    grid.send_and_receive = unmasked
    with pytest.raises(InputError, match="more than half"):
        run_on_grid(grid, **RUN | SECURE)
    plain = Message(grid.traffic[2].content, 2, wire.COUNT)
    assert "only in a secure sum" in TappedGrid().send_and_receive([plain])[0].error.reason


@pytest.mark.parametrize("form", [FINE, WIDE])
@given(st.lists(st.floats(-1, 1), min_size=1, max_size=20), st.integers(-12, 0))
def test_digits_stay_in_flowers_range_and_add_up(form, values, power):
    values = np.array(values) * form.limit * 10.0**power
    digits = [form.encode({"x": np.array(value)}) for value in values]
    assert np.abs(digits).max() <= BASE / 2
    summed = form.decode(sum(digits), [("x", [])])["x"]
    assert summed == pytest.approx(values.sum(), abs=1e-11 + 1e-14 * np.abs(values).sum())


def test_what_does_not_fit_is_an_error_and_never_clipped():
    with pytest.raises(RunError, match="'x' is too large"):
        FINE.encode({"x": np.array([0, 1e5])})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"server_rule": "median"}, "median needs each site's own update"),
        ({"method": "fedomg"}, "fedomg needs each site's own update"),
        ({"method": "fedsdr"}, "fedsdr needs each site's own update"),
        ({"method": "user_methods:Tally"}, "sums_suffice = True"),
        ({"fraction_train": 0.3}, "two or more must train"),
    ],
)
def test_what_needs_one_sites_update_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        quick_run(**SECURE | settings)


def test_it_resumes_exactly():
    settings = {"method": "scaffold", "lr_schedule": "constant", "test_p": 0} | SECURE
    extended = fedcausal_app.resume(quick_run(**settings, rounds=1), rounds=2, progress=False)
    assert_alike(extended, quick_run(**settings), 0)


def spoiling(stage, change, kind=wire.TRAIN):
    """`change` gets client-0's reply at one stage of the first sum of this kind."""
    grid, send = TappedGrid(), TappedGrid.send_and_receive

    def send_and_receive(messages, timeout=None):
        replies, content = send(grid, messages), messages[0].content
        is_kind = json.loads(content["config"]["info"]).get("kind") == kind
        if (
            is_kind
            and content["stage"]["stage"] == stage
            and messages[0].metadata.group_id == "client-0"
        ):
            change(replies)
        return replies

    grid.send_and_receive = send_and_receive
    return grid


def test_a_start_that_loses_a_site_unmasks_nothing():
    grid = spoiling("collect_masked_vectors", lambda replies: replies.pop(0), wire.COUNT)
    with pytest.raises(RunError, match="a secure sum, which needs 3"):
        run_on_grid(grid, **RUN | SECURE)
    assert not any(one.content.get("stage", {}).get("stage") == "unmask" for one in grid.traffic)


def test_bad_shares_never_reach_the_model():
    def misaddress(replies):
        replies[0].content["stage"]["dsts"] = [3, 3]

    def garble(replies):
        stage = replies[0].content["stage"]
        stage["shares"] = [
            share[:5] + bytes([share[5] ^ 1]) + share[6:] for share in stage["shares"]
        ]

    run, _ = run_on_grid(spoiling("share_keys", misaddress), **RUN | SECURE)
    assert_alike(run, run_on_grid(dropping(["client-0"], None), **RUN)[0])
    with pytest.raises(RunError, match="some site spoilt the secure sum"):
        run_on_grid(spoiling("unmask", garble), **RUN | SECURE)
