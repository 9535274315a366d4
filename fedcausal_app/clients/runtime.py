"""What a site does with each kind of request."""

import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedcausal_app import hardware, wire
from fedcausal_app.arrays import Arrays, clip_change, join, select
from fedcausal_app.clients.encoding import SiteEncoder, with_views
from fedcausal_app.clients.fingerprint import fingerprint
from fedcausal_app.clients.noising import protect
from fedcausal_app.clients.state_store import StateStore
from fedcausal_app.clients.training import SiteRound, train
from fedcausal_app.datasets import FederatedData, SiteData, Split
from fedcausal_app.datasets.pooled import PooledData
from fedcausal_app.diagnostics.calibration import TEMPERATURES
from fedcausal_app.diagnostics.examination import MOST_VALIDATED, Examination, spaced
from fedcausal_app.errors import RefusalError
from fedcausal_app.evaluation.metrics import auc, score_split
from fedcausal_app.evaluation.resampling import Answers
from fedcausal_app.methods import registry
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.calibration import Calibration
from fedcausal_app.models.classifier import Classifier, to_arrays, to_tensors
from fedcausal_app.models.frozen import CachedBackbone
from fedcausal_app.models.seeding import seeded
from fedcausal_app.names import name_key
from fedcausal_app.plan import Plan
from fedcausal_app.privacy.summands import summands
from fedcausal_app.settings.schema import OWN
from fedcausal_app.wire import Parcel

# Pixels. Making a small image's views costs more than scoring them, and keeping them costs little.
_LARGEST_KEPT_VIEW = 32


