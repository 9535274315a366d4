format: 1
description: PACS on a frozen DINOv2, each domain held out, with and without differential privacy.
seeds: [0, 1, 2]
methods:
  - {name: no noise, method: fedcausal, tune: head, depths: false}
  - {name: "ε = 8 for each image", method: fedcausal, dp.epsilon: 8}
  - {name: "ε = 4 for each image", method: fedcausal, dp.epsilon: 4}
  - {name: "ε = 1 for each image", method: fedcausal, dp.epsilon: 1}
settings: {preset: cpu, data: pacs, backbone: "hf:facebook/dinov2-small", image-size: 112}
targets: [each]
