# llm-rl with vLLM, DeepSpeed and the service, for hosts with NVIDIA GPUs and the NVIDIA Container Toolkit.
#
# NOT BUILT: this file has never been built or run.
#
#   docker build -t llm-rl .
#   docker run --rm --gpus all --ipc host -v "$PWD:/workspace" llm-rl llm-rl train gsm8k-spo
#
# Runs and downloaded models go to the mounted folder.

# The devel image has nvcc, which DeepSpeed and vLLM need for kernels that they compile at first use.
# Its major version must be that of the CUDA build of torch that vLLM installs.
ARG CUDA_VERSION=13.0.2
FROM nvidia/cuda:${CUDA_VERSION}-devel-ubuntu24.04

COPY --from=ghcr.io/astral-sh/uv:latest /uv /usr/local/bin/uv
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/*

ENV UV_PYTHON_INSTALL_DIR=/opt/python \
    VIRTUAL_ENV=/opt/venv \
    PATH=/opt/venv/bin:$PATH \
    HF_HOME=/workspace/.cache/huggingface

WORKDIR /opt/llm-rl
COPY . .
RUN --mount=type=cache,target=/root/.cache/uv \
    uv venv --python "$(cat .python-version)" "$VIRTUAL_ENV" \
    && uv pip install --compile-bytecode --link-mode copy --constraints requirements/tested.txt ".[vllm,deepspeed,service]"

WORKDIR /workspace
CMD ["llm-rl", "--help"]
