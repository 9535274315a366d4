"""Send the kept model to every deployed site that took part."""

from flwr.serverapp import Grid

from fedcausal_app.common.arrays import Arrays, sha256
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.protocol.replies import Receipt
from fedcausal_app.protocol.requests import Delivery
from fedcausal_app.server.exchange import Exchange
from fedcausal_app.server.replies import Replies


def deliver(
    exchange: Exchange, grid: Grid, description: str, weights: Arrays, familiar: Arrays
) -> list[str]:
    """Returns the sites that did not confirm the model's hash. `description` is `model.json`."""
    federation = exchange.federation
    # A site's own test images are the target `name/test`, on the same node.
    sites = sorted({name.partition("/")[0] for name in (*federation.sources, *federation.targets)})
    asked = dict.fromkeys(
        filter(federation.sites.__contains__, sites), Delivery(description=description)
    )
    received: Replies[Receipt] = exchange.gather(grid, asked, ServerState(weights, familiar))
    digest = sha256(weights)
    confirmed = {
        site for site, receipt in received.good.items() if receipt.weights_sha256 == digest
    }
    return [site for site in asked if site not in confirmed]
