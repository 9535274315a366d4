format: 1
description: fedcausal and FedAvg with LoRA on DINOv2-small, each site held out in turn. Run it in the folder that real_sites.py prepared.
seeds: [0]
methods:
  - fedcausal
  - {name: "fedavg, LoRA", method: fedavg, tune: lora, balance: cells}
settings: {preset: cpu, backbone: "hf:facebook/dinov2-small"}
targets: [each]
tables:
  - settings: {data: blood-cells}
  - settings: {data: breast-ultrasound.csv}
  - settings: {data: aerial}
  - settings: {data: glaucoma}
