format: 1
description: CauFed-CLIP's Figure 4, the AUC on Brain Tumor. The paper's test is the one with copies.
seeds: [0, 1, 2]
methods: [zero-shot, fedclip, fedprox, fedavg, moon, faa-clip, caufed-clip]
settings:
  preset: paper
  data: brain-tumor
  backbone: open_clip:ViT-B-32/openai
sweep: {duplicates: [keep, drop]}
