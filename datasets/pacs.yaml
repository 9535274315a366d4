# Images and labels: Da Li, Yongxin Yang, Yi-Zhe Song and Timothy Hospedales (ICCV 2017).
format: 1
description: Seven classes as photo, art painting, cartoon and sketch.
sets:
  - name: PACS
    layouts:
      - reader: folders
        at: [PACS, kfold]
    download: {into: PACS, hub: flwrlabs/pacs, splits: [train]}
    by-hand: the four <domain>/<class> folders (flwrlabs/pacs on the Hugging Face hub)
protocol: {kind: domains}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - when: {preset: [paper], frozen: [true]}  # CauFed-CLIP's C.2, which gives no α
    settings: {clients-per-domain: 5, dirichlet: 0.5}
  - when: {preset: [paper], frozen: [false], text: [true]}
    settings: {clients-per-domain: 5, dirichlet: 0.5}
