"""Networks, in plain PyTorch. This file imports none, so that listing them is quick."""

BACKBONES = {
    "mlp": "One hidden layer, from scratch.",
    "cnn": "Three convolutions, from scratch.",
    "alexnet": "AlexNet for 32 px images, from scratch.",
    "torchvision:NAME": "A pretrained torchvision classifier, such as torchvision:resnet18.",
    "timm:NAME": "A pretrained timm model, such as timm:resnet18.a1_in1k.",
}
