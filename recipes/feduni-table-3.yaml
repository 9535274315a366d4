format: 1
description: FedUni's Table 3, its generator and compressor on Digits.
seeds: [0, 1, 2]
methods:
  - {name: neither, method: feduni, feduni.generator: false, feduni.compressor: false}
  - {name: generator, method: feduni, feduni.compressor: false}
  - {name: compressor, method: feduni, feduni.generator: false}
  - {name: both, method: feduni}
settings: {preset: paper, data: digits, domains: [mnist, mnist-m, svhn, syn, usps]}
targets: [mnist, mnist-m, svhn, syn, usps]
published:
  columns: [mnist, mnist-m, svhn, syn, usps, mean]
  rows:
    neither: [82.39, 34.69, 22.62, 41.07, 80.51, 52.26]
    generator: [86.57, 49.20, 34.08, 59.11, 87.89, 63.37]
    compressor: [88.19, 36.81, 23.90, 48.67, 87.44, 57.00]
    both: [88.65, 52.40, 35.42, 66.29, 90.48, 66.65]
