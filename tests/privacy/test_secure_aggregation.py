import json
import random

import numpy as np
import pytest
from flwr.app import Message
from hypothesis import given
from hypothesis import strategies as st
from messages import (
    COUNT,
    ROLL_CALL,
    TEST,
    TRAIN,
    alter_stage,
    arrays_in,
    fields_in,
    is_reply,
    request_in,
    rewrite,
    stage_of,
)
from support import FOLDER_RUN, QUICK, TappedGrid, quick_run, rounds_of, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app import InputError, RunError
from fedcausal_app._flower.secagg import unpack_stage
from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.privacy.fixed_point import BASE, FINE, WIDE, from_bytes
from fedcausal_app.protocol.packing import pack
from fedcausal_app.protocol.requests import Question

RUN = QUICK | {"clients": 3, "method": "fedavg", "rounds": 1, "test_p": 0}
SECURE = {"secure_aggregation": True}
TOLERANT = SECURE | {"quorum": 0.5}  # goes on without a site


def assert_alike(secure, plain, tolerance=1e-6):
    for name, array in weights_of(plain).items():
        assert weights_of(secure)[name].dtype == array.dtype
        np.testing.assert_allclose(weights_of(secure)[name], array, atol=tolerance, rtol=tolerance)
    assert secure.result["validation"] == pytest.approx(plain.result["validation"], abs=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "feduni", "clip_norm": 0.5},
        {"method": "scaffold", "clients": 4, "rounds": 2},
        {"method": "fediir"},
        {"method": "fedcausal", "rounds": 0},
        {"method": "caufed-clip", "clip": True, "caufed-clip.site-axes": 0},  # they need each site
        *({"method": name, "clip": True} for name in ("faa-clip", "fed3r")),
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
            to = message.metadata
            return to.group_id in sites and to.message_type == TRAIN and stage_of(message) == stage

        return TappedGrid.send_and_receive(grid, [one for one in messages if not is_lost(one)])

    grid.send_and_receive = send_and_receive
    return grid


@pytest.fixture
def uneven(monkeypatch):
    """The sites count as 300,000, 10 and 10 images."""

    def counts(runtime, site, real=SiteRuntime.counts):
        half = 150_000 if site == "client-0" else 5
        return {split: dict.fromkeys(own, half) for split, own in real(runtime, site).items()}

    monkeypatch.setattr(SiteRuntime, "counts", counts)


@pytest.mark.parametrize("stage", ["setup", "share_keys", "collect_masked_vectors", "unmask"])
def test_it_survives_a_drop_out_at_any_stage_whatever_the_sizes(stage, uneven):
    secure, _ = run_on_grid(dropping(["client-0"], stage), **RUN | TOLERANT, weighting="examples")
    lost = [] if stage == "unmask" else ["client-0"]  # by then its update is in the sum
    assert list(rounds_of(secure)[0]["absent"]) == lost
    assert_alike(secure, run_on_grid(dropping(lost, None), **RUN, weighting="examples")[0], 1e-7)


@pytest.mark.parametrize("stage", ["setup", "collect_masked_vectors"])
def test_by_default_no_sum_is_unmasked_without_every_source(stage):
    grid = dropping(["client-1"], stage)
    with pytest.raises(RunError, match=r"Round 1 needs 3 of 3 sites, and has 0\. Site 'client-1'"):
        run_on_grid(grid, **RUN | SECURE)
    asked = [m for m in grid.traffic if not is_reply(m) and m.metadata.message_type == TRAIN]
    assert "unmask" not in map(stage_of, asked)


def test_two_drop_out_of_five_but_not_three():
    settings, lost = RUN | {"clients": 5}, ["client-1", "client-3"]
    secure, _ = run_on_grid(dropping(lost, "collect_masked_vectors"), **settings | TOLERANT)
    assert_alike(secure, run_on_grid(dropping(lost, None), **settings)[0])
    with pytest.raises(RunError, match="too few were left for a secure sum, which needs 3"):
        run_on_grid(dropping([*lost, "client-4"], "collect_masked_vectors"), **settings | TOLERANT)


def test_among_many_sites_each_has_few_neighbours_and_a_gap_in_the_ring_exposes_no_one(monkeypatch):
    monkeypatch.setattr(random, "shuffle", list.sort)  # the ring is then in order of name
    settings = RUN | {"clients": 14, "local_steps": 1, "backbone": "mlp", "image_size": 4}
    gap = sorted(f"client-{number}" for number in range(14))[:5]
    grid = dropping(gap, "collect_masked_vectors")
    secure, _ = run_on_grid(grid, **settings | TOLERANT)
    assert_alike(secure, run_on_grid(dropping(gap, None), **settings)[0])
    asked = [m for m in grid.traffic if not is_reply(m) and m.metadata.message_type == TRAIN]
    stages = [unpack_stage(request_in(message).secure.record) for message in asked]
    assert {len(one) - 1 for one in stages if one["stage"] == "share_keys"} == {11, 9}
    assert [one["stage"] for one in stages].count("unmask") == 9  # only in the second ring


def test_peers_with_other_masks_are_refused(monkeypatch):
    grid = spoiling("setup", lambda replies: rewrite(replies[0].content, scheme="mersenne"))
    assert (
        "its masks are not"
        in rounds_of(run_on_grid(grid, **RUN | TOLERANT)[0])[0]["absent"]["client-0"]
    )
    monkeypatch.setattr("fedcausal_app.server.secure_sum.SCHEME", "mersenne")
    with pytest.raises(InputError, match="The server's masks are not"):
        quick_run(**SECURE)


