# Images and labels: Alex Krizhevsky, Vinod Nair and Geoffrey Hinton (2009).
format: 1
description: CIFAR-100 with Dirichlet label skew, tested on its clean test set.
sets:
  - name: CIFAR-100
    domain: cifar100
    classes: [
      apple, aquarium_fish, baby, bear, beaver, bed, bee, beetle, bicycle, bottle, bowl, boy,
      bridge, bus, butterfly, camel, can, castle, caterpillar, cattle, chair, chimpanzee, clock,
      cloud, cockroach, couch, crab, crocodile, cup, dinosaur, dolphin, elephant, flatfish,
      forest, fox, girl, hamster, house, kangaroo, keyboard, lamp, lawn_mower, leopard, lion,
      lizard, lobster, man, maple_tree, motorcycle, mountain, mouse, mushroom, oak_tree, orange,
      orchid, otter, palm_tree, pear, pickup_truck, pine_tree, plain, plate, poppy, porcupine,
      possum, rabbit, raccoon, ray, road, rocket, rose, sea, seal, shark, shrew, skunk,
      skyscraper, snail, snake, spider, squirrel, streetcar, sunflower, sweet_pepper, table, tank,
      telephone, television, tiger, tractor, train, trout, tulip, turtle, wardrobe, whale,
      willow_tree, wolf, woman, worm
    ]
    layouts:
      - reader: cifar
        at: [cifar-100-python, cifar100/cifar-100-python]
        labels: fine_labels
        files:
          train: [train]
          test: [test]
      - reader: cifar
        at: [cifar-100-binary, cifar100/cifar-100-binary]
        labels: fine_labels
        files:
          train: [train.bin]
          test: [test.bin]
      - {reader: folders, at: [cifar100], has: [train, test]}
    download:
      into: cifar-100-python
      url: https://www.cs.toronto.edu/~kriz/
      files: {cifar-100-python.tar.gz: eb9058c3a382ffc7106e4002c42a8d85}
    by-hand: the content of https://www.cs.toronto.edu/~kriz/cifar-100-python.tar.gz
protocol: {kind: domains}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {backbone: wrn-40-2, clients: 10, dirichlet: 0.1}
  - when: {frozen: [false]}
    settings: {augment: standard}
