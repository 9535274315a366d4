format: 1
description: PACS with a ResNet-18 that trains, each domain held out, at the cpu preset.
seeds: [0]
methods:
  - fedavg, feduni, fedcausal
settings:
  {preset: cpu, data: pacs, backbone: "hf:microsoft/resnet-18", frozen: false, validate-every: 4}
targets: [each]
