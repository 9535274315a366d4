# As printed. Against Table 1, the paper swaps FedAvg's and FedProx's rows, and MOON's with Table 6's.
format: 1
description: FedUni's Table 5, accuracy at each p on cmnist.
seeds: [0, 1, 2]
methods: [fedavg, fedprox, scaffold, moon, fedsr, fediir, feddg-ga, fedsdr, feduni]
settings: {preset: paper, data: cmnist}
published:
  columns: [p=1.0, p=0.9, p=0.8, p=0.7, p=0.6, p=0.5, p=0.4, p=0.3, p=0.2, p=0.1, p=0.0]
  rows:
    fedavg: [96.72, 91.92, 87.1, 82.46, 77.67, 72.73, 68.53, 63.28, 59.21, 53.92, 49.18]
    fedprox: [96.4, 91.81, 87.31, 82.28, 77.7, 73.05, 68.81, 63.6, 59.55, 54.56, 49.97]
    scaffold: [95.8, 91.32, 86.81, 81.92, 77.58, 72.83, 68.68, 63.64, 59.71, 54.77, 50.27]
    moon: [94.31, 92.89, 91.61, 90.54, 88.93, 88.04, 86.49, 85.41, 84.36, 82.86, 81.53]
    fedsr: [97.18, 93.2, 89.39, 84.74, 80.96, 76.46, 72.52, 68.69, 64.97, 60.18, 56.34]
    fediir: [96.22, 91.77, 87.25, 82.4, 77.93, 73.39, 69.3, 64.14, 60.38, 55.33, 50.79]
    feddg-ga: [96.92, 92.44, 87.53, 82.68, 78.2, 73.38, 69.4, 64.1, 60.16, 55.22, 50.55]
    fedsdr: [96.73, 92.15, 87.5, 82.47, 78.07, 73.32, 68.83, 63.77, 59.77, 54.71, 50.01]
    feduni: [96.57, 95.16, 93.8, 92.37, 90.92, 89.46, 87.88, 86.46, 85.39, 83.75, 82.28]
