format: 1
description: Three domains of Digits, each held out, with 40 passes over the images.
seeds: [0]
methods: [fedavg, feduni]
settings: {preset: cpu, data: digits, domains: [mnist, mnist-m, usps], rounds: 100, lr: 3e-3, validate-every: 10}
targets: [mnist, mnist-m, usps]
