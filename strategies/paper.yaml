# docs/settings.md explains the rules.
format: 1
description: The settings of FedUni's paper (its 5.1 and D.2), for every method.
rules:
  - settings:
      clients: 10
      validation-share: 0.2
      local-steps: 5
      batch-size: 64
      lr: 1.41e-4
      weighting: equal
      feduni.alpha: 0.1
      feduni.beta: 1
      feduni.lambda: 0.01
      # The paper does not give these.
      rounds: 500
      optimizer: adam
      lr-schedule: constant
      feduni.temperature: 0.1
  - when: {data: [folder]}
    settings:
      backbone: torchvision:resnet18
      rounds: 100
