# A deployed site's profile. docs/deployment.md lists the keys.
format: 1
name: north
data: /data/scans
device: cuda
encoders: [/models/clip-vit-b-32]
state: /var/lib/fedcausal
server: fl.example.org:8443
