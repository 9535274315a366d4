# docs/reference.md explains the rules, and docs/results.md says how these values were chosen.
format: 1
description: Budgets that take minutes on two cores.
rules:
  - settings: {weighting: equal, lr-schedule: cosine}
  - when: {data: [cmnist, cfmnist], frozen: [false]}
    settings: {image-size: 14, rounds: 200, lr: 5e-3}
  - when: {data: [cmnist], method: [feduni], frozen: [false]}
    settings: {lr: 1e-2}
  - when: {data: [cfmnist], method: [fedavg], frozen: [false]}
    settings: {lr: 2e-2}
  - when: {data: [cmnist, cfmnist], method: [fedcausal], frozen: [false]}
    settings: {lr: 3e-3}
  - when: {data: [folder], frozen: [false], tune: [auto]}
    settings: {rounds: 40, local-steps: 10, batch-size: 32, lr: 1e-3}
  - when: {data: [folder], frozen: [false], tune: [auto], backbone: ["timm:*", "torchvision:*"]}
    settings: {image-size: 96, rounds: 12, lr: 5e-4, feduni.beta: 0.2}
  - when: {frozen: [false], tune: [auto], backbone: ["timm:resnet*.a1_in1k"]}  # these weights need a high rate
    settings: {lr: 4e-3}
  - when: {data: [folder], frozen: [false], tune: [auto], backbone: ["hf:microsoft/resnet-18"]}
    settings: {image-size: 128, rounds: 12, batch-size: 16, lr: 8e-4, feduni.beta: 0.2}
  - when: {data: [folder], frozen: [false], tune: [auto], backbone: ["hf:microsoft/resnet-18"], method: [fedcausal]}
    settings: {lr: 1e-4, batch-norm: fixed}
  - when: {data: [digits], backbone: [alexnet]}
    settings: {backbone: cnn}
  - when: {frozen: [true], task: [single-label, multi-label]}
    settings: {rounds: 10}
  - when: {method: [promptfl]}  # each step passes the text tower
    settings: {batch-size: 128}
  - when: {frozen: [true], backbone: ["timm:resnet*", "torchvision:resnet*"]}
    settings: {image-size: 160}
  - when: {frozen: [true], backbone: ["hf:facebook/dinov2-*"]}
    settings: {image-size: 154}
  - when: {tune: [lora, last-blocks]}
    settings: {rounds: 16, local-steps: 3, validate-every: 16}
  - when: {tune: [lora, last-blocks], backbone: ["timm:resnet*", "torchvision:resnet*"]}
    settings: {image-size: 160}
  - when: {tune: [lora, last-blocks], backbone: ["hf:facebook/dinov2-*"]}
    settings: {image-size: 154}
  - when: {data: [cmnist, cfmnist, colored-digits], frozen: [true], backbone: ["*:resnet*"]}
    settings: {image-size: 32}
