# The paper's text does not give the values that it tried, so these are ours.
format: 1
description: FedUni's Figure 7, which varies α, β and λ one at a time on cmnist.
seeds: [0, 1, 2, 3, 4]
methods: [feduni]
settings: {preset: paper, data: cmnist}
tables:
  - {title: alpha, sweep: {feduni.alpha: [0.001, 0.01, 0.1, 1, 10]}}
  - {title: beta, sweep: {feduni.beta: [0.01, 0.1, 0.5, 1, 2]}}
  - {title: lambda, sweep: {feduni.lambda: [0.0001, 0.001, 0.01, 0.1, 1]}}
