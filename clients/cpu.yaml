format: 1
description: One CPU thread in float32, which gives the same weights on every engine.
rules:
  - settings:
      device: cpu
      precision: fp32
      threads: 1
