# docs/settings.md explains the rules, and docs/results.md says how these values were chosen.
format: 1
description: What suits each method. It always applies, before any other preset.
rules:
  - when: {frozen: [true]}
    settings: {rounds: 20, lr: 1e-3, lr-schedule: cosine}
  # Gentle, since a closer fit to the sources costs accuracy at a new site.
  - when: {method: [fedcausal], frozen: [true]}
    settings: {lr: 1e-4}
  # The prediction then never sees the image, so agreeing with it only slows training.
  - when: {method: [fedcausal], predict-views: ["[1-9]*"]}
    settings: {fedcausal.consistency: 0}
  - when: {compatibility: ["0.2"], method: [promptfl]}
    settings: {lr: 3e-2, promptfl.tokens: 0}
  # Release 0.1 had the published values.
  - when: {compatibility: ["0.1"], method: [caufed-clip, fedclip, faa-clip], text: [true]}
    settings: {lr: 5e-5, lr-schedule: constant, adam-beta2: 0.98, weight-decay: 0.02}
  - when: {compatibility: ["0.1"], method: [fedclip]}
    settings: {weight-decay: 0.2}
  - when: {compatibility: ["0.1"], method: [promptfl]}
    settings: {optimizer: sgd, weight-decay: 5e-4}
