"""Which form of a method runs in the privacy modes, and why some methods cannot."""

from importlib.util import find_spec
from inspect import getmembers, isfunction

from fedcausal_app.errors import InputError
from fedcausal_app.methods.fedavg import FedAvg, trait_covers
from fedcausal_app.methods.per_image import PerImage
from fedcausal_app.settings import Settings


def private_form(method_type: type[FedAvg], settings: Settings) -> FedAvg:
    """The method as it runs under secure aggregation or differential privacy.

    It fills in `dp.unit`, and raises `InputError` if the mode cannot protect this method.
    """
    allows_per_image = _allows_per_image(method_type, settings)
    if settings.dp and settings.dp.unit == "auto":
        options = settings.options | {"dp.unit": "image" if allows_per_image else "site"}
        settings = settings.model_copy(update={"options": options})
    method = method_type(settings)
    mode = "dp.epsilon" if settings.dp else "secure-aggregation"
    way_out = (
        "" if settings.dp else " To show the server each update, set secure-aggregation=false."
    )
    if (rule := method.server_rule.name) != "mean":
        raise InputError(
            f"{rule} needs each site's own update, which {mode!r} hides. Use the mean.{way_out}"
        )
    if not trait_covers(method_type, "sums_suffice", {"begin", "prepare", "aggregate"}):
        raise InputError(
            f"{settings.method} needs each site's own update, which {mode!r} hides. If its "
            f"server needs only their mean, give its class `sums_suffice = True`.{way_out}"
        )
    if settings.fraction_train < 1 and not settings.dp:
        raise InputError(
            "Under secure aggregation, sums over changing sets of sites would show single sites "
            "as their differences. Unset 'fraction-train', or set secure-aggregation=false."
        )
    method.prepare_for_privacy()
    if not settings.dp:
        return method
    _check_dp_settings(settings)
    if settings.dp.unit == "site":
        if method.asks_sites and not method.budget_shares:
            raise InputError(
                f"{method.name} asks the sites for statistics that a whole site's noise would "
                "destroy. Use another method."
            )
        return method
    if settings.is_multi_label:
        raise InputError("dp.unit=image cannot do a multi-label task. Set dp.unit=site.")
    if not (allows_per_image and method.options_allow_per_image):
        raise InputError(
            "Only a linear head on a frozen encoder can bound each image's effect: "
            "fedcausal, fed3r, fedavg with frozen=true. Use one, or set dp.unit=site."
        )
    if settings.predict_views:
        raise InputError("dp.unit=image trains on no counterfactuals. Unset 'predict-views'.")
    return PerImage(method)


def _check_dp_settings(settings: Settings) -> None:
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


def _allows_per_image(method_type: type[FedAvg], settings: Settings) -> bool:
    """`PerImage` trains in the method's place, so it would ignore a subclass's own functions."""
    if not (settings.dp and settings.frozen) or settings.is_multi_label:
        return False
    functions = {name for name, _ in getmembers(method_type, isfunction)}
    ignored = functions - {"check_settings", "check_backbone"}
    return trait_covers(method_type, "has_per_image_form", ignored)
