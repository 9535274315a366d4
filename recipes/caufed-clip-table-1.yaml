format: 1
description: CauFed-CLIP's Table 1, with two domains of PACS held out.
seeds: [0, 1, 2]
methods: [zero-shot, fedclip, fedprox, fedavg, moon, faa-clip, caufed-clip]
settings:
  preset: paper
  data: pacs
  backbone: open_clip:ViT-B-32/openai
targets: [cartoon+photo, cartoon+art_painting]
published:
  columns: [cartoon (cartoon+photo), photo (cartoon+photo), cartoon (cartoon+art_painting), art_painting (cartoon+art_painting)]
  rows:
    fedclip: [94.99, 97.46, 94.09, 95.9]
    fedprox: [91.46, 92.19, 83.28, 85.5]
    fedavg: [91.56, 92.96, 80.14, 82.76]
    moon: [91.20, 92.46, 82.21, 85.01]
    faa-clip: [96.33, 98.76, 96.47, 94.86]
    caufed-clip: [97.63, 99.70, 97.65, 96.37]
