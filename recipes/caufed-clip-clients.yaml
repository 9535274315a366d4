# The paper's text does not name the data, so it is our choice.
format: 1
description: CauFed-CLIP's Figure 6, with 6, 10 and 20 clients.
seeds: [0, 1, 2]
methods: [zero-shot, fedclip, fedprox, fedavg, moon, faa-clip, caufed-clip]
settings:
  preset: paper
  data: pacs
  backbone: open_clip:ViT-B-32/openai
targets: [cartoon+photo]
sweep: {clients: [6, 10, 20]}
