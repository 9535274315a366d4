# The paper's optimiser and rate, and no jitter. It has ten sites, and batches of 64.
format: 1
description: FedUni's Table 2 for PACS, with a site for each domain and 3,200 images drawn at each.
seeds: [0]
methods:
  - {method: feduni, feduni.beta: 0.2}
  - fedavg
settings:
  data: pacs
  backbone: hf:microsoft/resnet-18
  frozen: false
  image-size: 224
  augment: none
  weighting: equal
  lr: 1.41e-4
  lr-schedule: cosine
  batch-norm: fixed
  batch-size: 16
  rounds: 20
  local-steps: 10
  validate-every: 1000
  validation-share: 0.05
targets: [sketch, cartoon, art_painting, photo]
published:
  columns: [art_painting, cartoon, photo, sketch, mean]
  rows:
    fedavg: [null, 61.07, 86.76, 47.69, null]
    feduni: [71.08, 68.76, 89.07, 76.04, 76.24]
