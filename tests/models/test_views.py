import torch

from fedcausal_app.models.views import counterfactual_view

IMAGES = torch.randint(256, (40, 3, 8, 8), generator=torch.Generator().manual_seed(0)) / 255


def test_a_view_depends_on_its_image_and_number_alone():
    views = counterfactual_view(IMAGES, 1, 0.5)
    assert torch.allclose(counterfactual_view(IMAGES[[9, 2]], 1, 0.5), views[[9, 2]], atol=1e-5)
    assert (counterfactual_view(IMAGES, 2, 0.5) - views).abs().mean(dim=(1, 2, 3)).min() > 0.05


def test_red_and_green_images_give_views_of_the_same_colours():
    shapes = torch.randint(256, (3000, 4, 4), generator=torch.Generator().manual_seed(0)) / 255
    slopes = []
    for channel in (0, 1):
        images = torch.zeros(3000, 3, 4, 4)
        images[:, channel] = shapes
        centred = shapes - shapes.mean(dim=(1, 2), keepdim=True)
        slopes.append((counterfactual_view(images, 1, 0) * centred[:, None]).mean(dim=(2, 3)))
    red, green = slopes
    assert (red.mean(dim=0) - green.mean(dim=0)).abs().max() < 0.15 * red.std()
    assert torch.allclose(red.std(dim=0), green.std(dim=0), rtol=0.1)
