"""What a site does with each kind of request. Every reply leaves through `respond`."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from fedcausal_app.clients.runtime import SiteRuntime
from fedcausal_app.clients.survey import answer_survey
from fedcausal_app.clients.training import SiteRound, train
from fedcausal_app.common import hardware
from fedcausal_app.common.arrays import join, sha256
from fedcausal_app.common.names import name_key
from fedcausal_app.datasets import Split
from fedcausal_app.diagnostics.examination import MOST_VALIDATED, subsample
from fedcausal_app.diagnostics.predictions import TEMPERATURES, find_mixed_up
from fedcausal_app.errors import RefusalError
from fedcausal_app.methods import registry
from fedcausal_app.methods.configurable import call_hook
from fedcausal_app.models.calibration import Calibration
from fedcausal_app.models.classifier import to_arrays
from fedcausal_app.models.seeding import seeded
from fedcausal_app.privacy.noise import add_noise
from fedcausal_app.privacy.policy import NOISED, SUMMED
from fedcausal_app.protocol import replies, requests


def respond(runtime: SiteRuntime, request: requests.Request) -> replies.Reply:
    """Do what is asked, and return as much of the reply as the privacy policy lets out."""
    settings, policy = runtime.settings, runtime.policy
    with hardware.using_threads(settings.threads), hardware.repeatable(settings.deterministic):
        if not isinstance(request, requests.SiteRequest):
            return policy.withhold(_HANDLERS[type(request)](runtime, request))
        if not (_fits_role(runtime, request) and policy.allows(request.reply_type)):
            raise RefusalError(f"The site's role or the run's privacy rules out {request.kind!r}.")
        if request.frozen_sha256 and not isinstance(request, requests.FrozenWeightsRequest):
            request = _with_frozen_weights(runtime, request)
        if policy.fields(request.reply_type, SUMMED):
            from fedcausal_app.clients.secure_sum import answer_securely  # slow to import

            return answer_securely(runtime, request, _protected_reply)
        return _protected_reply(runtime, request)


def _fits_role(runtime: SiteRuntime, request: requests.SiteRequest) -> bool:
    if isinstance(request, requests.SurveyRequest | requests.CountRequest):
        is_planned = runtime.plan.vets_interventions or isinstance(request, requests.CountRequest)
        return is_planned and request.site in runtime.data.sources
    if runtime.plan.is_draft:
        return False
    if isinstance(request, requests.FrozenWeightsRequest | requests.Delivery):
        return True
    return isinstance(request, requests.TestRequest) != (request.site in runtime.data.sources)


def _with_frozen_weights(
    runtime: SiteRuntime, request: requests.SiteRequest
) -> requests.SiteRequest:
    if not (frozen := runtime.frozen_weights.find(request.frozen_sha256, request.classes)):
        raise RefusalError(f"Site {request.site!r} has lost its copy of the frozen weights.")
    return request.replace(weights=frozen | request.weights)


def _protected_reply(runtime: SiteRuntime, request: requests.SiteRequest) -> replies.Reply:
    reply = runtime.policy.withhold(_HANDLERS[type(request)](runtime, request))
    if runtime.policy.fields(type(reply), NOISED):
        return add_noise(runtime.policy, request, reply, runtime.model(request.classes))
    return reply


def _roll_call(runtime: SiteRuntime, request: requests.RollCall) -> replies.RollCallReply:
    names = [*runtime.data.sources, *runtime.data.targets][request.partition :: request.partitions]
    for name in names if request.is_new_run else ():  # before any image is encoded
        runtime.check(name)
    agreed = runtime.settings.classes
    sites = [runtime.policy.describe(runtime.describe(name), agreed) for name in names]
    if runtime.encoder:
        runtime.encoder.release()
    return replies.RollCallReply(sites=sites, partitions=request.partitions)


def _initial_weights(
    runtime: SiteRuntime, request: requests.InitialWeightsRequest
) -> replies.InitialWeights:
    weights = runtime.model(request.classes).get_weights()
    return replies.InitialWeights(weights=weights, frozen=runtime.frozen_names)


def _frozen_weights(
    runtime: SiteRuntime, request: requests.FrozenWeightsRequest
) -> replies.FrozenWeightsReply:
    if request.weights:
        runtime.frozen_weights.keep(request.weights)
    weights = runtime.frozen_weights.find(request.frozen_sha256, request.classes)
    return replies.FrozenWeightsReply(is_held=weights is not None)


def _count(runtime: SiteRuntime, request: requests.CountRequest) -> replies.ClassCounts:
    by_key = {name_key(name): n for name, n in runtime.counts(request.site)["train"].items()}
    counts = [by_key.get(name_key(name), 0) for name in request.classes]
    sums = {"counts": np.array(counts), "examples": np.array(runtime.examples(request.site))}
    return replies.ClassCounts(sums=sums)


def _answer(runtime: SiteRuntime, request: requests.Question) -> replies.Answer:
    local = runtime.begin(request)
    runtime.restore(local, request)
    with seeded(local.seed("answer"), runtime.device):
        answer = call_hook(registry.create(runtime.settings).answer, local, request.question)
    return replies.Answer(sums=to_arrays(answer))


def _train(runtime: SiteRuntime, request: requests.TrainRequest) -> replies.TrainReply:
    local, method = runtime.begin(request), registry.create(runtime.settings)
    if runtime.encoder:  # only a method's start reads a tuned encoder's pretrained features
        runtime.encoder.release()
    started = time.perf_counter()
    is_scored = request.with_validation and runtime.policy.allows(replies.ValidationReply)
    validation = runtime.validate(local) if is_scored else None
    runtime.restore(local, request)
    local.resident = runtime.keep_on_device(local)
    with seeded(local.seed("model"), runtime.device):
        method.server_rule.before_training(local)
        losses = train(method, local)
        extras = call_hook(method.finish, local) | method.server_rule.after_training(local)
    seconds = time.perf_counter() - started
    store = runtime.store(local.site)
    is_saved = store.save(local.number, to_arrays(local.private), request.last_round + 1)

    weights, weight = local.model.get_weights(), 1
    for name in runtime.frozen_names:  # a method may thaw one, or change it by hand
        if np.array_equal(weights[name], request.weights[name]):
            del weights[name]
    if request.secure:
        weight = method.weight_of_site(runtime.examples(local.site))
    return replies.TrainReply(
        validation=validation,
        weights=weights,
        extras=to_arrays(extras),
        losses=losses,
        weight=weight,
        seconds=seconds,
        has_private_state=is_saved,
    )


def _validate(runtime: SiteRuntime, request: requests.ValidationRequest) -> replies.ValidationReply:
    return replies.ValidationReply(validation=runtime.validate(runtime.begin(request)))


def _test(runtime: SiteRuntime, request: requests.TestRequest) -> replies.TestReply:
    local, calibration = runtime.begin(request), Calibration(familiar=request.broadcast)
    tests, details, of_predictions, of_features, mixed_up = {}, {}, {}, {}, []
    for number, (name, whole) in enumerate(local.splits.items()):
        split = whole.without_copies()
        with seeded(local.seed("predict"), runtime.device):
            examined = runtime.examine(local, split, runtime.settings.adapt)
            if request.temperatures:
                temperatures = np.array(request.temperatures)
                of_predictions[str(number)] = examined.prediction_sums(temperatures)
                of_features[str(number)] = examined.feature_sums(calibration)
        outputs = examined.log_probabilities
        scores = runtime.task.test_scores(outputs, split, local.classes, runtime.least_images)
        details[name] = {k: v for k, v in scores.items() if isinstance(v, list | dict)}
        tests[name] = {k: v for k, v in scores.items() if k not in details[name]}
        if runtime.settings.adapt:
            tests[name]["adaptation"] = examined.adaptation
        if len(whole) - len(split) >= runtime.least_images:
            tests[name] |= _with_copies(runtime, local, whole)
        if name == request.site:  # not a benchmark's tests at each p, which are made to mislead
            mixed_up += find_mixed_up(outputs, split.labels, runtime.least_images)
    return replies.TestReply(
        tests=tests,
        details=TypeAdapter(dict[str, replies.Details]).validate_python(details),
        prediction_sums=join(of_predictions),
        feature_sums=join(of_features),
        mixed_up=mixed_up,
    )


def _with_copies(runtime: SiteRuntime, local: SiteRound, whole: Split) -> replies.Scores:
    """The scores as most papers give them: on all of a test's images."""
    with seeded(local.seed("predict"), runtime.device):
        outputs = runtime.examine(local, whole, runtime.settings.adapt).log_probabilities
    scores = runtime.task.test_scores(outputs, whole, local.classes, runtime.least_images)
    return {f"{name}_with_copies": scores[name] for name in ("accuracy", "auc")}


