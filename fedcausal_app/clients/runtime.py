"""What a node keeps between a run's requests: its sites' data, the model and the device."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedcausal_app.clients.encoding import SiteEncoder, with_views
from fedcausal_app.clients.state import FrozenWeights, StateStore, fingerprint
from fedcausal_app.clients.training import SiteRound
from fedcausal_app.common import hardware
from fedcausal_app.common.arrays import Arrays
from fedcausal_app.common.names import folder_name
from fedcausal_app.common.seeds import derive_seed
from fedcausal_app.datasets import FederatedData, SiteData, Split
from fedcausal_app.datasets.checks.seen import SEEN, write_seen
from fedcausal_app.datasets.splits.domains import DomainData
from fedcausal_app.datasets.splits.sites import PooledData
from fedcausal_app.datasets.types import concatenated
from fedcausal_app.diagnostics.examination import Examination
from fedcausal_app.errors import DataError, RefusalError
from fedcausal_app.evaluation.intervals import Answers
from fedcausal_app.evaluation.multi_label import sides_of
from fedcausal_app.methods import registry
from fedcausal_app.models.backbones import Backbone, build_backbone
from fedcausal_app.models.classifier import Classifier, frozen_names, to_tensors
from fedcausal_app.models.seeding import seeded
from fedcausal_app.models.views import Views
from fedcausal_app.planning.plan import Plan, backbone_over, with_backbone
from fedcausal_app.privacy.budget import check_outweighs_noise
from fedcausal_app.privacy.policy import PrivacyPolicy
from fedcausal_app.protocol.replies import Scores, SiteInfo, ValidationReply
from fedcausal_app.protocol.requests import Delivery, SiteRequest, StatefulRequest
from fedcausal_app.settings.schema import OWN
from fedcausal_app.tasks import task_of

# Pixels. Making a small image's views costs more than scoring them, and keeping them costs little.
_LARGEST_KEPT_VIEW = 32


class SiteRuntime:
    """Serves one run's sites for `handlers`. No result depends on what it has cached."""

    least_images = 1  # that a sum may describe, if the server sees this site's own

    def __init__(self, plan: Plan, data: FederatedData, state: Path, secret: bytes = b"") -> None:
        self.plan, self.data, self.settings = plan, data, plan.settings
        method = None if plan.is_draft else registry.create(plan.settings)
        self.views = method.views if method else Views()
        self.task = task_of(self.settings)
        self.policy = PrivacyPolicy.of(self.settings)
        self.device = hardware.choose_device(self.settings.device)
        self.precision = hardware.choose_precision(
            self.settings.precision, self.device, plan.is_heavy
        )
        self.encoder: SiteEncoder | None = None
        if plan.encoder:
            skips = bool(method and not method.reads_training_images)
            self.encoder = SiteEncoder(
                plan.encoder,
                self.views,
                self.device,
                self.precision,
                skips,
                self.settings.micro_batch,
            )
        # Whether features replace the images. If not, the encoder's are computed on demand.
        self.holds_features = bool(self.settings.frozen and plan.encoder and not plan.is_draft)
        self.frozen_weights = FrozenWeights(state / folder_name(plan.run_id), self._own_weights)
        self.frozen_names: list[str] = []  # as the model was built, whatever a method does later
        self.examined: dict[tuple[str, str], Examination] = {}  # between an analysis's two passes
        self._room = hardware.room_for_data(self.device)
        self._state, self._secret = state, secret
        self._noted: set[str] = set()
        self._loaded: dict[str, SiteData] = {}
        self._resident: dict[str, torch.Tensor] = {}
        self._fingerprints: dict[str, str] = {}
        self._models: dict[tuple[str, ...], Classifier] = {}
        self._trains: dict[torch.nn.Parameter, bool] = {}  # as the models were built

    def check(self, site: str) -> None:
        """Raise `DataError` for a fault in the site's data that stops a new run."""
        data = self.data.load(site, self.plan.preprocessing)
        if data.faults:
            raise data.faults[0]
        dp = self.settings.dp
        if dp and dp.unit == "image" and isinstance(self.data, DomainData):  # only a simulation's
            check_outweighs_noise(dp, self.data.images_per_class)
        if dp and data.scale and site in self.data.sources:
            text = (
                "The window of its deep images would be measured outside the privacy budget. "
                "Set window=LOW,HIGH."
            )
            raise DataError(f"{site!r}: {text}", text)

    def describe(self, site: str) -> SiteInfo:
        """All that there is to tell of a site, before the privacy policy has its say."""
        data = self._load(site)
        return SiteInfo(
            name=site,
            role="source" if site in self.data.sources else "target",
            domain=data.domain or site,
            task=data.task,
            features=data.features,
            case_depth=data.case_depth,
            counts=self.counts(site),
            examples=self.examples(site) if data.task.startswith("multi-label") else 0,
            skipped=data.skipped,
            warnings=list(data.warnings),
            notes=list(data.notes),
            scale=list(data.scale) if data.scale else None,
            device=str(self.device),
            precision=self.precision,
            threads=torch.get_num_threads(),
            fingerprint=self._fingerprints[site],
        )

    def counts(self, site: str) -> dict[str, dict[str, int]]:
        """The site's images, by split and class."""
        data = self._load(site)
        return {
            name: _count(split.without_copies(), data.classes)
            for name, split in data.splits.items()
        }

    def examples(self, site: str) -> int:
        """The number of the site's training examples."""
        if (data := self._load(site)).task.startswith("multi-label"):
            return len(data.splits.get("train", ()))
        return sum(self.counts(site).get("train", {}).values())

    @property
    def least_in_a_sum(self) -> int:
        """The fewest of this site's images that one of its sums may describe."""
        return 1 if self.policy.is_secure else self.least_images

    def splits(self, request: SiteRequest) -> dict[str, Split]:
        """The site's images, labelled by the request's classes."""
        site, data = request.site, self._load(request.site)
        if request.fingerprint != self._fingerprints[site]:
            raise RefusalError(
                f"The images of site {site!r}, or its state folder, have changed since the run "
                "began. Restore them, or start a new run."
            )
        if not self.plan.fits(data.task, data.features):
            raise RefusalError(f"The data of site {site!r} is for task={data.task}.")
        return {
            name: split.relabel(data.classes, request.classes)
            for name, split in data.splits.items()
        }

    def begin(self, request: SiteRequest) -> SiteRound:
        """The site's view of a round, with the request's weights in the model."""
        site, classes = request.site, request.classes
        splits, model = self.splits(request), self.model(classes)
        self._keep_seen(site)
        model.set_weights(request.weights)
        for parameter, trains in self._trains.items():  # whatever a method did in an earlier round
            parameter.requires_grad_(trains)
        model.zero_grad()
        model.eval()
        model.task = self.task.at_site(splits["train"].labels) if "train" in splits else self.task
        settings = self.settings
        if settings.local_steps and isinstance(self.data, PooledData):  # as many as all would take
            steps = settings.local_steps * len(self.data.members)
            settings = settings.model_copy(update={"local_steps": steps})
        # Not in fp16, where a prompt's gradient would need scaling.
        text_precision = "bf16" if self.precision == "bf16" else "fp32"
        return SiteRound(
            settings,
            site,
            request.round,
            classes,
            self.device,
            "fp32" if self.holds_features else self.precision,  # a head gains nothing from less
            splits,
            model,
            broadcast=self._to_device(request.broadcast),
            private={},
            views=self.views,
            domain=self._load(site).domain or site,
            encoder=None if self.holds_features else self.encoder,
            text_precision=text_precision,
            least_images=self.least_in_a_sum,
        )

    def model(self, classes: list[str]) -> Classifier:
        """The method's model, on the site's device. It is built once."""
        if (key := tuple(classes)) not in self._models:
            with seeded(self.settings.seed):
                model = registry.create(self.settings).build_model(self._backbone(), key)
            model.task, self.frozen_names = self.task, frozen_names(model)
            if not self.holds_features:
                model.precision = self.precision
            # Half-precision convolutions are made for this layout. In float32 it can be slower.
            if self.precision != "fp32" and self.settings.backbone != OWN:
                model.to(memory_format=torch.channels_last)
            self._models[key] = model.to(self.device)
            self._trains |= {parameter: parameter.requires_grad for parameter in model.parameters()}
        return self._models[key]

    def validate(self, local: SiteRound) -> Scores:
        """The model's scores on the site's validation images."""
        with seeded(local.seed("predict"), self.device), local.autocast():
            outputs = local.model.log_probabilities(local.chunks("validation"), self.views)
        split = local.splits["validation"]
        by, least = self.settings.select_by, local.least_images
        return local.model.task.validation_scores(outputs, split, by, least)

    def examine(self, local: SiteRound, split: Split, adapt: bool = False) -> Examination:
        """Run the model over a split, for its scores and the report's sums."""
        batch = self.settings.micro_batch
        return Examination(local.model, self.views, split, adapt, self.least_images, batch)

    def predict(
        self, site: str, classes: list[str], weights: Arrays, fingerprint: str | None
    ) -> dict[str, Answers]:
        """How `weights` do on each image that the site scores. No request can ask for this.

        The images must have the `fingerprint`, if one is given.
        """
        self._load(site)
        fingerprint = fingerprint or self._fingerprints[site]
        request = SiteRequest(site=site, classes=classes, weights=weights, fingerprint=fingerprint)
        local, answers = self.begin(request), {}
        adapt = self.settings.adapt and site in self.data.targets
        for name in [name for name in local.splits if site in self.data.targets or name != "train"]:
            local.splits[name] = local.splits[name].without_copies()
            with hardware.using_threads(self.settings.threads), seeded(local.seed("predict")):
                outputs = local.model.log_probabilities(local.chunks(name), self.views, adapt)
            answers[name] = self.task.answers(outputs, local.splits[name])
        return answers

    def keep_model(self, delivery: Delivery) -> None:
        """Store the run's model among the site's own."""
        raise RefusalError("Only a deployed site keeps models.")

    def release(self) -> None:
        """Free the memory of its networks. They are built again if they are needed."""
        self._models.clear()
        self._trains.clear()
        if self.encoder:
            self.encoder.release()

    def store(self, site: str) -> StateStore:
        """Where the site keeps its private state."""
        return StateStore(self._state, self.plan.run_id, site)

    def restore(self, local: SiteRound, request: StatefulRequest) -> None:
        """Load the private state of the site's last round that the server took."""
        store = self.store(local.site)
        if request.has_private_state and not store.has(request.last_round):
            raise RefusalError(
                f"Site {local.site!r} has lost its private state of round {request.last_round}. "
                "Restore its state folder (in simulation, the run's sites/)."
            )
        local.private = self._to_device(store.load(before=request.last_round + 1))

    def keep_on_device(self, local: SiteRound) -> torch.Tensor | None:
        """The site's training inputs, if the GPU has room for them."""
        if self.task.has_cases:  # their sizes differ
            return None
        if local.site not in self._resident and (split := local.splits.get("train")):
            size = len(split) * split.inputs(slice(1)).nbytes
            if size <= self._room:
                self._room -= size
                self._resident[local.site] = torch.from_numpy(split.inputs(slice(None))).to(
                    self.device
                )
        return self._resident.get(local.site)

    @property
    def seen_folder(self) -> Path:
        """Where it notes the images that the run uses: beside the model's folder."""
        return self._state.parent / SEEN

    def _keep_seen(self, site: str) -> None:
        if site not in self._noted:
            write_seen(self.seen_folder, site, self._load(site).seen)
            self._noted.add(site)

    def _usable(self, site: str, data: SiteData) -> SiteData:
        """The part of the site's images that may take part."""
        return data

    def _load(self, site: str) -> SiteData:
        if site not in self._loaded:
            data = self.data.load(site, self.plan.preprocessing)
            self._fingerprints[site] = fingerprint(data, self._secret + self.plan.run_id.encode())
            data = self._usable(site, data)
            if not self.policy.allows(ValidationReply) and "validation" in data.splits:
                data = replace(data, splits={"train": _joined(list(data.splits.values()))})
            keeps_views = not self.encoder and self.plan.preprocessing.size <= _LARGEST_KEPT_VIEW
            if self.encoder and self.holds_features:
                data = (
                    self.encoder.encode(site, data)
                    if self.plan.fits(data.task, data.features)
                    else data
                )
            elif self.views.predict and keeps_views and "validation" in data.splits:
                validation = with_views(data.splits["validation"], self.views, self.device)
                data = replace(data, splits=data.splits | {"validation": validation})
            self._loaded[site] = data
        return self._loaded[site]

    def _backbone(self) -> Backbone:
        if self.plan.encoder:
            return backbone_over(self.plan.encoder, self.settings)
        # The server sends the weights, so a site downloads none.
        size, is_alone = self.plan.preprocessing.size, self.plan.image_tower_only
        return build_backbone(self.settings.backbone, size, image_tower_only=is_alone)

    def _own_weights(self, classes: list[str]) -> Arrays:
        """The frozen weights, built here as the server builds them."""
        _, backbone = with_backbone(self.plan)
        assert backbone
        with seeded(derive_seed(self.settings.seed, "model")):
            model = registry.create(self.settings).build_model(backbone, classes)
        weights = model.get_weights()
        return {name: weights[name] for name in frozen_names(model)}

    def _to_device(self, arrays: Arrays) -> dict[str, torch.Tensor]:
        tensors = to_tensors(arrays)
        if self.device.type == "mps":  # it has no float64
            tensors = {n: t.float() if t.dtype == torch.float64 else t for n, t in tensors.items()}
        return {name: tensor.to(self.device) for name, tensor in tensors.items()}


def _count(split: Split, classes: tuple[str, ...]) -> dict[str, int]:
    """The examples of each class, or with each finding that is known for any."""
    if split.is_multi_label:
        sides = zip(classes, sides_of(split.labels).tolist(), strict=True)
        return {name: present for name, (absent, present) in sides if absent or present}
    counts = np.bincount(split.labels, minlength=len(classes))
    return {name: int(count) for name, count in zip(classes, counts, strict=True) if count}


def _joined(splits: list[Split]) -> Split:
    """Where nothing is validated, all images train, so no image changes another's split."""
    return concatenated(splits, splits[0].store, np.concatenate([split.rows for split in splits]))
