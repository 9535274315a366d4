# One image for the server and the sites. From the repository's root:
#   docker build -f deploy/Dockerfile -t fedcausal .
# PyTorch's wheels bring CUDA, so a host needs only NVIDIA's driver and container toolkit.
# They leave out cards before Turing (T4), such as the V100 and the P100.
FROM python:3.12-slim-bookworm

# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends nginx-light \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir "/source[dp]" \
    && useradd --uid 1000 --no-create-home fedcausal \
    && install -d -o fedcausal /state

USER 1000
WORKDIR /state
# GKE mounts NVIDIA's driver here.
ENV HOME=/state USER=fedcausal LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENTRYPOINT ["fedcausal"]
