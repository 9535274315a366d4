# docs/methods.md explains it.
format: 1
description: Both papers joined, as FedUni's generator and compressor and the causal module on a frozen CLIP.
method: fedcausal
rules:
  - settings:
      backbone: open_clip:ViT-B-32/openai
      tune: head
      depths: false
      augment: auto
      interventions: recolour
      weighting: equal
      fedcausal.weight: 0.5
      fedcausal.compressor: true
      fedcausal.causal: true
