"""Zero-shot CLIP (Radford et al., ICML 2021), the base class of the methods that start from it."""

from collections.abc import Sequence
from dataclasses import replace

from fedcausal_app.errors import InputError
from fedcausal_app.methods.fedavg import FedAvg
from fedcausal_app.methods.prompts import anchor_weights, prompts_for
from fedcausal_app.methods.rounds import ServerRound, ServerState
from fedcausal_app.models import is_published
from fedcausal_app.models.backbones import Backbone
from fedcausal_app.models.classifier import Classifier
from fedcausal_app.models.heads import CosineHead


class ZeroShot(FedAvg):
    """Picks the class whose prompt, such as "a photo of a dog.", is nearest to the image."""

    name = "zero-shot"
    backbone_family = "clip"
    sums_suffice = True
    trains = False
    starts_ready = True
    wants_text = True

    def check_settings(self) -> None:
        if is_published(self.settings.backbone) and not self.settings.frozen:
            raise InputError(f"{self.name} needs a frozen backbone. Unset 'frozen' and 'tune'.")

    def check_backbone(self) -> None:
        if not self.has_text:
            raise InputError(
                f"{self.name} needs a text encoder, and {self.settings.backbone} has none. Name a "
                "CLIP or SigLIP with its tokenizer, or leave 'backbone' unset."
            )

    def build_model(self, backbone: Backbone, classes: Sequence[str]) -> Classifier:
        return Classifier(backbone, CosineHead(backbone.width, len(classes)))

    def begin(self, state: ServerState, server: ServerRound) -> ServerState:
        prompts = prompts_for(self.settings, server.classes)
        return replace(state, weights=state.weights | anchor_weights(prompts))
