# PyTorch's own wheels bring CUDA's libraries, so the base needs none. docs/cluster.md has the commands.
FROM python:3.11.13-slim-bookworm

# For another CUDA version, or none: the address of PyTorch's index of those wheels.
ARG TORCH_INDEX=""
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PATH=/opt/venv/bin:$PATH

# torch.compile builds its kernels with a compiler, for a CPU and for a GPU.
# hadolint ignore=DL3008
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /src
COPY constraints.txt ./
# constraints.txt pins the versions.
# hadolint ignore=DL3013
RUN python -m venv /opt/venv \
    && if [ -n "$TORCH_INDEX" ]; then pip install --constraint constraints.txt --no-deps --index-url "$TORCH_INDEX" torch; fi \
    && pip install --constraint constraints.txt torch
COPY pyproject.toml README.md ./
COPY configs configs
COPY lightning_ood lightning_ood
RUN pip install --constraint constraints.txt '.[export,lora,serve]'

# The volumes are open to all, so that `docker run --user` works with any id.
RUN useradd --uid 1000 --no-create-home --home-dir /cache ood \
    && install -d -m 1777 /cache /work /work/runs
USER 1000
ENV HOME=/cache USER=ood LIGHTNING_OOD_CACHE=/cache/lightning_ood HF_HOME=/cache/huggingface
VOLUME ["/cache", "/work/runs"]
WORKDIR /work
EXPOSE 8000
ENTRYPOINT ["lightning"]
CMD ["--help"]