def _analyse(runtime: SiteRuntime, request: requests.AnalysisRequest) -> replies.AnalysisSums:
    local, key = runtime.begin(request), (request.site, request.weights_sha256)
    split = subsample(local.splits["validation"], max(MOST_VALIDATED, 20 * len(local.classes)))
    with seeded(local.seed("predict"), runtime.device):
        examined = runtime.examined.pop(key, None) or runtime.examine(local, split)
        if request.broadcast:  # the second pass, which judges what was fitted to the first
            return replies.AnalysisSums(sums=examined.to_judge(request.broadcast, request.group))
        runtime.examined[key] = examined
        sums = examined.prediction_sums(TEMPERATURES) | examined.feature_sums(Calibration())
    mixed_up = find_mixed_up(examined.log_probabilities, split.labels, runtime.least_images)
    return replies.AnalysisSums(sums=sums | join({"fit": examined.to_fit()}), mixed_up=mixed_up)


def _receive(runtime: SiteRuntime, request: requests.Delivery) -> replies.Receipt:
    runtime.keep_model(request)
    return replies.Receipt(weights_sha256=sha256(request.weights))


_HANDLERS: dict[type[requests.Request], Callable[[SiteRuntime, Any], replies.Reply]] = {
    requests.RollCall: _roll_call,
    requests.InitialWeightsRequest: _initial_weights,
    requests.FrozenWeightsRequest: _frozen_weights,
    requests.CountRequest: _count,
    requests.SurveyRequest: answer_survey,
    requests.Question: _answer,
    requests.TrainRequest: _train,
    requests.ValidationRequest: _validate,
    requests.TestRequest: _test,
    requests.AnalysisRequest: _analyse,
    requests.Delivery: _receive,
}
