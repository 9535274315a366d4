"""Sites that send nonsense, fail or stay silent."""

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Message, RecordDict
from messages import (
    ASK,
    TRAIN,
    VALIDATE,
    arrays_in,
    fields_in,
    rewrite,
)
from scipy.stats import trim_mean
from support import QUICK, TappedGrid, final_hash, quick_run, rounds_of, run_on_grid, weights_of

import fedcausal_app
from fedcausal_app import InputError, RunError
from fedcausal_app.common.arrays import clip_change
from fedcausal_app.methods import registry
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.protocol import VERSION
from fedcausal_app.protocol.failures import pack_error
from fedcausal_app.server.history import History
from fedcausal_app.settings import Settings
from fedcausal_app.stored.arrays import read_arrays

RUN = QUICK | {"clients": 3, "method": "scaffold", "test_p": 0}
BIAS = "weights/head.bias"


def spoiling(change, sites=("client-0",), kind=TRAIN, when=lambda count: True):
    """A grid that passes these sites' replies through `change`. None drops one."""
    seen = dict.fromkeys(sites, 0)

    def alter(replies):
        for reply in replies:
            site = reply.metadata.group_id
            if site in seen and reply.metadata.message_type == kind:
                seen[site] += 1
                reply = change(reply) if when(seen[site]) else reply
            if reply:
                yield reply

    return TappedGrid(alter=lambda replies: list(alter(replies)))


def editing(arrays=None, without=None, **fields):
    def change(reply):
        kept = {name: one for name, one in arrays_in(reply.content).items() if name != without}
        rewrite(reply.content, kept | (arrays or {}), **fields)
        return reply

    return change


def replacing(record, key, value):
    def change(reply):
        reply.content[record][key] = value
        return reply

    return change


def emptied(reply):
    reply.content = RecordDict({"config": ConfigRecord({"protocol": VERSION, "info": "{}"})})
    return reply


SCORES = {"accuracy": 0.5, "loss": 1.0, "count": 9}
FAULTS = {
    "is not finite": editing({BIAS: np.array([0, np.nan], np.float32)}),
    "another model's: see ('head.bias', 'float32', (1,))": editing({BIAS: np.zeros(1, np.float32)}),
    "'head.bias', 'float32', (2,)": editing({BIAS: np.zeros(2, np.float64)}),
    "see ('head.bias'": editing(without=BIAS),
    "'more'": editing({"weights/more": np.zeros(1, np.float32)}),
    "no real numbers": editing({"extras/word": np.array([1j])}),
    "unlike the others'": editing({"extras/change/head.bias": np.zeros(3, np.float32)}),
    "'loss' is not finite": editing(losses={"loss": float("inf")}),
    "losses.loss": editing(losses={"loss": "low"}),
    "losses": editing(losses=None),
    "belongs to no field": editing({"more/x": np.ones(1)}),
    "different releases": replacing("config", "protocol", VERSION + 1),
    "cannot be read (KeyError": emptied,
    "Invalid JSON": replacing("config", "info", "{"),
    "cannot be read (ValueError": replacing("arrays", "float32", Array(np.zeros(3, np.float32))),
}


@pytest.fixture(scope="module")
def without_client_0(tmp_path_factory):
    out = tmp_path_factory.mktemp("silent") / "run"
    return run_on_grid(spoiling(lambda reply: None), **RUN, out=out)


def test_a_silent_site_is_named_and_the_run_goes_on(without_client_0):
    run, events = without_client_0
    assert [r["absent"] for r in rounds_of(run)] == [{"client-0": "no reply came in time"}] * 2
    assert "'client-0' was absent in 2 rounds" in run.result["warnings"][0]
    told = [event["text"] for event in events if event["event"] in ("warning", "note")][2:]
    assert told == [
        "Site 'client-0' is left out: no reply came in time.",
        "Site 'client-0' takes part again.",
        run.result["warnings"][0],
    ]
    assert final_hash(run) != final_hash(quick_run(method="scaffold"))


@pytest.mark.parametrize("reason", FAULTS)
def test_a_bad_reply_is_named_and_never_touches_the_model(reason, without_client_0):
    run, _ = run_on_grid(spoiling(FAULTS[reason]), **RUN)
    assert all(reason in record["rejected"]["client-0"] for record in rounds_of(run))
    assert final_hash(run) == final_hash(without_client_0[0])


@pytest.mark.parametrize(
    "scores", [SCORES | {"accuracy": 7}, SCORES | {"loss": -1}, SCORES | {"auc": None}, {}, 3]
)
def test_impossible_scores_pick_no_round(scores):
    run, _ = run_on_grid(spoiling(editing(validation=scores), kind=VALIDATE), **RUN)
    last = rounds_of(run)[-1]
    assert list(last["rejected"]) == ["client-0"]
    assert "validation" not in last["sites"]["client-0"]


@pytest.mark.parametrize("count", [-5, 10**12, 1.5, "many"])
def test_a_site_cannot_claim_an_absurd_size(count):
    def alter(replies):
        sites = fields_in(replies[0].content)["sites"]
        sites[0]["counts"]["train"] = {"0-4": count}
        rewrite(replies[0].content, sites=sites)
        return replies

    with pytest.raises(RunError, match="an answer that cannot be read"):
        run_on_grid(TappedGrid(alter=alter), **RUN)


def test_two_nodes_cannot_claim_one_name():
    def alter(replies):
        replies[1].content = replies[0].content
        return replies

    with pytest.raises(InputError, match="Two nodes claim the name 'client-0'"):
        run_on_grid(TappedGrid(2, alter), **RUN)


