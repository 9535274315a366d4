# A deployed site's profile. docs/deployment.md lists the keys.
format: 1
name: north
data: /data/scans
classes: [benign, malignant]
device: cuda
encoders: [/models/dinov2]
state: /var/lib/fedcausal
server: fl.example.org:8443
