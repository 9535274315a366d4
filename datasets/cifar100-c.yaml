# Corruptions: Dan Hendrycks and Thomas Dietterich (ICLR 2019).
format: 1
description: cifar100, also tested on the 19 corruptions of CIFAR-100-C (2.9 GB).
extends: cifar100
sets:
  - name: CIFAR-100-C
    layouts:
      - reader: corruptions
        at: [CIFAR-100-C]
        has: [labels.npy]
        files:
          gaussian_noise: [gaussian_noise.npy]
          shot_noise: [shot_noise.npy]
          impulse_noise: [impulse_noise.npy]
          defocus_blur: [defocus_blur.npy]
          glass_blur: [glass_blur.npy]
          motion_blur: [motion_blur.npy]
          zoom_blur: [zoom_blur.npy]
          snow: [snow.npy]
          frost: [frost.npy]
          fog: [fog.npy]
          brightness: [brightness.npy]
          contrast: [contrast.npy]
          elastic_transform: [elastic_transform.npy]
          pixelate: [pixelate.npy]
          jpeg_compression: [jpeg_compression.npy]
          speckle_noise: [speckle_noise.npy]
          gaussian_blur: [gaussian_blur.npy]
          spatter: [spatter.npy]
          saturate: [saturate.npy]
    download:
      into: CIFAR-100-C
      url: https://zenodo.org/records/3555552/files/
      files: {CIFAR-100-C.tar: 11f0ed0f1191edbf9fa23466ae6021d3}
    by-hand: the content of https://zenodo.org/records/3555552/files/CIFAR-100-C.tar
