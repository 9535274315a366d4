format: 1
description: CauFed-CLIP's Table 1 on OpenAI's CLIP, with a site for each domain and 10 rounds.
seeds: [0]
methods:
  - zero-shot, fedclip, caufed-clip
  - {name: fedclip at 1e-4, method: fedclip, lr: 1e-4}
  - {name: no damping, method: caufed-clip, caufed-clip.damping: false}
settings: {preset: cpu, data: pacs, backbone: "open_clip:ViT-B-32/openai"}
targets: [cartoon+photo, cartoon+art_painting]
published:
  columns: [cartoon (cartoon+photo), photo (cartoon+photo), cartoon (cartoon+art_painting), art_painting (cartoon+art_painting)]
  rows:
    fedclip: [94.99, 97.46, 94.09, 95.9]
    caufed-clip: [97.63, 99.70, 97.65, 96.37]