def test_the_server_says_whom_it_waits_for_and_gives_up():
    grid = TappedGrid(3)
    grid.get_node_ids = lambda: [2]
    with pytest.raises(RunError, match=r"Gave up waiting for 2 of 3 nodes to connect after 0\.3 s"):
        run_on_grid(grid, **RUN, connect_timeout=0.3)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    out = tmp_path_factory.mktemp("undisturbed") / "run"
    return final_hash(quick_run(method="scaffold", rounds=3, out=out))


@pytest.mark.parametrize(("quorum", "lost"), [(0.5, 2), (3, 1), (1, 1)])
def test_below_the_quorum_it_stops_with_a_checkpoint_and_loses_nothing(quorum, lost, undisturbed):
    sites = ["client-0", "client-1"][:lost]
    grid = spoiling(lambda reply: None, sites, when=lambda count: count == 2)
    with pytest.raises(RunError, match=f"Round 2 needs . of 3 sites, and has {3 - lost}. Site 'c"):
        run_on_grid(grid, **RUN | {"rounds": 3}, quorum=quorum, out="out")
    resumed = fedcausal_app.resume("out", progress=False)
    assert final_hash(resumed) == undisturbed
    assert not (resumed.folder / "error.txt").exists()


def test_a_rejected_round_leaves_no_trace_in_the_sites_private_state():
    grid = spoiling(lambda reply: None, when=lambda count: count == 2)
    run, _ = run_on_grid(grid, **RUN | {"method": "user_methods:Tally", "rounds": 3})
    memory = read_arrays(run.folder / "checkpoint" / "round-000003.safetensors")
    assert [memory[f"memory/client-{site}.visits"] for site in range(3)] == [2, 3, 3]


@pytest.mark.parametrize(
    ("change", "key"),
    [(lambda reply: None, "absent"), (editing({"sums/zz": np.ones(3)}), "rejected")],
)
def test_a_start_that_loses_a_site_begins_again_with_the_rest(change, key, domains):
    settings = QUICK | {"method": "fedcausal", "backbone": "mlp", "image_size": 8, "rounds": 0}
    grid = spoiling(change, ["blue"], ASK, lambda count: count == 2)
    run, _ = run_on_grid(grid, **settings, data=domains)
    assert list(rounds_of(run)[0][key]) == ["blue"]
    assert run.result["validation"]["accuracy"] > 0.7


def test_a_simulations_own_fault_is_no_absent_site():
    def full(reply):
        asked = Message(RecordDict(), reply.metadata.src_node_id, TRAIN, group_id="client-0")
        return Message(pack_error(OSError(28, "No space left on device")), reply_to=asked)

    with pytest.raises(RunError, match=r"'client-0' failed: OSError.*No space left"):
        run_on_grid(spoiling(full), **RUN)


def test_of_two_sites_only_the_one_that_changes_its_extras_is_left_out():
    grid = spoiling(editing({"extras/more": np.ones(1)}), when=lambda count: count == 2)
    run, _ = run_on_grid(grid, **RUN | {"clients": 2})
    assert list(rounds_of(run)[1]["rejected"]) == ["client-0"]


def test_the_median_covers_what_a_method_sends_beside_its_weights():
    wild = editing({"extras/change/head.bias": np.full(2, 1e6, np.float32)})
    run, _ = run_on_grid(spoiling(wild), **RUN, server_rule="median", optimizer="sgd")
    stored = read_arrays(run.folder / "checkpoint" / "round-000002.safetensors")
    assert np.abs(stored["broadcast/head.bias"]).max() < 10


def test_a_hard_sites_absence_wins_no_round():
    history = History(ServerState({}))
    for number, accuracies in enumerate([{"easy": 0.9, "hard": 0.5}, {"easy": 0.8}], 1):
        history.unscored = {"round": number, "sites": {}}
        history.add_scores({site: SCORES | {"accuracy": a} for site, a in accuracies.items()})
    assert history.kept.number == 1


@pytest.mark.parametrize(
    "defence", [{}, {"server_rule": "median"}, {"server_rule": "trimmed-mean"}, {"clip_norm": 1}]
)
def test_a_defence_bounds_a_finite_but_wild_update(defence):
    wild = editing({BIAS: np.array([1e6, -1e6], np.float32)})
    run, _ = run_on_grid(spoiling(wild), **RUN | {"method": "fedavg"}, **defence)
    assert (np.abs(weights_of(run)["head.bias"]).max() < 1) == bool(defence)


@pytest.mark.parametrize("count", [1, 2, 5, 10])
def test_median_and_trimmed_mean_agree_with_numpy_and_scipy(count):
    rng = np.random.default_rng(count)
    values = rng.normal(size=(count, 4, 3)).astype(np.float32)
    items = [{"w": one, "steps": np.array(7)} for one in values]
    median, trimmed = (
        registry.load_rule(name)(Settings()).combine({}, items, range(1, count + 1))
        for name in ("median", "trimmed-mean")
    )
    np.testing.assert_allclose(median["w"], np.median(values, axis=0), atol=1e-6)
    np.testing.assert_allclose(trimmed["w"], trim_mean(values, 0.2), atol=1e-6)
    assert (median["steps"].dtype, median["steps"]) == (np.int64, 7)


def test_clipping_keeps_the_direction():
    before, after = {"w": np.ones(2, np.float32)}, {"w": np.array([4, 5], np.float32)}
    np.testing.assert_allclose(clip_change(after, before, 1)["w"], [1.6, 1.8])
    assert clip_change(after, before, 5) is after
