"""An `Exchange` under secure aggregation, differential privacy, or both."""

from collections.abc import Collection, Container, Iterable
from typing import Any

import numpy as np
from flwr.app import Message
from flwr.serverapp import Grid

from fedcausal_app.common.events import tell
from fedcausal_app.common.names import some_of
from fedcausal_app.errors import InputError, RunError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.rounds import Shapes
from fedcausal_app.privacy.budget import Budget
from fedcausal_app.privacy.noise import noised, sensitivity
from fedcausal_app.privacy.policy import NOISED, SUMMED, Rule
from fedcausal_app.protocol.requests import CountRequest, Question, SiteRequest, SurveyRequest
from fedcausal_app.server.exchange import Exchange
from fedcausal_app.server.federation import Federation
from fedcausal_app.server.replies import Replies
from fedcausal_app.server.secure_sum import SecureSum

_MOST_ATTEMPTS = 3  # at a sum whose sites lose their connection and return
_NEEDS_ALL = (
    "A secure sum needs every source, since one without a site would show that site as a "
    "difference. If the sites accept that, set 'quorum' to go on without some."
)


class PrivacyExchange(Exchange):
    """Pays for noised replies from the budget, and gathers summed ones in a secure sum."""

    def __init__(
        self,
        federation: Federation,
        frozen: Collection[str],
        timeout: float | None,
        method: FedAvg,
        budget: Budget | None,
    ) -> None:
        super().__init__(federation, frozen, timeout)
        self._policy, self._method, self._budget = federation.policy, method, budget
        self._threshold, self._noise = 0, 0.0  # of the requests that are under way
        # Two sums with and without a site would show it, unless noise hides it or `quorum` allows.
        self._needs_all = self._policy.is_secure and not (budget or self._settings.quorum)
        sampled = round(self._settings.fraction_train * len(federation.sources))
        if self._policy.is_secure and sampled < 2:
            raise InputError(
                "Secure aggregation hides a site among others, so two or more must train in each "
                "round. Add sites, or raise 'fraction-train'."
            )

    def quorum_of(self, asked: int) -> int:
        least = max(asked // 2 + 1, 2) if self._policy.is_secure else 1
        return max(asked if self._needs_all else super().quorum_of(asked), least)

    def send(self, grid: Grid, messages: Iterable[Message]) -> Iterable[Message]:
        send = super().send
        if not self._applies(SUMMED):
            return send(grid, messages)
        requests = list(messages)
        for _ in range(_MOST_ATTEMPTS):
            secure = SecureSum(requests, self._weights, self._threshold, lambda m: send(grid, m))
            replies = secure.run()
            if not (self._needs_all and self.federation.is_deployed and secure.awaits):
                break
            tell("note", f"The secure sum has lost {some_of(secure.awaits)}, and begins again.")
            self.federation.wait_for_sites(grid, self._asked, len(self._asked))
            if any(self.federation.node_of(site) is None for site in self._asked):
                break
        if self._needs_all and not secure.has_result:
            tell("note", _NEEDS_ALL)
        return replies

    def read(self, messages: Iterable[Message], shapes: Shapes | None = None) -> Replies[Any]:
        replies, dp = super().read(messages, shapes), self._policy.dp
        missing = len(self._asked) - len(replies.good)
        if dp and self._noise and missing and replies.good:  # make up for their parts of the noise
            site, first = next(iter(replies.good.items()))
            arrays = first.arrays()
            topped = noised(arrays, self._noise * sensitivity(dp) * missing**0.5)
            topped = {name: np.asarray(array, arrays[name].dtype) for name, array in topped.items()}
            replies.good[site] = first.with_arrays(topped)
        return replies

    def _applies(self, rule: Rule) -> bool:
        return any(self._policy.fields(asked.reply_type, rule) for asked in self._asked.values())

    def _optional_weights(self) -> Container[str]:
        return self._weights if self._policy.dp else self._frozen  # only what trains is noised

    def _privacy_terms(self) -> dict[str, Any]:
        count, request = len(self._asked), next(iter(self._asked.values()), SiteRequest())
        self._threshold, self._noise = self.quorum_of(count), 0.0
        if self._budget and self._applies(NOISED):
            away = [site for site in self._asked if self.federation.node_of(site) is None]
            if count - len(away) < self._threshold:
                raise RunError(f"Too few sites to spend budget on: {some_of(away)} not connected.")
            seen = self._threshold if self._policy.is_secure else 1
            multiplier = self._budget.draw(self._share_of_budget(request), seen / count)
            # Each site adds its part, so that no one ever holds the sum without noise.
            self._noise = multiplier / count**0.5
        elif self._is_of_start(request):
            # A start's sums do not change, so one without a site would give that site's away.
            self._threshold = max(count, 2)
        total = sum(map(self._method.weight_of_site, self.federation.examples.values()))
        return {"noise": self._noise, "total_weight": total}

    def _is_of_start(self, request: SiteRequest) -> bool:
        if isinstance(request, Question):
            return not request.round or request.question in self._method.repeated_questions
        return isinstance(request, CountRequest | SurveyRequest)

    def _share_of_budget(self, request: SiteRequest) -> float:
        """The share of what is left to spend now. A repeated round makes the later ones noisier."""
        shares, rounds = self._method.budget_shares, self._settings.rounds
        if not isinstance(request, Question):
            return 1 / (rounds - request.round + 1)
        if request.round or request.question not in shares:
            raise InputError(f"The question {request.question!r} has no share of the budget.")
        later = list(shares.values())[list(shares).index(request.question) :]
        for_rounds = 1 - sum(shares.values()) if rounds else 0
        return later[0] / (sum(later) + for_rounds)
