format: 1
description: CauFed-CLIP's Table 2, with two domains of Office-Home held out.
seeds: [0, 1, 2]
methods: [zero-shot, fedclip, fedprox, fedavg, moon, faa-clip, caufed-clip]
settings:
  preset: paper
  data: office-home
  backbone: open_clip:ViT-B-32/openai
targets: [Real World+Product, Clipart+Product, Art+Product, Art+Clipart]
published:
  columns: [Real World (Real World+Product), Product (Real World+Product), Clipart (Clipart+Product), Product (Clipart+Product), Art (Art+Product), Product (Art+Product), Art (Art+Clipart), Clipart (Art+Clipart)]
  rows:
    fedclip: [87.79, 88.56, 65.50, 88.80, 77.30, 88.76, 77.67, 66.27]
    fedprox: [70.25, 66.66, 56.66, 72.94, 66.54, 72.47, 61.48, 54.62]
    fedavg: [71.38, 67.04, 57.73, 71.91, 65.64, 70.92, 62.01, 55.58]
    moon: [71.43, 67.02, 63.39, 86.46, 60.86, 71.82, 74.82, 63.39]
    faa-clip: [87.54, 88.06, 65.64, 88.51, 77.54, 88.51, 77.50, 66.21]
    caufed-clip: [87.87, 89.49, 67.11, 89.22, 77.96, 89.24, 78.17, 67.56]
