# The paper's text gives only α = 0.1, so the other values are ours.
format: 1
description: CauFed-CLIP's Figure 7, over label skew on clean and on brightened CIFAR-10.
seeds: [0, 1, 2]
methods:
  - fedavg
  - fedln
  - fediir
  - foogd
  - caufed-clip
  - {method: fedclip, backbone: "open_clip:ViT-B-32/openai"}
  - {method: faa-clip, backbone: "open_clip:ViT-B-32/openai"}
settings: {preset: paper, data: cifar10-c, domains: [cifar10, brightness], backbone: wrn-40-2}
sweep: {dirichlet: [0.1, 0.5, 5]}
