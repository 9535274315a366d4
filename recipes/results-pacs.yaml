# FedDG-GA's recipe, cut from 200 passes over the images to about 1.3. Its rate is 1e-3, which is
# the mean of this cosine.
format: 1
description: PACS with a ResNet-18 that trains at 224 px, each domain held out, on two cores.
seeds: [0]
methods:
  - fedavg
  - {method: feduni, feduni.beta: 0.2}
  - method: fedcausal
    lr: 5e-4
    batch-norm: fixed
    fedcausal: {views: 1, weight: 0.5, train-generator: false, trial-round: false}
settings:
  data: pacs
  backbone: hf:microsoft/resnet-18
  frozen: false
  image-size: 224
  augment: jitter
  weighting: equal
  optimizer: sgd
  lr: 2e-3
  lr-schedule: cosine
  batch-size: 16
  rounds: 8
  local-steps: 20
  validate-every: 8
targets: [each]
