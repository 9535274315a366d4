# null marks a figure that our copy of the paper does not show.
format: 1
description: FedUni's Table 2, with each domain of Digits and of PACS held out.
seeds: [0, 1, 2]
methods: [fedavg, fedprox, scaffold, moon, fedsr, fediir, feddg-ga, fedsdr, feduni]
tables:
  - settings: {preset: paper, data: digits, domains: [mnist, mnist-m, svhn, syn, usps]}
    targets: [mnist, mnist-m, svhn, syn, usps]
    published:
      columns: [mnist, mnist-m, svhn, syn, usps, mean]
      rows:
        fedavg: [82.38, 34.69, 22.62, 41.07, 80.51, 52.25]
        fedprox: [81.54, 34.57, 21.77, 38.00, 77.20, 50.62]
        scaffold: [85.92, 35.09, 22.77, 41.06, 79.82, 52.93]
        moon: [82.85, 34.81, 22.62, 41.81, 78.12, 52.05]
        fedsr: [null, 36.46, 25.23, 48.09, 87.50, 57.24]
        fediir: [null, 35.87, 22.61, 44.03, 81.43, 54.04]
        feddg-ga: [null, 34.49, 23.55, 40.12, 79.54, 52.65]
        fedsdr: [null, 33.74, 22.98, 44.73, 88.45, 55.92]
        feduni: [89.85, 52.40, 35.42, 66.29, 90.48, 66.85]
  - settings: {preset: paper, data: pacs}
    targets: [art_painting, cartoon, photo, sketch]
    published:
      columns: [art_painting, cartoon, photo, sketch, mean]
      rows:
        fedavg: [null, 61.07, 86.76, 47.69, null]
        fedprox: [null, 64.43, 84.36, 49.51, null]
        scaffold: [null, 61.16, 87.42, 49.36, null]
        moon: [null, 66.51, 87.38, 43.11, null]
        fedsr: [null, 64.49, 88.18, 51.64, 68.71]
        fediir: [null, 62.89, 87.33, 48.48, 67.35]
        feddg-ga: [null, 64.96, 87.51, 48.11, 67.11]
        fedsdr: [null, 66.76, 90.40, 49.58, 69.36]
        feduni: [71.08, 68.76, 89.07, 76.04, 76.24]
