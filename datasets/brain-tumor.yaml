# Images and labels: Bhuvaji, Kadam, Bhumkar, Dedge and Kanchan (Kaggle, 2020). Not for clinical use.
format: 1
description: Brain MRI in four classes. Most test images also stand in its training set.
sets:
  - name: Brain Tumor MRI
    domain: brain-tumor
    layouts:
      - reader: folders
        at: [brain-tumor, brain-tumor-classification-mri, brain-tumor-mri-dataset]
    by-hand: Training and Testing (Kaggle's sartajbhuvaji/brain-tumor-classification-mri)
protocol: {kind: domains}
rules:
  - settings: {select-by: accuracy}  # as the papers do
  - settings: {clients: 3}  # it names no hospitals, so its sites are random shares
