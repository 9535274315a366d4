# Images and labels: E. Alpaydin and C. Kaynak (1998), as bundled with scikit-learn.
format: 1
description: The cmnist protocol on 1,797 digits of 8x8 pixels. It needs no download.
method: feduni
classes: [0-4, 5-9]
protocol: {kind: colored, kinds-per-class: 2}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {clients: 10, backbone: mlp, augment: none, feduni.texture: 0, fedcausal.texture: 0}
  - when: {method: [fedcausal], frozen: [true]}  # the shortcut is a colour
    settings: {interventions: recolour}
  - when: {frozen: [false]}
    settings:
      image-size: 8
      rounds: 40
      local-steps: 5
      batch-size: 64
      lr: 5e-3
      lr-schedule: cosine
  - when: {method: [feduni]}
    settings: {lr: 2e-2}
