format: 1
description: As results-colored, but with three settings for each method, picked by select-by=minority.
seeds: [0, 1, 2]
methods:  # a row that fixes the rate tries three values of its own main coefficient instead
  - fedavg
  - {method: fedprox, lr: 1e-2}
  - scaffold
  - {method: moon, lr: 1e-2}
  - {method: fedsr, lr: 1e-2}
  - {method: fediir, lr: 1e-2}
  - {method: feddg-ga, lr: 1e-2}
  - {method: fedsdr, lr: 1e-2}
  - {method: fedln, lr: 1e-2}
  - {method: foogd, lr: 1e-2}
  - {method: fedsam, lr: 1e-2}
  - {method: fedomg, lr: 1e-2}
  - {method: feduni, lr: 1e-2}
  - {method: fedcausal, lr: 1e-2}
  - {name: "fedcausal, predict-views=8", method: fedcausal, predict-views: 8, fedcausal.weight: 0.5}
settings: {preset: cpu, rounds: 40, validate-every: 10, foogd.hidden: 64, select-by: minority}
grid:
  lr: [5e-3, 1e-2, 2e-2]
  fedprox.mu: [1e-3, 1e-2, 1e-1]
  moon.mu: [0.1, 1, 10]
  fedsr.l2r: [1e-3, 1e-2, 1e-1]
  fediir.gamma: [1e-3, 1e-2, 1e-1]
  feddg-ga.step: [0.02, 0.05, 0.2]
  fedsdr.gamma: [0.1, 1, 10]
  fedln.temperature: [0.01, 0.04, 0.2]
  foogd.stein: [0.005, 0.05, 0.5]
  fedsam.rho: [0.01, 0.03, 0.1]
  fedomg.kappa: [0.1, 0.5, 1]
  feduni.beta: [0.2, 1, 5]
  fedcausal.weight: [0, 0.25, 0.5]
tune-on: first-seed
tables:
  - settings: {data: cmnist}
  - settings: {data: cfmnist}
