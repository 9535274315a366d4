"""A site's part of `evaluate --engine`: score a finished model, with no training."""

import tempfile
from pathlib import Path

from fedcausal_app.common.arrays import sha256
from fedcausal_app.common.hardware import using_threads
from fedcausal_app.datasets.checks.seen import VALIDATED
from fedcausal_app.deployment.site.models import keep_model, seen_by_model
from fedcausal_app.deployment.site.profile import SiteProfile
from fedcausal_app.errors import DeclinedError, RefusalError
from fedcausal_app.inference.labelled_images import AllTrainedError, units_by_class
from fedcausal_app.inference.model import Model
from fedcausal_app.methods import registry
from fedcausal_app.planning.plan import Plan
from fedcausal_app.privacy.policy import LEAST_IMAGES
from fedcausal_app.protocol.replies import EvaluationReply, Reply, RollCallReply, SiteInfo
from fedcausal_app.protocol.requests import EvaluationRequest, Request, RollCall
from fedcausal_app.stored.files import make_private_folder


def respond_to_evaluation(request: Request, plan: Plan, profile: SiteProfile) -> Reply:
    """Answer under a plan that `evaluates` a model. Consent to that allows nothing else."""
    if profile.requires_privacy:
        raise DeclinedError(
            f"Site {profile.name!r} declines: it requires privacy, which scores do not have."
        )
    if isinstance(request, RollCall):
        name = profile.name  # its hardware is not the server's concern here
        site = SiteInfo(name=name, role="target", domain=name, device="", precision="", threads=0)
        return RollCallReply(sites=[site], partitions=None)
    if not isinstance(request, EvaluationRequest) or sha256(request.weights) != plan.evaluates:
        raise RefusalError("This run may only score the model that its plan names.")
    make_private_folder(profile.state)
    with tempfile.TemporaryDirectory(dir=profile.state) as folder, using_threads(profile.threads):
        registry.load(plan.settings.algorithm)
        keep_model(request, plan.settings, Path(folder))
        reading = {"fit": profile.fit, "window": profile.window, "precision": profile.precision}
        model = Model(folder, profile.device, False, None, False, **reading)
    if model.task.is_multi_label or profile.is_multi_label:
        raise DeclinedError(f"Site {profile.name!r} sends scores of one label, not of findings.")
    model.settings = model.settings.model_copy(update=profile.listing() | {"task": model.task.name})
    model.seen_folder = seen_by_model(profile.state, plan.evaluates)
    with using_threads(profile.threads):
        return _score(model, profile)


def _score(model: Model, profile: SiteProfile) -> EvaluationReply:
    try:
        files = model.identify(model.list_labelled(profile.data)).to_score()
    except AllTrainedError:
        raise DeclinedError(
            f"Site {profile.name!r} has only images that trained the model."
        ) from None
    # Hiding a small class's own scores would not do, since the others' and the total give them.
    patients = units_by_class(files.labels, files.units, len(model.classes))
    is_large = patients[files.labels] >= LEAST_IMAGES
    if not is_large.any():
        raise DeclinedError(
            f"Site {profile.name!r} sends no scores of classes with under {LEAST_IMAGES} patients "
            "or distinct images."
        )
    images = model.examine_labelled(files, with_features=False).take(is_large)
    found = model.score(images, LEAST_IMAGES)
    is_unknown = profile.name in model.spec.trained_on and not model.seen_folder
    kind = "validation" if (files.seen == VALIDATED).any() else "new"
    fields = {key: found.pop(key) for key in ("classes", "by_patient")}
    fields["scores"] = {
        k: v for k, v in found.items() if k not in ("class_counts", "sets", "adapted", "task")
    }
    fields["images"] = "perhaps trained on" if is_unknown else kind
    return EvaluationReply.model_validate(fields | {"omits_small_classes": not is_large.all()})
