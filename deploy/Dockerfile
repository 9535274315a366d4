# One image for the server and the sites. From the repository's root:
#   docker build -f deploy/Dockerfile -t fedcausal .
# PyTorch's wheels bring CUDA, so a host needs only NVIDIA's driver and container toolkit.
FROM python:3.12-slim-bookworm

# Triton compiles a small C module when it first runs on a GPU.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev nginx-light \
    && rm -rf /var/lib/apt/lists/*
COPY . /source
RUN pip install --no-cache-dir "/source[dp]" \
    && useradd --uid 1000 --no-create-home fedcausal \
    && install -d -o fedcausal /state

USER 1000
WORKDIR /state
ENV HOME=/state USER=fedcausal
ENTRYPOINT ["fedcausal"]
