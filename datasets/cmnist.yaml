# Images and labels: Yann LeCun, Corinna Cortes and Christopher Burges (1998), from NIST data.
format: 1
description: MNIST, digits 0-4 against 5-9, with a colour that misleads at the test.
method: feduni
sets:
  - name: MNIST
    layouts:
      - reader: idx
        at: [MNIST/raw, MNIST/MNIST/raw, MNIST]
        files:
          train: [train-images-idx3-ubyte, train-labels-idx1-ubyte]
          test: [t10k-images-idx3-ubyte, t10k-labels-idx1-ubyte]
    download:
      into: MNIST/raw
      url: https://ossci-datasets.s3.amazonaws.com/mnist/
      files:
        train-images-idx3-ubyte.gz: f68b3c2dcbeaaa9fbdd348bbdeb94873
        train-labels-idx1-ubyte.gz: d53e105ee54ea40749a09fcbcd1e9432
        t10k-images-idx3-ubyte.gz: 9fb629c4189551a2d022fa330f9573f3
        t10k-labels-idx1-ubyte.gz: ec29112dd5afa0611ce80d1b7f02629c
    by-hand: train-images-idx3-ubyte and the other three idx files (plain or .gz, from https://ossci-datasets.s3.amazonaws.com/mnist/)
classes: [0-4, 5-9]
protocol: {kind: colored, kinds-per-class: 2}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {clients: 10, backbone: mlp, augment: none, feduni.texture: 0, fedcausal.texture: 0}
  - when: {method: [fedcausal], frozen: [true]}  # the shortcut is a colour
    settings: {interventions: recolour}
  - when: {frozen: [false]}
    settings:
      image-size: 28
      rounds: 100
      local-steps: 5
      batch-size: 64
      lr: 5e-3
      lr-schedule: cosine
