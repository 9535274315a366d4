# Images and labels: Tobias Ringwald and Rainer Stiefelhagen (WACV 2021), and Office-31.
format: 1
description: Office-31 with a cleaned Amazon and a synthetic domain.
sets:
  - name: Modern Office-31
    layouts:
      - reader: folders
        at: [Modern-Office-31]
    by-hand: amazon, dslr, synthetic and webcam (https://gitlab.com/tringwald/adaptiope)
protocol: {kind: domains}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  # CauFed-CLIP's C.1 trains on 80% and tests on 20%. Validation comes out of the 80.
  - settings: {validation-share: 0.1, test-share: 0.2}
