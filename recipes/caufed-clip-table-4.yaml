# The paper does not say how FedCLIP and FAA-CLIP run on a WideResNet, which has no text encoder.
# Here they run on CLIP, so their published figures are left out.
format: 1
description: CauFed-CLIP's Table 4, on cifar100-c under Dirichlet 0.1.
seeds: [0, 1, 2]
methods:
  - fedavg
  - fedln
  - fediir
  - foogd
  - caufed-clip
  - {method: fedclip, backbone: "open_clip:ViT-B-32/openai"}
  - {method: faa-clip, backbone: "open_clip:ViT-B-32/openai"}
settings: {preset: paper, data: cifar100-c, backbone: wrn-40-2}
published:
  columns: [test, brightness, fog, glass_blur, motion_blur, snow, contrast, frost, impulse_noise, pixelate, defocus_blur, jpeg_compression, elastic_transform, gaussian_noise, shot_noise, zoom_blur, spatter, gaussian_blur, saturate, speckle_noise, mean]
  rows:
    fedavg: [51.67, 46.85, 36.15, 20.96, 32.95, 35.09, 26.39, 32.53, 22.99, 34.41, 39.17, 41.17, 38.65, 21.21, 26.37, 33.82, 42.41, 34.18, 38.59, 26.43, 34.10]
    fedln: [52.48, 48.15, 37.11, 27.32, 35.09, 38.60, 27.10, 35.38, 24.26, 36.11, 41.05, 43.36, 41.49, 24.83, 30.28, 36.51, 43.90, 36.29, 39.43, 30.53, 36.46]
    fediir: [51.63, 47.88, 36.80, 19.67, 33.34, 35.69, 26.94, 33.33, 21.84, 33.31, 39.92, 41.90, 39.36, 21.79, 27.03, 34.75, 42.04, 35.39, 38.92, 27.47, 34.45]
    foogd: [53.84, 51.69, 40.98, 27.44, 39.68, 40.64, 30.98, 38.54, 26.24, 42.52, 46.23, 45.81, 47.47, 28.28, 32.81, 41.62, 49.59, 40.63, 44.87, 32.86, 40.14]
    caufed-clip: [62.55, 58.77, 50.09, 35.38, 45.08, 47.97, 39.77, 46.10, 35.37, 46.34, 52.29, 53.71, 50.70, 35.26, 41.06, 47.69, 54.03, 48.23, 51.35, 41.73, 47.17]
