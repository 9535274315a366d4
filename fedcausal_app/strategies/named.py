"""`SiteStrategy` for one method each. Keyword arguments are settings: `FedUni(lr=1e-3)`."""

from typing import Any, ClassVar

from fedcausal_app.strategies.site_strategy import SiteStrategy


class _Named(SiteStrategy):
    method_name: ClassVar[str]

    def __init__(self, **flags: Any) -> None:
        super().__init__(**{**flags, "method": self.method_name})


class FedUni(_Named):
    """FedUni: sites train on their own counterfactuals, and mask inactive features."""

    method_name = "feduni"


class CauFedCLIP(_Named):
    """CauFed-CLIP: sites learn prompts and a causal module on a frozen encoder."""

    method_name = "caufed-clip"


class FedCausal(_Named):
    """fedcausal: a closed-form start, then training with counterfactuals where they help."""

    method_name = "fedcausal"
