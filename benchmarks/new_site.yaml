format: 1
description: The default run and FedAvg with its LoRA, each site held out in turn. Run it in the folder of the five sets.
seeds: [0]
methods:
  - fedcausal
  - {name: "fedavg, LoRA", method: fedavg, tune: lora, balance: cells}
  - {name: "with interventions", method: fedavg, tune: lora, balance: cells, augment: interventions}
settings: {preset: cpu}
targets: [each]
tables:
  - settings: {data: blood-cells}
  - settings: {data: breast-ultrasound}
  - settings: {data: aerial}
  - settings: {data: colon}
  - settings: {data: glaucoma}
