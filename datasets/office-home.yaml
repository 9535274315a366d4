# Images and labels: Venkateswara, Eusebio, Chakraborty and Panchanathan (CVPR 2017).
format: 1
description: 65 everyday objects as art, clip art, product and real-world pictures.
sets:
  - name: Office-Home
    layouts:
      - reader: folders
        at: [office_home, OfficeHomeDataset_10072016, office_home_dg]
    download: {into: office_home, hub: flwrlabs/office-home, splits: [train]}
    by-hand: the four <domain>/<class> folders (https://www.hemanthdv.org/officeHomeDataset.html)
protocol: {kind: domains}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {validation-share: 0.2, test-share: 0.2}  # CauFed-CLIP's C.1
