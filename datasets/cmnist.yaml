# Images and labels: Yann LeCun, Corinna Cortes and Christopher Burges (1998), from NIST data.
format: 1
description: MNIST, digits 0-4 against 5-9, with a colour that misleads at the test.
source:
  reader: idx
  folders: [MNIST/raw, MNIST/MNIST/raw, MNIST]  # under $FEDCAUSAL_DATA
  url: https://ossci-datasets.s3.amazonaws.com/mnist/
classes: [0-4, 5-9]
protocol:
  kinds-per-class: 2
  source-p: [0.85, 1.0]
  test-p: [0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1.0]
rules:
  - settings: {clients: 10, backbone: mlp, augment: none, feduni.texture: 0, fedcausal.texture: 0}
  - when: {frozen: [false]}
    settings:
      image-size: 28
      rounds: 100
      local-steps: 5
      batch-size: 64
      lr: 5e-3
      lr-schedule: cosine
