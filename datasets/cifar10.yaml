# Images and labels: Alex Krizhevsky, Vinod Nair and Geoffrey Hinton (2009).
format: 1
description: CIFAR-10 with Dirichlet label skew, tested on its clean test set.
sets:
  - name: CIFAR-10
    domain: cifar10
    classes: [
      airplane, automobile, bird, cat, deer, dog, frog, horse, ship, truck
    ]
    layouts:
      - reader: cifar
        at: [cifar-10-batches-py, cifar10/cifar-10-batches-py]
        labels: labels
        files:
          train: [data_batch_1, data_batch_2, data_batch_3, data_batch_4, data_batch_5]
          test: [test_batch]
      - reader: cifar
        at: [cifar-10-batches-bin, cifar10/cifar-10-batches-bin]
        labels: labels
        files:
          train: [data_batch_1.bin, data_batch_2.bin, data_batch_3.bin, data_batch_4.bin, data_batch_5.bin]
          test: [test_batch.bin]
      - {reader: folders, at: [cifar10], has: [train, test]}
    download:
      into: cifar-10-batches-py
      url: https://www.cs.toronto.edu/~kriz/
      files: {cifar-10-python.tar.gz: c58f30108f718f92721af3b95e74349a}
    by-hand: the content of https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz
protocol: {kind: domains}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {backbone: wrn-40-2, clients: 10, dirichlet: 0.1}
  - when: {frozen: [false]}
    settings: {augment: standard}
