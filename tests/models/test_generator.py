import numpy as np
import pytest
import torch
from scipy.ndimage import correlate

from fedcausal_app.methods.feduni import generator_loss
from fedcausal_app.models.generator import PerImageGenerator, PrintedGenerator


def stream(seed=0):
    return torch.Generator().manual_seed(seed)


IMAGES = torch.rand(6, 3, 9, 7, generator=stream(1))


@pytest.mark.parametrize(("texture", "is_wide"), [(1.0, True), (0.1, False), (0.0, False)])
def test_each_image_is_convolved_with_its_own_kernels(texture, is_wide):
    generator = PerImageGenerator(texture)
    generator.encode.data.normal_(generator=stream(2))
    draws, reach = torch.randn(6, 8, 3, 3, 3, generator=stream()), torch.full((6,), 0.5)
    actual = generator._convolve(IMAGES, generator.encode, draws, reach).detach().numpy()
    kernels = 0.5 * np.tanh(generator.encode.detach().numpy()) + draws.numpy()
    kernels = kernels / np.sqrt(27) if is_wide else kernels[..., 1:2, 1:2] / np.sqrt(3)
    for image, own, output in zip(IMAGES.numpy(), kernels, actual, strict=True):
        expected = [
            sum(correlate(plane, k, mode="mirror") for plane, k in zip(image, kernel, strict=True))
            for kernel in own
        ]
        np.testing.assert_allclose(output, expected, atol=1e-5)


def test_copies_of_an_image_differ_in_colour_and_keep_brightness_and_contrast():
    copies = IMAGES[:1].expand(6, -1, -1, -1)
    output = PerImageGenerator(0.5)(copies, stream())
    assert output.mean(dim=(2, 3)).std(dim=0).min() > 0.05
    assert torch.allclose(output.mean(dim=(1, 2, 3)), copies.mean(), atol=1e-5)
    assert torch.allclose(output.std(dim=(1, 2, 3)), copies[0].std(), atol=1e-3)


@pytest.mark.parametrize("level", [0.0, 1.0])
def test_a_blank_image_gives_finite_gradients(level):
    generator, blank = PerImageGenerator(0.5), torch.full((2, 3, 8, 8), level)
    generator_loss(blank, generator(blank, stream()), 0.1).backward()
    assert all(parameter.grad.isfinite().all() for parameter in generator.parameters())


def test_under_its_loss_the_printed_form_fades_and_the_per_image_form_does_not():
    def brightness_after_training(generator):
        optimizer, random = torch.optim.Adam(generator.parameters(), 0.005), stream()
        for _ in range(150):
            optimizer.zero_grad()
            generator_loss(IMAGES, generator(IMAGES, random), 0.1).backward()
            optimizer.step()
        return generator(IMAGES, random).abs().mean() / IMAGES.mean()

    torch.manual_seed(0)
    assert brightness_after_training(PrintedGenerator()) < 0.2
    assert brightness_after_training(PerImageGenerator(0.5)) > 0.9
