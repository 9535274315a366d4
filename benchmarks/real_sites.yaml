format: 1
description: SigLIP at real sites, each held out in turn. Run it in the folder that real_sites.py prepared.
seeds: [0]
methods: [zero-shot, fedclip, promptfl, faa-clip, caufed-clip, fed3r, fedcausal, local, pooled]
settings:
  preset: cpu
  data: breast-ultrasound.csv
  backbone: hf:google/siglip-base-patch16-224
  tune: head
  interventions: recolour
  balance: none
targets: [each]
grid: {fed3r.lambda: [0.01, 1, 100]}
tables:
  - methods: [zero-shot, fed3r, fedcausal, local, pooled]
  # Each target gets the rate that is best at its sources. The best in the mean is the default.
  - title: breast-ultrasound.csv, tuning the adapters
    methods: [fedclip, faa-clip, caufed-clip]
    grid: {lr: [3e-4, 1e-3, 3e-3]}
  - title: breast-ultrasound.csv, tuning the prompt
    methods: [promptfl]
    grid: {lr: [3e-3, 1e-2, 3e-2]}
  - settings: {data: blood-cells}
  - settings: {data: aerial}
  - settings: {data: pacs-280.csv}
