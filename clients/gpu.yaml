format: 1
description: A CUDA GPU with mixed precision. Without one the run stops instead of using the CPU.
rules:
  - settings:
      device: cuda
      precision: auto
