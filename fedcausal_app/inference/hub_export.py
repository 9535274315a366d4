"""A model as a folder for the Hugging Face hub. Nothing is uploaded."""

import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

from huggingface_hub import ModelCard, ModelCardData

from fedcausal_app.common.field_encoders import FIELD_ENCODERS
from fedcausal_app.errors import InputError
from fedcausal_app.inference import model_files
from fedcausal_app.inference.calibrated_model import check_out
from fedcausal_app.inference.model import Model
from fedcausal_app.models import names_of
from fedcausal_app.stored.files import new_folder

_USE = """
## Use

With fedcausal installed, and this repository as `ORG/NAME`:

```sh
fedcausal predict hf:ORG/NAME IMAGES --out labels.csv
```
"""


def export_for_hub(
    path: str | os.PathLike[str], out: Path, backbone: str | None, trust_code: bool
) -> None:
    """Write the model's files to the new folder `out`, with a card that has the hub's metadata."""
    check_out(out, Path(path))
    model = Model(path, "cpu", backbone=backbone, trust_code=trust_code)
    if model.site:
        raise InputError(
            "A calibrated model holds features of its site's images, which are to stay there. "
            "Export the model that it was made from."
        )
    if "local-dir:" in (name := names_of(model.backbone_name)[-1]):
        raise InputError(
            "This model's encoder lies in a folder that others do not have. Give its name on the "
            "hub with --backbone."
        )
    encoder = model.spec.encoder and replace(model.spec.encoder, name=name)
    with new_folder(out) as folder:
        for file in model_files.SHARED_FILES:
            if (model.folder / file).exists():
                shutil.copyfile(model.folder / file, folder / file)
        spec = model.spec.model_copy(update={"backbone": name, "encoder": encoder})
        model_files.write_description(folder, spec)
        _card_of(model, name).save(folder / "README.md")


def _card_of(model: Model, backbone: str) -> ModelCard:
    own = model.folder / "README.md"
    text = own.read_text(encoding="utf-8") if own.exists() else "# Image classifier\n"
    text = re.sub(r"(?s)\A---\n.*?\n---\n", "", text)  # the metadata of a model from the hub
    library, _, source = backbone.partition(":")
    source = FIELD_ENCODERS[backbone].model if backbone in FIELD_ENCODERS else source
    is_on_hub = library == "hf" or source.startswith("hf-hub:")
    data = ModelCardData(
        library_name="fedcausal",
        pipeline_tag="image-classification",
        tags=["federated-learning", "flower", model.task.name],
        base_model=source.removeprefix("hf-hub:").partition("@")[0] if is_on_hub else None,
    )
    return ModelCard(f"---\n{data.to_yaml()}\n---\n{text.removesuffix(_USE)}{_USE}")
