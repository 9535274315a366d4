format: 1
description: CauFed-CLIP's Table 3, with each domain of Office-Home held out.
seeds: [0, 1, 2]
methods: [zero-shot, fedclip, fedprox, fedavg, moon, promptfl, faa-clip, caufed-clip]
settings:
  preset: paper
  data: office-home
  backbone: open_clip:ViT-B-32/openai
targets: [Art, Clipart, Product, Real World]
published:
  columns: [Art, Clipart, Product, Real World]
  rows:
    fedclip: [78.00, 63.69, 87.52, 87.79]
    fedprox: [65.60, 57.64, 71.64, 75.42]
    fedavg: [65.60, 57.64, 71.64, 75.42]
    moon: [65.60, 52.94, 71.21, 75.81]
    promptfl: [71.88, 66.66, 85.19, 85.48]
    faa-clip: [78.20, 66.39, 89.34, 88.11]
    caufed-clip: [78.83, 67.38, 89.54, 88.47]
