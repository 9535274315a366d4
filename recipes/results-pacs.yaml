# FedDG-GA's recipe, cut from 200 passes over all images to two passes over 1,000 of each domain.
format: 1
description: PACS with a ResNet-18 that trains at 224 px, each domain held out, on two cores.
seeds: [0]
methods:
  - fedavg
  - {method: feduni, lr: 2e-3, feduni.beta: 0.2}
  # With FedAvg's rate and jitter, and no round on trial, so that its budget is the same.
  - {method: fedcausal, interventions: none, fedcausal.trial-round: false}
settings:
  data: pacs
  backbone: hf:microsoft/resnet-18
  frozen: false
  image-size: 224
  images-per-domain: 1000
  augment: jitter
  weighting: equal
  optimizer: sgd
  lr: 4e-3
  lr-schedule: cosine
  batch-norm: fixed
  batch-size: 16
  rounds: 10
  local-steps: 10
  validate-every: 10
targets: [each]
