import io

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_sample_image

from fedcausal_app import InputError
from fedcausal_app.clients.augment import augmented
from fedcausal_app.models.interventions import DRAWS, FAMILIES, intervene
from fedcausal_app.models.views import Mix, counterfactual_view
from fedcausal_app.settings import Settings
from fedcausal_app.settings.families import ASPECTS

ALL = dict.fromkeys(FAMILIES, 1.0)


def photos(count, size=48):
    photo = Image.fromarray(load_sample_image("china.jpg"))
    crops = [photo.crop((9 * n, 99, 9 * n + 300, 399)).resize((size, size)) for n in range(count)]
    return torch.from_numpy(np.stack(crops)).permute(0, 3, 1, 2).contiguous() / 255


def draws(count):
    random = torch.Generator().manual_seed(0)
    return 2 * torch.rand(count, len(FAMILIES), DRAWS, generator=random) - 1


def test_users_can_name_each_family():
    assert list(ASPECTS) == list(FAMILIES)


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "mirror"])
def test_a_family_changes_each_image_in_its_own_way_and_less_at_half_strength(name):
    images = photos(1).expand(16, -1, -1, -1)
    full, half = (intervene(images, {name: one}, draws(16), always=True) for one in (1, 0.5))
    assert 0 < (half - images).abs().mean() < (full - images).abs().mean()
    assert len(full.flatten(1).unique(dim=0)) > 12
    alone = intervene(images[:1], {name: 1}, draws(16)[5:6], always=True)
    torch.testing.assert_close(alone[0], full[5], atol=1e-3, rtol=0)


@pytest.mark.parametrize("size", [4, 17, 64])
def test_any_image_stays_an_image(size):
    images = torch.cat(
        [photos(4, size), torch.zeros(2, 3, size, size), torch.ones(2, 3, size, size)]
    )
    changed = intervene(images, ALL, draws(8), always=True)
    assert changed.shape == images.shape
    assert -1e-6 <= changed.min() <= changed.max() <= 1 + 1e-6


def test_a_quarter_turn_is_numpys_and_compression_is_near_pillows():
    image, fixed = photos(1), torch.zeros(1, len(FAMILIES), DRAWS)
    fixed[..., 0] = 0.5
    turned = intervene(image, {"rotation": 1}, fixed)
    np.testing.assert_allclose(turned, np.rot90(image, axes=(2, 3)), atol=1e-4)

    file = io.BytesIO()
    Image.fromarray((image[0] * 255).round().byte().permute(1, 2, 0).numpy()).save(
        file, "JPEG", quality=42
    )
    jpeg = torch.from_numpy(np.array(Image.open(file))).permute(2, 0, 1) / 255
    ours = intervene(image, {"compression": 1}, fixed)[0]
    assert (ours - jpeg).abs().mean() < 0.7 * (image[0] - jpeg).abs().mean()


def test_the_blur_is_scipys():
    image, fixed = photos(1, 100)[..., :80, :], torch.zeros(1, len(FAMILIES), DRAWS)
    expected = gaussian_filter(image, 1.08, mode="nearest", radius=5, axes=(2, 3))
    np.testing.assert_allclose(intervene(image, {"blur": 1}, fixed), expected, atol=1e-5)


def test_a_view_depends_on_the_image_alone():
    images, mix = photos(6), Mix(tuple(ALL.items()))
    together = counterfactual_view(images, 1, 0, mix)
    torch.testing.assert_close(counterfactual_view(images[4:5], 1, 0, mix)[0], together[4])
    assert not torch.allclose(counterfactual_view(images, 2, 0, mix), together)


def test_the_standard_augmentation_keeps_what_is_preserved():
    ramps = torch.linspace(0, 1, 64).expand(32, 3, 64, 64)

    def changed(**flat):
        return augmented(ramps, Settings.from_flat(flat), torch.Generator().manual_seed(0))

    def mirrored(images):
        return (images[:, 0, 0, 0] > images[:, 0, 0, -1]).any()

    assert mirrored(changed())
    assert not mirrored(changed(preserve="orientation"))
    torch.testing.assert_close(changed(preserve="mirror,size"), ramps, atol=1e-5, rtol=0)
    assert changed(interventions="none") is ramps


@pytest.mark.parametrize(
    ("flat", "message"),
    [
        ({"interventions": "stian"}, "did you mean 'stain'"),
        ({"interventions": "zoom:2"}, "at most 1"),
        ({"interventions": "zoom:nan"}, "at most 1"),
        ({"interventions": "zoom,zoom:0.5"}, "once"),
        ({"interventions": "none,zoom"}, "alone"),
        ({"preserve": "shape"}, "none of orientation, size, colour"),
        ({"preserve": "color", "interventions": "zoom,stain"}, "rules out stain"),
        ({"preserve": "colour", "interventions": "recolour"}, "rules out recolour"),
        ({"tune": "head", "frozen": False}, "Unset 'frozen' or 'tune'"),
    ],
)
def test_bad_settings_name_their_cause(flat, message):
    with pytest.raises(InputError, match=message):
        Settings.from_flat(flat)


@pytest.mark.gpu
def test_a_gpu_makes_the_same_views():
    images, mix = photos(16), Mix(tuple(ALL.items()))
    on_gpu = counterfactual_view(images.cuda(), 1, 0, mix).cpu()
    assert (on_gpu - counterfactual_view(images, 1, 0, mix)).abs().mean() < 1e-3


@pytest.mark.parametrize("count", [1, 12])
def test_skipping_the_images_that_a_family_leaves_alone_changes_nothing(count):
    images = photos(count)
    skipped = intervene(images, ALL, draws(count), skips=True)
    torch.testing.assert_close(skipped, intervene(photos(count), ALL, draws(count)))
    assert torch.equal(images, photos(count))
