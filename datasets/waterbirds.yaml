# Sagawa, Koh, Hashimoto and Liang (ICLR 2020), from CUB-200-2011 (Wah et al.) and Places (Zhou et al.).
format: 1
description: Land and water birds on a background that misleads, subsampled to each p.
method: feduni
sets:
  - name: Waterbirds
    layouts:
      - {at: [waterbird_complete95_forest2water2, waterbirds_v1.0, waterbirds], has: [metadata.csv]}
    download:
      into: waterbird_complete95_forest2water2
      url: https://nlp.stanford.edu/data/dro/
      files: {waterbird_complete95_forest2water2.tar.gz: null}  # no checksum is published
    by-hand: the content of https://nlp.stanford.edu/data/dro/waterbird_complete95_forest2water2.tar.gz
protocol:
  kind: waterbirds
  shared-species: [4, 6]  # of land and of water birds, at every site; the rest are dealt out
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {clients: 10}
