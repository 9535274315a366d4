format: 1
description: FedUni's Table 1, on the three benchmarks with a shortcut.
seeds: [0, 1, 2]
methods: [fedavg, fedprox, scaffold, moon, fedsr, fediir, feddg-ga, fedsdr, feduni]
settings: {preset: paper}
tables:
  - settings: {data: waterbirds}
    published:
      columns: [id-average, id-worst, ood-average, ood-worst]
      rows:
        fedavg: [87.11, 86.30, 79.09, 71.26]
        fedprox: [87.31, 86.41, 78.80, 70.42]
        scaffold: [87.41, 86.20, 78.41, 70.95]
        moon: [85.42, 84.69, 79.25, 73.27]
        fedsr: [87.27, 86.55, 79.86, 74.08]
        fediir: [87.12, 86.14, 78.67, 70.56]
        feddg-ga: [86.50, 85.64, 79.21, 72.16]
        fedsdr: [86.93, 86.22, 80.60, 74.59]
        feduni: [88.92, 88.38, 83.29, 78.05]
  - settings: {data: cmnist}
    published:
      columns: [id-average, id-worst, ood-average, ood-worst]
      rows:
        fedavg: [94.11, 85.52, 68.53, 27.63]
        fedprox: [94.32, 85.42, 68.23, 26.10]
        scaffold: [93.56, 84.54, 68.47, 29.16]
        moon: [93.77, 83.15, 73.92, 39.62]
        fedsr: [95.19, 85.70, 72.69, 37.41]
        fediir: [93.99, 84.91, 68.99, 28.69]
        feddg-ga: [94.68, 88.33, 69.02, 26.90]
        fedsdr: [94.44, 83.71, 68.72, 27.81]
        feduni: [95.87, 89.53, 88.03, 56.41]
  - settings: {data: cfmnist}
    published:
      columns: [id-average, id-worst, ood-average, ood-worst]
      rows:
        fedavg: [92.55, 64.41, 87.48, 44.52]
        fedprox: [94.43, 74.43, 86.40, 36.82]
        scaffold: [94.01, 71.41, 86.70, 41.10]
        moon: [93.60, 69.20, 86.64, 39.71]
        fedsr: [92.87, 67.22, 86.60, 43.12]
        fediir: [92.92, 65.72, 87.08, 43.21]
        feddg-ga: [92.58, 64.32, 87.22, 44.13]
        fedsdr: [94.53, 74.10, 86.23, 40.52]
        feduni: [94.43, 74.54, 88.70, 46.25]
