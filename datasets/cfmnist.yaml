# Images and labels: Han Xiao, Kashif Rasul and Roland Vollgraf (2017), Zalando SE.
format: 1
description: Fashion-MNIST, classes 0-4 against 5-9, coloured as in cmnist.
source:
  reader: idx
  folders: [FashionMNIST/raw, FashionMNIST/FashionMNIST/raw, FashionMNIST]  # under $FEDCAUSAL_DATA
  url: https://github.com/zalandoresearch/fashion-mnist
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