def test_the_closed_form_is_the_same_and_no_source_is_left_out_of_a_sum(domains):
    settings = FOLDER_RUN | {"data": domains, "method": "fedcausal", "rounds": 0, "clients": 4}
    secure, plain = fedcausal_app.run(**settings | SECURE), fedcausal_app.run(**settings)
    assert_alike(secure, plain, 1e-4)
    assert (secure.result["forecast"], bool(plain.result["forecast"])) == (None, True)


def test_the_server_receives_no_sites_update_counts_or_scores():
    plain, secure = TappedGrid(), TappedGrid()
    run_on_grid(plain, **RUN)
    run, _ = run_on_grid(secure, **RUN | SECURE)
    replies = [m for m in plain.traffic if m.metadata.message_type == TRAIN][3:]
    start = arrays_in(plain.traffic[2].content)
    updates = {
        reply.metadata.group_id: np.concatenate(
            [(a - start[n]).ravel() for n, a in arrays_in(reply.content).items()]
        )
        for reply in replies
    }
    masked = 0
    for reply in filter(is_reply, secure.traffic):
        fields, kind = fields_in(reply.content), reply.metadata.message_type
        if kind == ROLL_CALL:
            sources = [site for site in fields["sites"] if site["role"] == "source"]
            assert {n for site in sources for n in site["counts"]["train"].values()} == {0}
        elif kind != TEST:
            assert fields.keys() == {"stage", "scheme", "layouts", "dtypes", "public"}
            assert json.loads(fields["public"]).keys() <= {"has_private_state", "mixed_up"}
        digits = arrays_in(reply.content).get("masked/1")
        if digits is not None and digits.size:
            masked, update = masked + 1, updates[reply.metadata.group_id]
            assert np.bincount(digits.ravel()).std() < 80  # about 1,550 of each byte
            for digit in from_bytes(digits):
                assert abs(np.corrcoef(digit, update)[0, 1]) < 0.03
    assert masked == 3
    assert all(log == {"train": {}} for log in rounds_of(run)[0]["sites"].values())


def test_a_site_answers_only_in_a_sum_that_hides_it():
    def unmasked(messages, timeout=None):
        for message in messages:
            if stage_of(message):
                alter_stage(message, lambda stage: stage.update(threshold=1))
        return TappedGrid.send_and_receive(grid, messages)

    grid = TappedGrid()
    grid.send_and_receive = unmasked
    with pytest.raises(InputError, match="more than half"):
        run_on_grid(grid, **RUN | SECURE)
    plain = Message(pack(request_in(grid.traffic[2]).replace(secure=None)), 2, COUNT)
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
        ({"fraction_train": 0.3}, "would show single sites as their differences"),
        ({"clients": 1}, "two or more must train"),
    ],
)
def test_what_needs_one_sites_update_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        quick_run(**SECURE | settings)


def test_it_resumes_exactly():
    settings = {"method": "scaffold", "lr_schedule": "constant", "test_p": 0} | SECURE
    extended = fedcausal_app.resume(quick_run(**settings, rounds=1), rounds=2, progress=False)
    assert_alike(extended, quick_run(**settings), 0)


def spoiling(stage, change, kind=TRAIN):
    """`change` gets client-0's reply at one stage of the first sum of this kind."""
    grid, send = TappedGrid(), TappedGrid.send_and_receive

    def send_and_receive(messages, timeout=None):
        replies, to = send(grid, messages), messages[0].metadata
        if (to.message_type, to.group_id, stage_of(messages[0])) == (kind, "client-0", stage):
            change(replies)
        return replies

    grid.send_and_receive = send_and_receive
    return grid


def test_a_start_that_loses_a_site_unmasks_nothing():
    grid = spoiling("collect_masked_vectors", lambda replies: replies.pop(0), COUNT)
    with pytest.raises(RunError, match="a secure sum, which needs 3"):
        run_on_grid(grid, **RUN | SECURE)
    stages = {stage_of(one) for one in grid.traffic if not is_reply(one)}
    assert stages == {None, "setup", "share_keys", "collect_masked_vectors"}


def test_bad_shares_never_reach_the_model():
    def misaddress(replies):
        alter_stage(replies[0], lambda stage: stage.update(dsts=[3, 3]))

    def flip_a_bit(stage):
        stage["shares"] = [one[:5] + bytes([one[5] ^ 1]) + one[6:] for one in stage["shares"]]

    def garble(replies):
        alter_stage(replies[0], flip_a_bit)

    run, _ = run_on_grid(spoiling("share_keys", misaddress), **RUN | TOLERANT)
    assert_alike(run, run_on_grid(dropping(["client-0"], None), **RUN)[0])
    with pytest.raises(RunError, match="some site spoilt the secure sum"):
        run_on_grid(spoiling("unmask", garble), **RUN | SECURE)


def test_the_sums_after_tuning_are_never_unmasked_without_a_source(domains, clip):
    """With the start's, they would give the absent site's features at depths that do not train."""
    grid, unmasked = TappedGrid(), []

    def send_and_receive(messages, timeout=None):
        has_trained = any(one.metadata.message_type == TRAIN for one in grid.traffic)
        if has_trained and messages and messages[0].metadata.message_type == Question.kind:
            unmasked.append(stage_of(messages[0]) == "unmask")
            messages = [one for one in messages if one.metadata.group_id != "grey"]
        return TappedGrid.send_and_receive(grid, messages)

    grid.send_and_receive = send_and_receive
    settings = QUICK | TOLERANT | {"data": domains, "backbone": f"open_clip:local-dir:{clip}"}
    run, events = run_on_grid(grid, **settings, tune="last-blocks", interventions="none")
    assert unmasked
    assert not any(unmasked)
    assert run.result["rounds"] == 2
    assert any("has only a trained head" in event.get("text", "") for event in events)
