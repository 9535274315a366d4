# On the server:  BUNDLE=/srv/federation/server docker compose up -d server
#                 docker compose exec server fedcausal run --engine /bundle --out /state/runs/first
# At a site:      BUNDLE=/srv/north IMAGES=/data/scans ENCODER=/models/dinov2 docker compose up -d site
# The bundle must belong to user 1000. In a site's profile, set `data: /images`, `state: /state/site` and
# `encoders: /encoder`. ENCODER is a folder from `fedcausal deploy pack`.
name: fedcausal

x-confined: &confined
  image: fedcausal
  build: {context: .., dockerfile: deploy/Dockerfile}
  init: true
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *confined
    profiles: [server]
    command: [deploy, server, /bundle]
    environment: {FEDCAUSAL_RUNS: /state/runs}
    ports: ["8443:8443"]  # the proxy. The SuperLink's own port must never be published
    volumes:
      - ${BUNDLE:-./bundle}:/bundle
      - runs:/state

  site:
    <<: *confined
    profiles: [site]
    command: [deploy, site, /bundle]
    environment: {HF_HUB_OFFLINE: "1"}
    volumes:
      - ${BUNDLE:-./bundle}:/bundle:ro
      - ${IMAGES:-./images}:/images:ro
      - ${ENCODER:-./encoder}:/encoder:ro
      - private:/state
    deploy:  # leave this out on a machine without a GPU
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

volumes:
  runs:
  private:
