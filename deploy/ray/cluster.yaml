# A Ray cluster on machines that you reach by SSH, for simulating many sites:
#   export RAY_AUTH_MODE=token  # also on the head, before `fedcausal run`
#   ray get-auth-token --generate
#   ray up deploy/ray/cluster.yaml
#   fedcausal run --set cluster=192.0.2.10:6379 --data /shared/images --out /shared/runs/a  # on the head
# The token travels unencrypted, so keep the cluster on a private network. Every machine needs the
# package at the same path, and must see the data and the run's folder at the same paths.
cluster_name: fedcausal
provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]
auth:
  ssh_user: fedcausal
min_workers: 2
max_workers: 2
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
head_start_ray_commands:
  - >-
    RAY_AUTH_MODE=token
    /opt/fedcausal/bin/ray start --head --port 6379 --include-dashboard false --disable-usage-stats
    --autoscaling-config ~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - >-
    RAY_AUTH_MODE=token
    /opt/fedcausal/bin/ray start --address $RAY_HEAD_IP:6379 --disable-usage-stats
