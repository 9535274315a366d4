# Images and labels: LeCun, Cortes and Burges (MNIST); Ganin and Lempitsky (MNIST-M, SYN);
# Netzer et al. (SVHN); Hull (USPS).
format: 1
description: Digits from MNIST, MNIST-M, SVHN, SYN and USPS, or those of them that are at hand.
method: feduni
sets:
  - name: MNIST
    domain: mnist
    layouts:
      - {reader: folders, at: [digits/mnist, digits_dg/mnist]}
      - {reader: label-in-name, at: [digit5/mnist], has: [train_images, test_images]}
      - reader: idx
        at: [MNIST/raw, MNIST/MNIST/raw, MNIST]
        files:
          train: [train-images-idx3-ubyte, train-labels-idx1-ubyte]
          test: [t10k-images-idx3-ubyte, t10k-labels-idx1-ubyte]
      - reader: mat
        at: [Digit-Five]
        files: {train: [mnist_data.mat], test: [mnist_data.mat]}
        keys: {train: [train_32, label_train], test: [test_32, label_test]}
    download:
      into: MNIST/raw
      url: https://ossci-datasets.s3.amazonaws.com/mnist/
      files:
        train-images-idx3-ubyte.gz: f68b3c2dcbeaaa9fbdd348bbdeb94873
        train-labels-idx1-ubyte.gz: d53e105ee54ea40749a09fcbcd1e9432
        t10k-images-idx3-ubyte.gz: 9fb629c4189551a2d022fa330f9573f3
        t10k-labels-idx1-ubyte.gz: ec29112dd5afa0611ce80d1b7f02629c
    by-hand: its class folders (or, in MNIST/raw/, its four idx files)
  - name: MNIST-M
    domain: mnist-m
    layouts:
      - {reader: folders, at: [digits/mnist-m, digits_dg/mnist-m]}
      - {reader: label-in-name, at: [digit5/mnist-m], has: [train_images, test_images]}
      - {reader: mnist-m, at: [mnist_m], has: [mnist_m_train_labels.txt, mnist_m_test_labels.txt]}
      - reader: mat
        at: [Digit-Five]
        files: {train: [mnistm_with_label.mat], test: [mnistm_with_label.mat]}
        keys: {train: [train, label_train], test: [test, label_test]}
    download: {into: digits/mnist-m, hub: Mike0307/MNIST-M, splits: [train, test]}
    by-hand: its class folders (Mike0307/MNIST-M on the Hugging Face hub)
  - name: SVHN
    domain: svhn
    layouts:
      - {reader: folders, at: [digits/svhn, digits_dg/svhn]}
      - {reader: label-in-name, at: [digit5/svhn], has: [train_images, test_images]}
      - reader: mat
        at: [SVHN, .]
        files: {train: [train_32x32.mat], test: [test_32x32.mat]}
      - reader: mat
        at: [Digit-Five]
        files: {train: [svhn_train_32x32.mat], test: [svhn_test_32x32.mat]}
    download:
      into: SVHN
      url: http://ufldl.stanford.edu/housenumbers/
      files:
        train_32x32.mat: e26dedcc434d2e4c54c9b2d4a06d8373
        test_32x32.mat: eb5a983be6a315427106f1b164d9cef3
    by-hand: its class folders (or, in SVHN/, the .mat files of http://ufldl.stanford.edu/housenumbers/)
  - name: SYN
    domain: syn
    layouts:
      - {reader: folders, at: [digits/syn, digits/synth, digits_dg/syn, digits_dg/synth]}
      - {reader: label-in-name, at: [digit5/syn], has: [train_images, test_images]}
      - reader: mat
        at: [SynthDigits, SYN, .]
        files: {train: [synth_train_32x32.mat], test: [synth_test_32x32.mat]}
      - reader: mat
        at: [Digit-Five]
        files: {train: [syn_number.mat], test: [syn_number.mat]}
        keys: {train: [train_data, train_label], test: [test_data, test_label]}
    by-hand: its class folders (or, in SynthDigits/, the .mat files of http://yaroslav.ganin.net/)
  - name: USPS
    domain: usps
    layouts:
      - {reader: folders, at: [digits/usps, digits_dg/usps]}
      - {reader: label-in-name, at: [digit5/usps], has: [train_images, test_images]}
      - {reader: libsvm, at: [USPS, .], files: {train: [usps.bz2], test: [usps.t.bz2]}}
      - {reader: hdf5, at: [USPS, .], files: {train: [usps.h5], test: [usps.h5]}}
      - reader: mat
        at: [Digit-Five]
        files: {train: [usps_28x28.mat], test: [usps_28x28.mat]}
        keys: {train: [0, 0], test: [1, 1]}
    download:
      into: USPS
      url: https://www.csie.ntu.edu.tw/~cjlin/libsvmtools/datasets/multiclass/
      files:
        usps.bz2: ec16c51db3855ca6c91edd34d0e9b197
        usps.t.bz2: 8ea070ee2aca1ac39742fdd1ef5ed118
    by-hand: its class folders (or, in USPS/, LIBSVM's usps.bz2 and usps.t.bz2)
# MNIST-M's image i is MNIST's image i. Sources train on their training part and a target is tested
# on its test part, so no handwriting is on both sides.
protocol: {kind: domains, any-domains: true, official-tests: true}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {backbone: alexnet, augment: none, images-per-domain: 1000}  # FedUni's D.2
