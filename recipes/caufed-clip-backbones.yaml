# The paper's text names neither the data nor the encoders, so these are our choice.
format: 1
description: CauFed-CLIP's Figure 5, over CLIP's image encoders.
seeds: [0, 1, 2]
methods: [caufed-clip]
settings: {preset: paper, data: office-home}
targets: [Art]
sweep:
  backbone:
    - open_clip:RN50/openai
    - open_clip:RN101/openai
    - open_clip:ViT-B-32/openai
    - open_clip:ViT-B-16/openai
    - open_clip:ViT-L-14/openai
