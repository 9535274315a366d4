# docs/reference.md explains the rules.
format: 1
description: FedUni's published settings, or CauFed-CLIP's on CLIP, a frozen backbone or a WideResNet.
rules:
  - when: {frozen: [false], text: [false]}  # FedUni, 5.1 and D.2
    settings:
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
  - when: {data: [folder], backbone: ["timm:*"], frozen: [false]}
    settings:
      backbone: torchvision:resnet18
      rounds: 100
  - when: {data: [digits]}
    settings: {clients-per-domain: [2, 2, 2, 4]}
  - when: {frozen: [true]}  # CauFed-CLIP, D.1
    settings: &on-clip
      rounds: 50
      local-epochs: 5
      batch-size: 32
      optimizer: adam
      lr: 5e-5
      lr-schedule: constant
      adam-beta2: 0.98
      weight-decay: 0.02
  - when: {method: [fedcausal], frozen: [true]}
    settings: {tune: head}
  - when: {frozen: [false], text: [true]}  # its baselines, which train CLIP's image tower
    settings: *on-clip
  - when: {method: [promptfl]}  # as in its own paper
    settings: {optimizer: sgd, lr: 1e-3, lr-schedule: cosine, weight-decay: 5e-4, promptfl.tokens: 16}
  - when: {backbone: [wrn-40-2]}  # CauFed-CLIP, D.1
    settings: {rounds: 50, local-epochs: 5, batch-size: 32, optimizer: sgd, lr: 1e-3}
