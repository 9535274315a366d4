"""Backbones that train from scratch on small images. Each returns a network and its width."""

import math

from torch import Tensor, nn

MLP_WIDTH = 256


def mlp(size: int) -> tuple[nn.Module, int]:
    """One hidden layer over the flattened pixels."""
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * size**2, MLP_WIDTH), nn.ReLU()), MLP_WIDTH


def _convolution(inputs: int, outputs: int, kernel: int, pool: bool) -> nn.Module:
    # Group norm, because running statistics average badly over sites that differ in style.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, padding="same", bias=False),
        nn.GroupNorm(8, outputs),
        nn.ReLU(),
        nn.MaxPool2d(2, ceil_mode=True) if pool else nn.Identity(),
    )


def _to_vector(size: int) -> tuple[nn.Module, int]:
    """Flatten a map that was halved three times, at 4x4 cells or fewer. Returns the cells too."""
    side = math.ceil(size / 8)
    kernel = math.ceil(side / 4)  # fixed, because MPS has no adaptive pooling for most sizes
    pool = nn.Sequential(nn.AvgPool2d(kernel, ceil_mode=True), nn.Flatten())
    return pool, math.ceil(side / kernel) ** 2


def cnn(size: int) -> tuple[nn.Module, int]:
    """Three convolutions and one dense layer."""
    to_vector, cells = _to_vector(size)
    return nn.Sequential(
        _convolution(3, 32, 3, pool=True),
        _convolution(32, 64, 3, pool=True),
        _convolution(64, 64, 3, pool=True),
        to_vector,
        nn.Linear(64 * cells, 128),
        nn.ReLU(),
    ), 128


def alexnet(size: int) -> tuple[nn.Module, int]:
    """AlexNet's five convolutions and two dense layers, with strides and widths for 32 px."""
    to_vector, cells = _to_vector(size)
    return nn.Sequential(
        _convolution(3, 64, 5, pool=True),
        _convolution(64, 192, 5, pool=True),
        _convolution(192, 384, 3, pool=False),
        _convolution(384, 256, 3, pool=False),
        _convolution(256, 256, 3, pool=True),
        to_vector,
        nn.Dropout(),
        nn.Linear(256 * cells, 1024),
        nn.ReLU(),
        nn.Dropout(),
        nn.Linear(1024, 1024),
        nn.ReLU(),
    ), 1024


class _WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.activate = nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU())
        self.residual = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Dropout(0.3),
            nn.Conv2d(outputs, outputs, 3, padding=1, bias=False),
        )
        widens = inputs != outputs
        self.project = nn.Conv2d(inputs, outputs, 1, stride, bias=False) if widens else None

    def forward(self, maps: Tensor) -> Tensor:
        active = self.activate(maps)
        output: Tensor = self.residual(active) + (self.project(active) if self.project else maps)
        return output


def wrn_40_2(size: int) -> tuple[nn.Module, int]:
    """Zagoruyko and Komodakis's wide residual network, with dropout of 0.3."""
    blocks = [
        _WideBlock(outputs, outputs, 1) if index else _WideBlock(inputs, outputs, stride)
        for inputs, outputs, stride in ((16, 32, 1), (32, 64, 2), (64, 128, 2))
        for index in range(6)
    ]
    stem = nn.Conv2d(3, 16, 3, padding=1, bias=False)
    pool = nn.BatchNorm2d(128), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    return nn.Sequential(stem, *blocks, *pool), 128


NETWORKS = {"mlp": mlp, "cnn": cnn, "alexnet": alexnet, "wrn-40-2": wrn_40_2}
