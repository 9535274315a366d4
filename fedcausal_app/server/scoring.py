"""After the rounds: have the targets test a model, and the sources analyse it."""

from collections.abc import Sequence

from flwr.serverapp import Grid

from fedcausal_app.common.arrays import Arrays, select, sha256
from fedcausal_app.evaluation.metrics import Metrics
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.protocol import replies, requests
from fedcausal_app.server.exchange import Exchange
from fedcausal_app.server.replies import Replies


def score_at_targets(
    exchange: Exchange, grid: Grid, state: ServerState, temperatures: Sequence[float] = ()
) -> tuple[dict[str, Metrics], dict[str, Arrays]]:
    """Each test's scores, and its sums for the report. A deployed target may be absent."""
    targets, is_deployed = exchange.federation.targets, exchange.federation.is_deployed
    asked = dict.fromkeys(targets, requests.TestRequest(temperatures=list(temperatures)))
    received: Replies[replies.TestReply] = exchange.gather(grid, asked, state)
    if not is_deployed:
        received.require(len(targets), targets, "The test")
    scores, sums = {}, {}
    exchange.mixed_up |= {site: reply.mixed_up for site, reply in received.good.items()}
    for site, reply in received.good.items():
        details = reply.model_dump(mode="json", include={"details"})["details"]
        for number, name in enumerate(reply.tests):
            if name == site or not is_deployed:  # a real site speaks only for itself
                scores[name] = details.get(name, {}) | reply.tests[name]
                sums[name] = select(reply.prediction_sums | reply.feature_sums, str(number))
    return scores, sums


def analyse_at_sources(
    exchange: Exchange,
    grid: Grid,
    weights: Arrays,
    sites: list[str],
    fitted: Arrays,
    groups: dict[str, int],
) -> dict[str, Arrays]:
    """Each site's sums for `diagnostics.analysis`. One that is absent has no entry."""
    request = requests.AnalysisRequest(weights_sha256=sha256(weights))
    asked = {site: request.replace(group=groups.get(site, 0)) for site in sites}
    received: Replies[replies.AnalysisSums] = exchange.gather(
        grid, asked, ServerState(weights, fitted)
    )
    if not fitted:
        exchange.mixed_up |= {site: reply.mixed_up for site, reply in received.good.items()}
    return {site: reply.sums for site, reply in received.good.items()}
