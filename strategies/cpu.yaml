# docs/settings.md explains the rules, and docs/results.md says how these values were chosen.
format: 1
description: Budgets that take minutes on two cores.
rules:
  - settings: {weighting: equal, lr-schedule: cosine}
  - when: {data: [cmnist, cfmnist]}
    settings: {image-size: 14, rounds: 200, lr: 5e-3}
  - when: {data: [cmnist], method: [feduni]}
    settings: {lr: 1e-2}
  - when: {data: [cfmnist], method: [fedavg]}
    settings: {lr: 2e-2}
  - when: {data: [folder]}
    settings: {rounds: 40, local-steps: 10, batch-size: 32, lr: 1e-3}
  - when: {data: [folder], backbone: ["timm:*", "torchvision:*"]}
    settings: {image-size: 96, rounds: 12, lr: 5e-4, feduni.beta: 0.2}
  - when: {backbone: ["timm:resnet*.a1_in1k"]}  # these weights need a high rate
    settings: {lr: 4e-3}
