# A weak site that only evaluates. docs/deployment.md lists the keys.
format: 1
name: clinic
data: labels.csv
accept: installed
role: evaluate
device: cpu
threads: 2
micro-batch: 4
server: fl.example.org:8443
