"""A user's program against release 0.1. Add to it, but change nothing that stands here."""

import sys
from pathlib import Path

import torch
from flwr.serverapp.strategy import Strategy
from pydantic import Field

import fedcausal_app
from fedcausal_app import InputError, RunError, strategies
from fedcausal_app.clients.own import OwnSite, client_app
from fedcausal_app.engines.inline import InlineGrid
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import ServerState
from fedcausal_app.settings import Options


class MineOptions(Options):
    scale: float = Field(1.0, description="Of the loss.")


class Mine(FedAvg):
    name, options_type, sums_suffice = "mine", MineOptions, True

    def begin(self, state, server):
        answers = server.ask(server.examples, "count", state)
        assert sum(one["count"] for one in answers.values()) == sum(server.class_counts)
        return ServerState(state.weights, state.broadcast, state.memory)

    def answer(self, local, question):
        return {question: torch.tensor(local.examples)}

    def loss(self, local, images, labels):
        return self.options.scale * super().loss(local, images, labels)

    def finish(self, local):
        local.private["visits"] = local.private.get("visits", torch.tensor(0)) + 1
        return {}

    def aggregate(self, state, updates, server):
        assert all(one.site and one.weights and one.examples and not one.extras for one in updates)
        return super().aggregate(state, updates, server)


data = Path(sys.argv[1])
settings = {"data": data, "backbone": "mlp", "image_size": 8, "rounds": 1, "local_steps": 2}
settings |= {"engine": "inline", "profile": "cpu", "report": False, "progress": False}

run = fedcausal_app.run(method="__main__:Mine", mine={"scale": 2}, target="blue", **settings)
run = fedcausal_app.resume(run, rounds=2, progress=False)
assert {"format", "method", "selected_round", "final_weights_sha256", "validation"} <= {*run.result}
assert {"accuracy", "balanced_accuracy", "macro_f1", "auc", "count"} <= {
    *run.result["tests"]["blue"]
}

model = fedcausal_app.load(run.folder / "model", device="cpu", adapt=False, backbone=None)
one = model.predict(data / "blue")[0]
assert (one.label, one.confidence) == model.top(one, 1)[0]
assert (one.path.exists(), one.error, one.outlier_score) == (True, None, None)
assert one.unfamiliar in (True, False)
assert len(one.log_probabilities) == len(one.probabilities) == len(model.classes)
assert len(list(model.stream(data / "blue"))) == model.evaluate(data / "blue")["count"]

assert "blue" in fedcausal_app.inspect(data)["domains"]
compared = fedcausal_app.compare(methods=["fedavg"], target="blue", seeds=[0], **settings)
assert (compared.failed, compared.records[0]["method"]) == (0, "fedavg")

for name in ("FedUni", "CauFedCLIP", "FedCausal", "SiteStrategy", "RobustFedAvg", "FedOMG"):
    assert isinstance(getattr(strategies, name)(), Strategy)
strategy, grid = strategies.FedUni(clients=2, local_steps=1), InlineGrid()
assert strategy.start(grid, strategy.connect(grid), num_rounds=1).arrays
assert strategy.history.kept.number == 1
assert all(map(callable, (fedcausal_app.export, fedcausal_app.write_report, OwnSite, client_app)))
assert (issubclass(InputError, ValueError), issubclass(RunError, RuntimeError)) == (True, True)
