# The paper does not say how FedCLIP and FAA-CLIP run on a WideResNet, which has no text encoder.
# Here they run on CLIP, so their published figures are left out.
format: 1
description: CauFed-CLIP's Table 8, on cifar10-c under Dirichlet 0.1.
seeds: [0, 1, 2]
methods:
  - fedavg
  - fedln
  - fediir
  - foogd
  - caufed-clip
  - {method: fedclip, backbone: "open_clip:ViT-B-32/openai"}
  - {method: faa-clip, backbone: "open_clip:ViT-B-32/openai"}
settings: {preset: paper, data: cifar10-c, backbone: wrn-40-2}
published:
  columns: [test, brightness, fog, glass_blur, motion_blur, snow, contrast, frost, impulse_noise, pixelate, defocus_blur, jpeg_compression, elastic_transform, gaussian_noise, shot_noise, zoom_blur, spatter, gaussian_blur, saturate, speckle_noise, mean]
  rows:
    fedavg: [68.03, 65.73, 53.89, 43.13, 41.30, 54.80, 41.25, 56.21, 49.32, 56.88, 52.37, 61.56, 52.12, 48.66, 52.73, 45.15, 62.18, 46.86, 63.62, 52.25, 53.40]
    fedln: [75.24, 71.77, 60.82, 42.33, 52.65, 60.55, 45.02, 58.22, 50.52, 62.00, 61.08, 68.61, 61.29, 50.25, 54.55, 54.88, 67.33, 55.64, 71.76, 54.30, 58.94]
    fediir: [68.26, 66.12, 54.85, 44.53, 44.23, 55.52, 41.35, 55.91, 48.45, 59.10, 52.72, 60.46, 53.21, 49.15, 53.09, 46.57, 60.97, 47.51, 63.32, 53.20, 53.93]
    foogd: [75.09, 73.71, 60.96, 45.80, 51.05, 61.90, 49.14, 63.84, 52.33, 64.37, 58.66, 66.55, 59.18, 53.92, 58.31, 52.97, 65.31, 53.26, 71.98, 57.72, 59.8]
    caufed-clip: [86.83, 85.00, 73.79, 77.19, 77.69, 80.19, 68.41, 78.00, 74.51, 80.05, 80.47, 84.36, 81.97, 71.03, 78.37, 78.35, 83.22, 71.03, 84.73, 77.92, 78.66]
