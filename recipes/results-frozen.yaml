format: 1
description: The frozen-encoder methods on DINOv2, on PACS's pairs, Brain Tumor and corrupted CIFAR-10.
seeds: [0, 1, 2]
methods:
  - {name: linear probe, method: fedavg}
  - caufed-clip
  - {method: fed3r, lr: 1e-3}  # it has no learning rate to tune
  - {name: "fedcausal, weight=0", method: fedcausal, fedcausal.weight: 0, lr: 1e-4}
settings: {preset: cpu, backbone: "hf:facebook/dinov2-small", frozen: true, image-size: 112}
grid: {lr: [1e-3, 1e-2], fed3r.lambda: [0.01, 100]}
tune-on: first-seed
tables:
  - settings: {data: pacs}
    targets: [cartoon+photo, art_painting+sketch]
  - settings: {data: brain-tumor, duplicates: drop}
  - settings: {data: cifar10-corrupted, image-size: 56}
