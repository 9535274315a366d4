"""Methods as a user would write them, which exercise the hooks that FedAvg and FedUni leave out."""

import os
from dataclasses import replace
from types import MappingProxyType

import numpy as np
import torch
from pydantic import Field

from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.fedcausal import FedCausal
from fedcausal_app.settings import Options


class Tally(FedAvg):
    """Counts visits and images through private state, extras, questions and the broadcast."""

    def answer(self, local, question):
        return {question: torch.tensor(sum(len(labels) for _, labels in local.batches("train")))}

    def prepare(self, state, server):
        answers = server.ask(server.sampled, "images", state)
        total = sum(answer["images"] for answer in answers.values())
        return replace(state, broadcast={"total": np.asarray(total)})

    def finish(self, local):
        local.private["visits"] = local.private.get("visits", torch.tensor(0)) + 1
        return {"visits": local.private["visits"], "heard": local.broadcast["total"]}

    def aggregate(self, state, updates, server):
        seen = {f"{u.site}.{key}": value for u in updates for key, value in u.extras.items()}
        return replace(super().aggregate(state, updates, server), memory=state.memory | seen)


class BrakeOptions(Options):
    keep: float = Field(1.0, ge=0, description="Share of each gradient that is kept.")


class Brake(FedAvg):
    name = "brake"
    options_type = BrakeOptions

    def step(self, local, images, labels):
        def scale_gradients():
            for parameter in local.model.parameters():
                parameter.grad *= self.options.keep

        loss = self.loss(local, images, labels)
        local.descend(loss, self.optimizer, scale_gradients)
        return {"loss": loss}


class Restart(FedAvg):
    """Replaces the weights before every round."""

    def prepare(self, state, server):
        return replace(state, weights={name: 0 * array for name, array in state.weights.items()})


class Relapse(FedAvg):
    """Unlearns from round 10 on."""

    def loss(self, local, images, labels):
        return super().loss(local, images, labels) * (1 if local.number < 10 else -1)


class Vanish(FedAvg):
    """Takes its process with it."""

    def start(self, local):
        os._exit(1)


class Crash(FedAvg):
    def start(self, local):
        if local.number == 2 and local.site == "client-1":
            raise OSError("the scanner caught fire")
        super().start(local)


class CountSteps(FedAvg):
    """Logs each step's number."""

    steps = 0

    def step(self, local, images, labels):
        self.steps += 1
        return super().step(local, images, labels) | {"step": torch.tensor(self.steps - 1)}


class SendsDoubles(FedAvg):
    """NumPy's numbers are float64 unless one says otherwise."""

    def begin(self, state, server):
        return replace(state, broadcast={"scale": np.asarray(2.0)})

    def loss(self, local, images, labels):
        return local.broadcast["scale"] * super().loss(local, images, labels)


class Telltale(FedAvg):
    """Has something to say in every field of every reply."""

    sums_suffice = True
    budget_shares = MappingProxyType({"size": 0.5})

    def answer(self, local, question):
        return {question: torch.tensor([float(local.examples)])}

    def finish(self, local):
        local.private["seen"] = torch.ones(1)
        return {"size": torch.tensor([float(local.examples)])}


class OneBlock(FedAvg):
    """Trains the head and the first block of a ResNet."""

    def build_model(self, backbone, classes):
        for name, parameter in backbone.named_parameters():
            parameter.requires_grad = ".layer1.0." in name
        return super().build_model(backbone, classes)


class OneBlockSentWhole(FedAvg):
    """The same training, but it freezes at the site, where the server cannot see it."""

    def start(self, local):
        for name, parameter in local.model.backbone.named_parameters():
            parameter.requires_grad = ".layer1.0." in name
        super().start(local)


class Thaw(FedAvg):
    """Trains the backbone from round 2 on."""

    def build_model(self, backbone, classes):
        return super().build_model(backbone.requires_grad_(False), classes)

    def start(self, local):
        local.model.backbone.requires_grad_(local.number > 1)
        super().start(local)


class Seeded(FedAvg):
    """Its network and its checks depend on the run's settings."""

    def check_settings(self):
        assert self.settings.optimizer == "sgd"

    def build_model(self, backbone, classes):
        model = super().build_model(backbone, classes)
        model.seed = self.settings.seed
        return model


class WarmUp(FedAvg):
    def start(self, local):
        if local.number == 1:
            local.model.backbone.requires_grad_(False)
        super().start(local)


class InPlace(FedAvg):
    """Ruins its second round, in the arrays that it was given."""

    def aggregate(self, state, updates, server):
        for name, array in self.average(updates).items():
            state.weights[name] = array * (server.number == 1)
        return state


class Wide(FedAvg):
    def aggregate(self, state, updates, server):
        weights = {name: array.astype(np.float64) for name, array in self.average(updates).items()}
        return replace(state, weights=weights)


class Forgetful(FedAvg):
    def aggregate(self, state, updates, server):
        return replace(state, weights={"head.bias": state.weights["head.bias"]})


class Ragged(FedAvg):
    def finish(self, local):
        return {"sums": np.zeros(1 if local.site == "client-2" else 3)}

    def aggregate(self, state, updates, server):
        return replace(state, memory=self.average(updates, "extras"))


class Still(FedAvg):
    def start(self, local):
        self.optimizer = local.optimizer(local.model.parameters(), lr=0.0)


class Stiff(FedCausal):
    @classmethod
    def default_settings(cls, settings):
        own = (
            {"fedcausal.penalty": 7, "fedcausal.views": 3}
            if settings.is_tuned
            else {"fedcausal.penalty": 1}
        )
        return super().default_settings(settings) | own
