# A deployed site's profile. docs/deployment.md lists the keys.
format: 1
name: north
data: /data/scans
accept: installed
device: cuda
encoders: [/models/siglip]
state: /var/lib/fedcausal
server: fl.example.org:8443
