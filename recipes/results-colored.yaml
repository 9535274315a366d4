format: 1
description: Every method that trains its backbone, on cmnist and cfmnist, at a budget for two cores.
seeds: [0, 1, 2]
methods:
  - fedavg, fedprox, scaffold, moon, fedsr, fediir, feddg-ga, fedsdr, fedln, foogd, fedsam, fedomg
  - feduni
  - fedcausal
  - {name: "fedcausal, predict-views=8", method: fedcausal, predict-views: 8}
# FOOGD's usual score network would cost 25 times as much as the MLP that it serves.
settings: {preset: cpu, rounds: 40, lr: 1e-2, validate-every: 10, foogd.hidden: 64}
tables:
  - settings: {data: cmnist}
  - settings: {data: cfmnist}
