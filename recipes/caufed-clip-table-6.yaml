format: 1
description: CauFed-CLIP's Table 6, with three more pairs of PACS held out.
seeds: [0, 1, 2]
methods: [zero-shot, fedclip, fedavg, faa-clip, caufed-clip]
settings:
  preset: paper
  data: pacs
  backbone: open_clip:ViT-B-32/openai
targets: [photo+sketch, sketch+art_painting, photo+art_painting]
published:
  columns: [photo (photo+sketch), sketch (photo+sketch), sketch (sketch+art_painting), art_painting (sketch+art_painting), photo (photo+art_painting), art_painting (photo+art_painting)]
  rows:
    fedclip: [98.34, 84.19, 83.79, 96.19, 98.40, 95.14]
    fedavg: [97.66, 82.61, 81.64, 92.99, 97.66, 94.91]
    faa-clip: [98.70, 85.31, 83.45, 94.75, 98.76, 95.34]
    caufed-clip: [99.64, 86.43, 85.53, 96.90, 99.70, 96.48]
