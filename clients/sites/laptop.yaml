# A weak site that only evaluates. docs/deployment.md lists the keys.
format: 1
name: clinic
data: labels.csv
classes: [benign, malignant]
labels: {B: benign, M: malignant}
role: evaluate
device: cpu
threads: 2
micro-batch: 4
server: fl.example.org:8443
