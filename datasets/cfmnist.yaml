# Images and labels: Han Xiao, Kashif Rasul and Roland Vollgraf (2017), Zalando SE.
format: 1
description: Fashion-MNIST, classes 0-4 against 5-9, coloured as in cmnist.
method: feduni
sets:
  - name: Fashion-MNIST
    layouts:
      - reader: idx
        at: [FashionMNIST/raw, FashionMNIST/FashionMNIST/raw, FashionMNIST]
        files:
          train: [train-images-idx3-ubyte, train-labels-idx1-ubyte]
          test: [t10k-images-idx3-ubyte, t10k-labels-idx1-ubyte]
    download:
      into: FashionMNIST/raw
      url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/
      files:
        train-images-idx3-ubyte.gz: 8d4fb7e6c68d591d4c3dfef9ec88bf0d
        train-labels-idx1-ubyte.gz: 25c81989df183df01b3e8a0aad5dffbe
        t10k-images-idx3-ubyte.gz: bef4ecab320f06d8554ea6380940ec79
        t10k-labels-idx1-ubyte.gz: bb300cfdad3c16e7a12a480ee83cd310
    by-hand: train-images-idx3-ubyte and the other three idx files (plain or .gz, from http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/)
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
