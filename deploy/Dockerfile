# From the repository's root:
#     docker build --file deploy/Dockerfile --tag stserve .
# For the CPU alone, add:
#     --build-arg BUILD_IMAGE=debian:13 --build-arg RUN_IMAGE=debian:13-slim
ARG BUILD_IMAGE=nvidia/cuda:12.9.1-devel-ubuntu24.04
# It must have cuBLASLt and NCCL, which workers load at run time. NVIDIA's "base" images do not.
ARG RUN_IMAGE=nvidia/cuda:12.9.1-runtime-ubuntu24.04

# Debian and Ubuntu drop superseded packages, so pinned versions would soon stop building.
# hadolint global ignore=DL3008
FROM ${BUILD_IMAGE} AS build
ARG CUDA_ARCH="75 80 86 89 90 100 120"
RUN apt-get update && apt-get install --yes --no-install-recommends make \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /source
COPY . .
RUN make install PREFIX=/opt/stserve CUDA_ARCH="${CUDA_ARCH}"

FROM ${RUN_IMAGE}
# Without the verbs libraries, NCCL passes over InfiniBand and RoCE for TCP, and does not warn.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl ibverbs-providers \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --home-dir /models --shell /usr/sbin/nologin stserve \
    && install --directory --owner stserve --group stserve /models
COPY --from=build /opt/stserve /opt/stserve
ENV PATH=/opt/stserve/bin:${PATH} HF_HOME=/models/huggingface CUDA_CACHE_PATH=/tmp/cuda
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["stserve"]
CMD ["--help"]
