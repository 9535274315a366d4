"""What `grids`, `serde` and the secure sum assume of Flower's private parts."""

import hmac
import inspect
import itertools
import re
import sys
from contextlib import suppress

import numpy as np
import pytest
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.server.superlink.linkstate import utils as link_utils
from flwr.superlink.grid import HttpGrid, InMemoryGrid

from fedcausal_app import InputError
from fedcausal_app._flower import grids, secagg, serde


def test_a_client_app_without_a_handler_says_so_in_known_words():
    grids.ensure_identity()
    asked = Message(RecordDict(), 2, "query.roll_call")
    with pytest.raises(ValueError, match=grids.NO_HANDLER):
        ClientApp()(asked, Context(1, 2, {}, RecordDict(), {}))


def test_a_deployments_grid_waits_for_parts_as_long_as_a_default_says():
    source = inspect.getsource(HttpGrid.pull_messages)
    assert ("pull_objects(" in source, "initial_backoff" in source) == (True, False)
    assert "initial_backoff" in grids.pull_objects.__kwdefaults__


@pytest.mark.parametrize("kind", [HttpGrid, InMemoryGrid])
def test_flowers_grids_only_push_and_pull_so_that_we_may_poll_in_their_place(kind):
    calls = set(re.findall(r"self\.(\w+)\(", inspect.getsource(kind.send_and_receive)))
    assert calls == {"push_messages", "pull_messages"}
    assert grids.poll_pause(object.__new__(kind))


def test_we_know_every_error_that_the_superlink_sends_for_a_node():
    used = set(re.findall(r"ErrorCode\.(\w+)", inspect.getsource(link_utils)))
    assert used == {
        name for name, code in vars(grids.ErrorCode).items() if code in list(grids.ABSENCES)
    }


def test_records_survive_as_bytes():
    content = RecordDict(
        {"a": ArrayRecord({"x": Array(np.arange(3))}), "c": ConfigRecord({"key": [b"\0", b"\1"]})}
    )
    again = serde.deserialize(serde.serialize(content))
    assert (again["a"]["x"].numpy().tolist(), again["c"]["key"]) == ([0, 1, 2], [b"\0", b"\1"])
    assert not serde.deserialize(b"")


def test_an_array_is_stored_as_flower_stores_it():
    parts = [np.arange(3, dtype=np.float32), np.ones(2, np.float32)]
    ours, theirs = serde.concatenated(parts, "float32"), Array(np.concatenate(parts))
    assert (ours.data, ours.dtype, ours.shape, ours.stype) == (
        theirs.data,
        theirs.dtype,
        theirs.shape,
        theirs.stype,
    )


BASE = 2**10
VECTORS = {2: [-512, 0, 7], 3: [512, 1, -3], 4: [512, 2, 2]}


def secure_mean(threshold=2, lost_at=None):
    secrets, stages = {}, []

    def run_stage(name, sent):
        stages.append(name)
        answers = {}
        for seat, raw in sent.items():
            if (seat, name) != (4, lost_at):
                own = [np.array(VECTORS[seat], float)]
                result = secagg.answer_stage(raw, seat, secrets.get(seat), own.copy)
                secagg.check_answer(name, result.answer, raw, seat)
                secrets[seat] = lambda kept=result.secrets: kept
                answers[seat] = result.answer, result.masked
        return answers

    grids.ensure_identity()
    mean = secagg.unmasked_mean(list(VECTORS), threshold, BASE, 2**16, run_stage)
    return mean, stages


def test_flowers_secure_sum_has_four_stages_and_passes_whole_numbers_exactly():
    (mean,), stages = secure_mean()
    assert stages == ["setup", "share_keys", secagg.COLLECT, secagg.UNMASK]
    np.testing.assert_allclose(mean * 3, np.sum(list(VECTORS.values()), axis=0), atol=1e-9)


def test_it_unmasks_the_rest_when_a_site_leaves_after_sharing_its_keys():
    (mean,), _ = secure_mean(lost_at=secagg.COLLECT)
    np.testing.assert_allclose(mean * 2, np.add(VECTORS[2], VECTORS[3]), atol=1e-9)
    assert secure_mean(threshold=3, lost_at=secagg.COLLECT)[0] == []


def test_a_mask_is_aes_in_counter_mode_under_a_key_from_the_whole_seed():
    seed = bytes(range(32))
    extracted = hmac.digest(bytes(32), seed, "sha256")  # RFC 5869, by hand
    key = hmac.digest(extracted, b"fedcausal secure sum\1", "sha256")
    counters = b"".join(number.to_bytes(16) for number in range(4))
    stream = Cipher(algorithms.AES(key), modes.ECB()).encryptor().update(counters)
    masks = secagg.make_masks(seed, 2**40, [(), (2, 3), (1,)])
    assert [n for mask in masks for n in mask.ravel()] == list(np.frombuffer(stream, "<u8") % 2**40)
    swapped = seed[4:8] + seed[:4] + seed[8:]  # the same 32 bits, as Flower folds them
    assert secagg.make_masks(swapped, 2**40, [()]) != masks[:1]


def test_both_sides_use_our_masks_and_leave_flowers_in_place(monkeypatch):
    seeds, real = [], secagg.make_masks
    monkeypatch.setattr(secagg, "make_masks", lambda *a: (seeds.append(a[0]), real(*a))[1])
    secure_mean()
    assert sorted(map(seeds.count, set(seeds))) == [2] * 6  # three own masks, and three pairs'
    workflow = sys.modules["flwr.server.workflow.secure_aggregation.secaggplus_workflow"]
    assert workflow.pseudo_rand_gen.__module__.startswith("flwr.")


@pytest.mark.parametrize("secret", [b"\0\0key", bytes(range(200)), b"\xff" * 64])
def test_enough_shares_give_the_secret_and_fewer_do_not(secret):
    shares = secagg.split_secret(secret, 3, 5)
    for some in (*itertools.combinations(shares, 3), shares[::-1]):
        assert secagg.join_secret(some) == secret
    with suppress(ValueError):
        assert secagg.join_secret(shares[:2]) != secret
    assert shares != secagg.split_secret(secret, 3, 5)


def test_a_site_refuses_to_be_both_present_and_gone():
    keys = secagg.Key
    stage = {keys.STAGE: "unmask", keys.ACTIVE_NODE_ID_LIST: [2, 3], keys.DEAD_NODE_ID_LIST: [3]}
    with pytest.raises(InputError, match="both present and gone"):
        secagg.answer_stage(secagg.pack_stage(stage), 2, bytes, list)
