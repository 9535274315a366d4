format: 1
description: The two papers joined, beside CauFed-CLIP on the same CLIP. Run it in the folder of the five sets.
seeds: [0]
methods:
  - {name: joined, method: fedcausal, preset: joined}
  - {method: caufed-clip, preset: cpu, backbone: "open_clip:ViT-B-32/openai"}
targets: [each]
tables:
  - settings: {data: blood-cells}
  - settings: {data: breast-ultrasound}
  - settings: {data: aerial}
  - settings: {data: colon}
  - settings: {data: glaucoma}
  - settings: {data: pacs, images-per-domain: 400}
