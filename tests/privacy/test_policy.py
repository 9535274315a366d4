"""Every field of every reply, as it really leaves a site, against the policy's table."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from messages import arrays_in, fields_in, is_reply
from support import ROOT, TappedGrid, noise, save_image

from fedcausal_app import InputError
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.planning.plan import with_backbone
from fedcausal_app.privacy.policy import NOISED, OPEN, SUMMED, TABLE, WITHHELD, PrivacyPolicy
from fedcausal_app.protocol import replies, requests
from fedcausal_app.protocol.packing import unpack
from fedcausal_app.server.federation import Federation, Origin
from fedcausal_app.server.survey import open_exchange
from fedcausal_app.strategies import SiteStrategy

MODES = {
    "plain": {},
    "secure": {"secure_aggregation": True},
    "dp": {"dp": {"epsilon": 40}},
    "both": {"secure_aggregation": True, "dp": {"epsilon": 40}},
}
# Each fills every field of its reply, unless a privacy mode keeps it back.
ASKED = [
    requests.InitialWeightsRequest(),
    requests.FrozenWeightsRequest(frozen_sha256="0"),
    requests.CountRequest(),
    requests.Question(question="size"),
    requests.TrainRequest(round=1, with_validation=True),
    requests.ValidationRequest(round=1),
    requests.AnalysisRequest(weights_sha256="0"),
    requests.TestRequest(temperatures=[1.0]),
]
SURVEY = requests.SurveyRequest()


def connected(domains, mode):
    settings = {"method": "user_methods:Telltale", "backbone": "mlp", "image_size": 8}
    settings |= {"data": domains, "target": "blue", "local_steps": 1, "profile": "cpu"}
    strategy, grid = SiteStrategy(**settings | MODES[mode]), TappedGrid()
    strategy.connect(grid)
    return strategy, grid


def ask(strategy, grid, request):
    """What the first site put on the wire, and the reply that the server made of it."""
    is_test = isinstance(request, requests.TestRequest)
    sites = strategy.federation.targets if is_test else strategy.federation.sources
    grid.traffic.clear()
    state = ServerState(strategy.history.state.weights)
    found = strategy.exchange.gather(grid, dict.fromkeys(sites, request), state)
    sent = [m.content for m in grid.traffic if is_reply(m) and m.metadata.group_id == sites[0]]
    return sent, found.good[sites[0]]


def observed_rules(strategy, grid, request):
    """What happens to each field, judged by the traffic alone."""
    kind = request.reply_type
    try:
        (sent, first), (_, second) = ask(strategy, grid, request), ask(strategy, grid, request)
    except InputError as error:
        if "rules out" not in str(error):
            raise
        return {field: {WITHHELD} for field in kind.model_fields}

    summed, visible = set(), set()
    for content in sent:
        if "stage" in fields_in(content):
            masked = unpack(replies.MaskedReply, content)
            summed |= {name.split("/")[0] for layout in masked.layouts for name, _ in layout}
            visible |= json.loads(masked.public).keys()
        else:
            visible |= {name.split("/")[0] for name in arrays_in(content)}
            for name, value in fields_in(content).items():
                if value != kind.model_fields[name].default:
                    visible.add(name)
    assert not summed & visible

    again = second.arrays()
    noised = {n.split("/")[0] for n, a in first.arrays().items() if not np.allclose(a, again[n])}
    rules = {}
    for field in kind.model_fields:
        found = {rule for rule, fields in ((SUMMED, summed), (NOISED, noised)) if field in fields}
        rules[field] = found or {OPEN if field in visible else WITHHELD}
    return rules


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("asked", ASKED, ids=lambda request: request.kind)
def test_each_field_leaves_as_the_table_says(asked, mode, domains, monkeypatch):
    monkeypatch.setattr("fedcausal_app.clients.handlers.find_mixed_up", lambda *_: [0, 1])
    strategy, grid = connected(domains, mode)
    kind, policy = asked.reply_type, strategy.federation.policy
    expected = {field: policy.rules(kind, field) for field in kind.model_fields}
    if kind is replies.TrainReply and not policy.is_secure:
        expected["weight"] = {WITHHELD}  # only a secure sum needs it
    assert observed_rules(strategy, grid, asked) == expected


@pytest.mark.parametrize("mode", MODES)
def test_the_roll_call_tells_what_the_table_says(mode, domains, tmp_path):
    root = tmp_path / "images"
    shutil.copytree(domains, root)
    (root / "grey/one/broken.png").write_text("no image")
    (root / "grey/empty").mkdir()  # which earns a warning
    if "dp" not in MODES[mode]:  # which would refuse to measure its window
        save_image(root / "grey/one/deep.png", noise(0)[..., 0].astype(np.uint16))
    strategy, grid = connected(root, mode)
    sites = {site["name"]: site for site in fields_in(grid.traffic[1].content)["sites"]}
    told = sites["grey"] | {"counts": sum(sites["grey"]["counts"]["train"].values())}
    policy = strategy.federation.policy
    expected = set(policy.fields(replies.SiteInfo, OPEN)) - {"window"}  # only a profile sets that
    expected -= {"examples", "features", "case_depth"}  # which only other tasks have
    assert {field for field, value in told.items() if value} == expected


@pytest.mark.parametrize("mode", MODES)
def test_the_survey_leaves_as_the_table_says(mode, domains, clip):
    strategy, grid = connected(domains, mode)
    settings = strategy.settings.changed({"backbone": f"open_clip:local-dir:{clip}"})
    draft = replace(strategy.federation.plan, settings=settings, vets_interventions=True)
    strategy.federation = Federation(grid, with_backbone(draft)[0], Origin())
    strategy.exchange = open_exchange(strategy.federation, budget=strategy.budget)
    expected = strategy.federation.policy.rules(replies.SurveySums, "sums")
    assert observed_rules(strategy, grid, SURVEY) == {"sums": expected}


def test_no_reply_and_no_field_is_left_out_of_the_table_or_of_these_tests():
    kinds = {request.reply_type for request in requests.REQUESTS.values()}
    always_open = {replies.RollCallReply, replies.Receipt}
    outside_runs = {replies.EvaluationReply}  # tests/deployment/test_evaluation.py has it
    assert (
        kinds == {request.reply_type for request in (*ASKED, SURVEY)} | always_open | outside_runs
    )
    kinds |= {replies.SiteInfo, replies.MaskedReply, replies.StatusReply}
    assert {kind: set(kind.model_fields) for kind in kinds} == {
        kind: set(row) for kind, row in TABLE.items()
    }


def test_a_field_that_the_table_forgot_stays_at_the_site(monkeypatch):
    monkeypatch.delitem(TABLE[replies.TrainReply], "has_private_state")
    reply = replies.TrainReply(has_private_state=True)
    assert PrivacyPolicy().withhold(reply).has_private_state
    assert not PrivacyPolicy(is_secure=True).withhold(reply).has_private_state


def test_the_manual_gives_the_same_table():
    words = {"open": OPEN, "summed": SUMMED, "noised": NOISED, "withheld": WITHHELD}
    row = r"^\| `(\w+)` \| ([^|]+) \| [^|]+ \| (\w+) \| (\w+) \|$"
    documented = {}
    for kind, fields, *rules in re.findall(row, (ROOT / "docs/security.md").read_text(), re.M):
        for field in re.findall(r"`(\w+)`", fields):
            documented.setdefault(kind, {})[field] = tuple(words[rule] for rule in rules)
    wrappers = (replies.RollCallReply, replies.MaskedReply)
    assert documented == {k.__name__: row for k, row in TABLE.items() if k not in wrappers}