class SiteRuntime:
    """Serves one run's sites. It caches data and the network, and no result depends on that."""

    least_images = 1  # of a class, for the report's sums

    def __init__(self, plan: Plan, data: FederatedData, state: Path, secret: bytes = b"") -> None:
        self.plan, self.settings, self.data = plan, plan.settings, data
        self.device = hardware.choose_device(self.settings.device)
        self.precision = hardware.choose_precision(
            self.settings.precision, self.device, plan.is_heavy
        )
        self._room = hardware.room_for_data(self.device)
        self.views = registry.create(self.settings).views
        self._state, self._secret = state, secret
        self._encoder = plan.encoder and SiteEncoder(
            plan.encoder, self.views, self.device, self.precision
        )
        self._loaded: dict[str, SiteData] = {}
        self._resident: dict[str, torch.Tensor] = {}
        self._examined: dict[tuple[str, str], Examination] = {}
        self._fingerprints: dict[str, str] = {}
        self._models: dict[tuple[str, ...], Classifier] = {}

    def handle(self, kind: str, request: Parcel) -> Parcel:
        settings = self.settings
        with hardware.using_threads(settings.threads), hardware.repeatable(settings.deterministic):
            if kind == wire.SECURE:
                from fedcausal_app.clients.masking import take_part

                folder = self._store(request.info["site"]).folder
                return take_part(request, lambda: self._contribution(request), folder)
            if self.settings.secure_aggregation and kind in wire.SUMMED:
                raise RefusalError("Under secure aggregation a site answers only in a secure sum.")
            return self._act(kind, request)

    def _act(self, kind: str, request: Parcel) -> Parcel:
        dp, is_source = self.settings.dp, request.info.get("site") in self.data.sources
        allowed = {wire.ROLL_CALL: self.roll_call, wire.TEST: self.test}
        if is_source:
            allowed = {wire.ASK: self.answer, wire.TRAIN: self.train}
            allowed |= {} if self.settings.is_private else {wire.INITIAL: self.initial}
            allowed |= (
                {}
                if dp
                else {
                    wire.VALIDATE: self.validate,
                    wire.COUNT: self.count,
                    wire.ANALYSE: self.analyse,
                }
            )
        if kind not in allowed or (dp and request.info.get("validate")):
            raise RefusalError(f"The site's role or the run's privacy rules out {kind!r}.")
        reply = allowed[kind](request)
        if not (dp and kind in wire.SUMMED):
            return reply
        parameters = self._model(tuple(request.info["classes"])).named_parameters()
        return protect(dp, request, reply, [name for name, one in parameters if one.requires_grad])

    def _contribution(self, request: Parcel) -> tuple[dict[str, Any], Arrays, Arrays]:
        reply, settings = self._act(request.info["kind"], request), self.settings
        arrays, before = reply.arrays, join({"weights": select(request.arrays, "weights")})
        if "train" in reply.info:
            arrays |= clip_change(
                {name: arrays[name] for name in before}, before, settings.clip_norm
            )
        # Under differential privacy a site's size is withheld, and every site counts once.
        examples = 1 if settings.dp else sum(self._counts(request.info["site"])["train"].values())
        weight = registry.create(settings).weight_of_site(examples)
        share = weight / request.info["weight-of-all"]
        public: dict[str, Any] = {
            key: reply.info[key] for key in ("saved", "noised") if key in reply.info
        }
        public["dtypes"] = {name: array.dtype.name for name, array in arrays.items()}
        return public, *summands(reply.info, arrays, before, share, weight)

    def roll_call(self, request: Parcel) -> Parcel:
        """Describe this node's sites. A simulated node has its partition of them."""
        sites, partitions = [*self.data.sources, *self.data.targets], request.info.get("partitions")
        own = sites[request.info.get("partition", 0) :: partitions]
        described = [self._describe(site) for site in own]
        if self._encoder:
            self._encoder.release()
        return Parcel({"partitions": partitions, "sites": described})

    def initial(self, request: Parcel) -> Parcel:
        """The weights to start from, where only the sites know the network."""
        return Parcel({}, self._model(tuple(request.info["classes"])).get_weights())

    def count(self, request: Parcel) -> Parcel:
        own = {name_key(k): n for k, n in self._counts(request.info["site"])["train"].items()}
        counts = [own.get(name_key(name), 0) for name in request.info["classes"]]
        return Parcel({}, {"counts": np.array(counts)})

    def train(self, request: Parcel) -> Parcel:
        """Score the server's weights on the validation split, then train from them."""
        local, started = self._begin(request), time.perf_counter()
        validation = self._validate(local) if request.info["validate"] else None
        method, before = registry.create(self.settings), self._restore(local, request)
        local.resident = self._keep_on_device(local)
        with seeded(local.seed("model"), self.device):
            method.server_rule.before_training(local)
            losses = train(method, local)
            extras = method.finish(local) | method.server_rule.after_training(local)
        seconds = time.perf_counter() - started
        saved = self._store(local.site).save(local.number, to_arrays(local.private), before)
        return Parcel(
            {"validation": validation, "train": losses, "saved": saved, "seconds": seconds},
            join({"weights": local.model.get_weights(), "extras": to_arrays(extras)}),
        )

    def validate(self, request: Parcel) -> Parcel:
        return Parcel({"validation": self._validate(self._begin(request))})

    def answer(self, request: Parcel) -> Parcel:
        local = self._begin(request)
        self._restore(local, request)
        with seeded(local.seed("answer"), self.device):
            answer = registry.create(self.settings).answer(local, request.info["question"])
        return Parcel({}, to_arrays(answer))

    def test(self, request: Parcel) -> Parcel:
        local, tests, sums = self._begin(request), {}, {}
        calibration = Calibration(familiar=select(request.arrays, "broadcast"))
        for number, (name, split) in enumerate(local.splits.items()):
            with seeded(local.seed("predict"), self.device):
                examined = self._examine(local, split, self.settings.adapt)
                if temperatures := request.info.get("temperatures"):
                    sums[str(number)] = examined.prediction_sums(np.array(temperatures))
                    if not self.settings.is_private:
                        sums[str(number)] |= examined.feature_sums(calibration)
            found = examined.log_probabilities
            tests[name] = score_split(found, split) | {"auc": auc(found, split.labels)}
        return Parcel({"tests": tests}, join(sums))

    def analyse(self, request: Parcel) -> Parcel:
        """A source's two passes for the report. The second judges what the first has fitted."""
        local, fitted = self._begin(request), select(request.arrays, "broadcast")
        key = local.site, request.info["weights-sha256"]
        with seeded(local.seed("predict"), self.device):
            examined = self._examined.pop(key, None) or self._examine(
                local,
                spaced(local.splits["validation"], max(MOST_VALIDATED, 20 * len(local.classes))),
            )
            if fitted:
                return Parcel({}, examined.to_judge(fitted, request.info["groups"][local.site]))
            self._examined[key] = examined
            sums = examined.prediction_sums(TEMPERATURES) | examined.feature_sums(Calibration())
        return Parcel({}, sums | join({"fit": examined.to_fit()}))

    def predict(
        self, site: str, classes: list[str], weights: Arrays, fingerprint: str | None
    ) -> dict[str, Answers]:
        """How `weights` do on each image that the site scores. No request can ask for this.

        The images must have the `fingerprint`, if one is given.
        """
        self._load(site)
        info = {"site": site, "classes": classes, "round": 0}
        info |= {"fingerprint": fingerprint or self._fingerprints[site]}
        local, answers = self._begin(Parcel(info, join({"weights": weights}))), {}
        adapt = self.settings.adapt and site in self.data.targets
        for name in [name for name in local.splits if site in self.data.targets or name != "train"]:
            with hardware.using_threads(self.settings.threads), seeded(local.seed("predict")):
                found = local.model.log_probabilities(local.chunks(name), self.views, adapt)
            answers[name] = Answers.of(local.splits[name], found)
        return answers

    def _examine(self, local: SiteRound, split: Split, adapt: bool = False) -> Examination:
        batch = self.settings.micro_batch
        return Examination(local.model, self.views, split, adapt, self.least_images, batch)

    def _restore(self, local: SiteRound, request: Parcel) -> int:
        """Load the state of the site's last round that the server took, and return the next."""
        store, previous = self._store(local.site), request.info["previous"]
        if request.info["saved"] and not store.has(previous):
            raise RefusalError(
                f"Site {local.site!r} has lost its private state of round {previous}. "
                "Restore its state folder (in simulation, the run's sites/)."
            )
        local.private = self._to_device(store.load(before=previous + 1))
        return int(previous + 1)

    def _keep_on_device(self, local: SiteRound) -> torch.Tensor | None:
        """The site's training inputs, if the GPU has room for them."""
        if local.site not in self._resident and (split := local.splits.get("train")):
            size = len(split) * split.inputs(slice(1)).nbytes
            if size <= self._room:
                self._room -= size
                self._resident[local.site] = torch.from_numpy(split.inputs(slice(None))).to(
                    self.device
                )
        return self._resident.get(local.site)

    def _load(self, site: str) -> SiteData:
        if site not in self._loaded:
            data = self.data.load(site, self.plan.preprocessing)
            self._fingerprints[site] = fingerprint(data, self._secret + self.plan.run_id.encode())
            if self.settings.dp and "validation" in data.splits:
                data = replace(data, splits={"train": _joined(list(data.splits.values()))})
            is_small = self.plan.preprocessing.size <= _LARGEST_KEPT_VIEW
            if self._encoder:
                data = self._encoder.encode(site, data)
            elif self.views.predict and is_small and "validation" in data.splits:
                validation = with_views(data.splits["validation"], self.views, self.device)
                data = replace(data, splits=data.splits | {"validation": validation})
            self._loaded[site] = data
        return self._loaded[site]

    def _describe(self, site: str) -> dict[str, Any]:
        data, counts, dp = self._load(site), self._counts(site), self.settings.dp
        is_source = site in self.data.sources
        if is_source and self.settings.is_private:
            names = (dp and dp.classes) or sorted({name for one in counts.values() for name in one})
            counts = {"train": dict.fromkeys(names, 0)}
        return {
            "name": site,
            "role": "source" if is_source else "target",
            "domain": data.domain or site,
            "counts": counts,
            "skipped": {} if dp else data.skipped,
            "warnings": [] if dp else data.warnings,
            "device": str(self.device),
            "precision": self.precision,
            "threads": torch.get_num_threads(),
            "fingerprint": self._fingerprints[site],
        }

    def _counts(self, site: str) -> dict[str, dict[str, int]]:
        data = self._load(site)
        return {name: _count(split, data.classes) for name, split in data.splits.items()}

    def _begin(self, request: Parcel) -> SiteRound:
        site, classes = request.info["site"], request.info["classes"]
        data, model = self._load(site), self._model(tuple(classes))
        if request.info["fingerprint"] != self._fingerprints[site]:
            raise RefusalError(
                f"The images of site {site!r}, or its state folder, have changed since the run "
                "began. Restore them, or start a new run."
            )
        model.set_weights(select(request.arrays, "weights"))
        model.zero_grad()
        model.eval()
        settings = self.settings
        if settings.local_steps and isinstance(self.data, PooledData):  # as many as all would take
            steps = settings.local_steps * len(self.data.members)
            settings = settings.model_copy(update={"local_steps": steps})
        return SiteRound(
            settings,
            site,
            request.info["round"],
            classes,
            self.device,
            "fp32" if self._encoder else self.precision,  # a head alone gains nothing from less
            {name: split.relabel(data.classes, classes) for name, split in data.splits.items()},
            model,
            broadcast=self._to_device(select(request.arrays, "broadcast")),
            private={},
            views=self.views,
            domain=data.domain or site,
        )

    def _model(self, classes: tuple[str, ...]) -> Classifier:
        if classes not in self._models:
            with seeded(self.settings.seed):
                model = registry.create(self.settings).build_model(self._backbone(), classes)
            # Half-precision convolutions are made for this layout. In float32 it can be slower.
            if self.precision != "fp32" and self.settings.backbone != OWN:
                model.to(memory_format=torch.channels_last)
            self._models[classes] = model.to(self.device)
        return self._models[classes]

    def _backbone(self) -> Backbone:
        if self.plan.encoder:
            return CachedBackbone(self.plan.encoder)
        # The server sends the weights, so a site downloads none.
        size, release = self.plan.preprocessing.size, self.settings.compatibility
        return build_backbone(self.settings.backbone, size, compatibility=release)

    def _validate(self, local: SiteRound) -> dict[str, Any]:
        with seeded(local.seed("predict"), self.device), local.autocast():
            found = local.model.log_probabilities(local.chunks("validation"), self.views)
        return score_split(found, local.splits["validation"], self.settings.select_by)

    def _store(self, site: str) -> StateStore:
        return StateStore(self._state, self.plan.run_id, site)

    def _to_device(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        tensors = to_tensors(arrays)
        if self.device.type == "mps":  # it has no float64
            tensors = {n: t.float() if t.dtype == torch.float64 else t for n, t in tensors.items()}
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}


def _count(split: Split, classes: tuple[str, ...]) -> dict[str, int]:
    counts = np.bincount(split.labels, minlength=len(classes))
    return {name: int(count) for name, count in zip(classes, counts, strict=True) if count}


def _joined(splits: list[Split]) -> Split:
    """Where nothing is validated, all images train. One more image then moves no other."""
    rows, labels = (np.concatenate([getattr(s, key) for s in splits]) for key in ("rows", "labels"))
    return Split(splits[0].store, rows, labels)
