format: 1
description: cifar10, also tested on ten corruptions that are generated here. It is not CIFAR-10-C.
extends: cifar10
sets: []
protocol: {kind: domains, corrupt-tests: true}
