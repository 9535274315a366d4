"""An `Exchange` under secure aggregation, differential privacy, or both."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app import wire
from fedcausal_app.arrays import Arrays
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import Shapes
from fedcausal_app.names import some_of
from fedcausal_app.privacy.budget import Budget
from fedcausal_app.privacy.noise import noised, sensitivity
from fedcausal_app.server.exchange import Exchange
from fedcausal_app.server.federation import Federation
from fedcausal_app.server.replies import Replies
from fedcausal_app.server.secure_sum import SecureSum
from fedcausal_app.wire import Parcel


class PrivacyExchange(Exchange):
    def __init__(
        self, federation: Federation, timeout: float | None, method: FedAvg, budget: Budget | None
    ) -> None:
        super().__init__(federation, timeout)
        self._method, self._budget = method, budget
        self._threshold, self._noise = 0, 0.0  # of the requests that are under way
        sampled = round(self._settings.fraction_train * len(federation.sources))
        if self._settings.secure_aggregation and sampled < 2:
            raise InputError(
                "Secure aggregation hides a site among others, so two or more must train in each "
                "round. Add sites, or raise 'fraction-train'."
            )

    def quorum_of(self, asked: int) -> int:
        least = max(asked // 2 + 1, 2) if self._settings.secure_aggregation else 1
        return max(super().quorum_of(asked), least)

    def _terms(
        self, kinds: Mapping[str, str], number: int, info: Mapping[str, Any]
    ) -> dict[str, Any]:
        asked, examples = len(kinds), self._federation.examples.values()
        self._threshold, self._noise = self.quorum_of(asked), 0.0
        terms: dict[str, Any] = {"weight-of-all": sum(map(self._method.weight_of_site, examples))}
        if not self._budget:
            # A start's sums do not change, so one without a site would give that site's away.
            if not number and set(kinds.values()) & {wire.ASK, wire.COUNT}:
                self._threshold = max(asked, 2)
        elif set(kinds.values()) & set(wire.SUMMED):
            if asked - len(away := self._federation.away(kinds)) < self._threshold:
                raise RunError(f"Too few sites to spend budget on: {some_of(away)} not connected.")
            seen = self._threshold if self._settings.secure_aggregation else 1
            multiplier = self._budget.draw(self._fraction(number, info), seen / asked)
            # Each site adds its part, so that no one ever holds the sum without noise.
            self._noise = terms["noise"] = multiplier / asked**0.5
        return terms

    def send(self, grid: Grid, messages: Iterable[Message]) -> Iterable[Message]:
        messages, send = list(messages), super().send
        kinds = {message.metadata.message_type for message in messages}
        if not (self._settings.secure_aggregation and kinds & set(wire.SUMMED)):
            return send(grid, messages)
        return SecureSum(messages, self._threshold, lambda one: list(send(grid, one))).run()

    def read(
        self,
        messages: Iterable[Message],
        kinds: Mapping[str, str],
        weights: Arrays,
        is_scored: bool = False,
        shapes: Shapes | None = None,
    ) -> Replies:
        replies, dp = super().read(messages, kinds, weights, is_scored, shapes), self._settings.dp
        missing = len(kinds) - len(replies.parcels)
        if dp and self._noise and missing and replies.parcels:  # make up for their parts
            site, first = next(iter(replies.parcels.items()))
            own = {n: a for n, a in first.arrays.items() if n in first.info.get("noised", [n])}
            topped = noised(own, self._noise * sensitivity(dp) * missing**0.5)
            topped = {name: np.asarray(array, own[name].dtype) for name, array in topped.items()}
            replies.parcels[site] = Parcel(first.info, first.arrays | topped)
        return replies

    def _fraction(self, number: int, info: Mapping[str, Any]) -> float:
        """Of what is left. A round that is repeated so makes the later ones noisier."""
        shares, rounds = self._method.budget_shares, self._settings.rounds
        if "question" not in info:
            return 1 / (rounds - number + 1)
        if number or info["question"] not in shares:
            raise InputError(f"The question {info['question']!r} has no share of the budget.")
        later = list(shares.values())[list(shares).index(info["question"]) :]
        return later[0] / (sum(later) + (1 - sum(shares.values())) * (rounds > 0))
