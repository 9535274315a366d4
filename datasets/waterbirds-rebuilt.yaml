# Images and labels: CUB-200-2011 (Wah et al., 2011) and Places365 (Zhou et al., 2017).
format: 1
description: Waterbirds composed anew from CUB and Places, with every bird at any p.
method: feduni
sets:
  - name: CUB-200-2011
    layouts: [{at: [CUB_200_2011, CUB_200_2011/CUB_200_2011], has: [images, images.txt]}]
    by-hand: CUB-200-2011's images, images.txt and train_test_split.txt
  - name: CUB's segmentations
    layouts: [{at: [segmentations, CUB_200_2011/segmentations]}]
    by-hand: the species folders of CUB-200-2011's segmentations
  - name: Places365
    layouts: [{at: [data_large, places365/data_large, places365/data_large_standard], has: [b, f, l, o]}]
    by-hand: the bamboo_forest, forest, lake and ocean folders of Places365's large training images
protocol:
  kind: waterbirds
  shared-species: [4, 6]
  places: [[b/bamboo_forest, f/forest/broadleaf], [o/ocean, l/lake/natural]]
  waterbirds: [
    albatross, auklet, cormorant, frigatebird, fulmar, gadwall, grebe, guillemot, gull, jaeger,
    kittiwake, mallard, merganser, pacific_loon, pelican, puffin, tern,
  ]
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {clients: 10}
