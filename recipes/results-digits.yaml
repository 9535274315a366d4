format: 1
description: Three domains of Digits, each held out, at the cpu preset.
seeds: [0, 1, 2]
methods:
  - fedavg, feduni, fedcausal
  - {name: "fedcausal, weight=0.5", method: fedcausal, fedcausal.weight: 0.5}
settings: {preset: cpu, data: digits, domains: [mnist, mnist-m, usps], rounds: 25, validate-every: 5}
targets: [mnist, mnist-m, usps]
