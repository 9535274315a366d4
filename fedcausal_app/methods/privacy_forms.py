"""Which form of a method runs in the privacy modes, and why some cannot."""

from importlib.util import find_spec

from fedcausal_app.errors import InputError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.per_image import PerImage
from fedcausal_app.settings import Settings
from fedcausal_app.settings.schema import PER_IMAGE_METHODS

_SERVER_HOOKS = {"begin", "prepare", "aggregate"}


def private_form(kind: type[FedAvg], settings: Settings) -> FedAvg:
    dp, method = settings.dp, kind(settings)
    mode = "dp.epsilon" if dp else "secure-aggregation"
    if (rule := method.server_rule.name) != "mean":
        raise InputError(
            f"{rule} needs each site's own update, which {mode!r} hides. Use the mean."
        )
    if not _sums_suffice(kind):
        raise InputError(
            f"{settings.method} needs each site's own update, which {mode!r} hides. If its "
            "server only sums or averages, give its class `sums_suffice = True`."
        )
    method.prepare_for_privacy()
    if not dp:
        return method
    if settings.clip_norm:
        raise InputError(
            "'clip-norm' would shrink the noise. Unset it: 'dp.clip' bounds an update."
        )
    if not find_spec("dp_accounting"):
        raise InputError("'dp.epsilon' needs an accountant. Run: pip install dp-accounting")
    if settings.test_share or settings.images_per_domain:
        raise InputError(
            "'test-share' and 'images-per-domain' pick source images outside the privacy budget. "
            "Unset them."
        )
    return _per_image(method) if dp.unit == "image" else _per_site(method)


def _sums_suffice(kind: type[FedAvg]) -> bool:
    for ancestor in kind.__mro__:
        if "sums_suffice" in vars(ancestor):
            return kind.sums_suffice
        is_ours = ancestor.__module__.startswith(f"{__package__}.")
        if not is_ours and _SERVER_HOOKS & vars(ancestor).keys():
            break
    return False


def _per_site(method: FedAvg) -> FedAvg:
    if method.asks_sites and not method.budget_shares:
        raise InputError(
            f"{method.name} asks the sites for statistics that a whole site's noise would destroy. "
            "Use another method."
        )
    return method


def _per_image(method: FedAvg) -> FedAvg:
    settings, options = method.settings, method.options
    has_more = any(getattr(options, part, False) for part in ("compressor", "causal"))
    if not settings.frozen or settings.method not in PER_IMAGE_METHODS or has_more:
        raise InputError(
            "Only a linear head on a frozen encoder can bound each image's effect: "
            f"{', '.join(PER_IMAGE_METHODS)} with frozen=true. Use one, or set dp.unit=site."
        )
    if settings.predict_views:
        raise InputError("dp.unit=image trains on no counterfactuals. Unset 'predict-views'.")
    return PerImage(method)
