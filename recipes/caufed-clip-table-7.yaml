format: 1
description: CauFed-CLIP's Table 7, with each domain of Modern Office-31 held out.
seeds: [0, 1, 2]
methods: [zero-shot, fedclip, fedprox, fedavg, moon, promptfl, faa-clip, caufed-clip]
settings:
  preset: paper
  data: modern-office-31
  backbone: open_clip:ViT-B-32/openai
targets: [webcam, amazon, dslr, synthetic]
published:
  columns: [webcam, amazon, dslr, synthetic]
  rows:
    fedclip: [88.42, 90.06, 89.15, 54.77]
    fedprox: [79.49, 66.88, 89.36, 46.45]
    fedavg: [64.53, 42.81, 92.17, 45.87]
    moon: [83.14, 66.92, 85.74, 54.77]
    promptfl: [68.23, null, 67.71, 32.49]
    faa-clip: [91.95, 92.19, 95.98, 57.10]
    caufed-clip: [91.06, 92.51, 96.58, 56.82]
