# From the repository root: docker build -f deploy/Dockerfile -t moe-runner .
# With --build-arg BASE_IMAGE=<an inference server's image>, pip keeps its torch, torch-npu, Ray and numba.
ARG BASE_IMAGE=python:3.11-slim
FROM ${BASE_IMAGE}

COPY pyproject.toml README.md /opt/moe-runner/
COPY common /opt/moe-runner/common
COPY kernels /opt/moe-runner/kernels
COPY moe_runner /opt/moe-runner/moe_runner
COPY workloads /opt/moe-runner/workloads

# KubeRay's health probes and job submission need ray[default].
# The import fails the build on an image with NumPy 1, unless it has --build-arg EXTRAS=numpy1.
ARG EXTRAS=""
RUN python3 -m pip install --no-cache-dir "/opt/moe-runner${EXTRAS:+[$EXTRAS]}" "ray[default]" \
    && python3 -c "import pyarrow"

ENTRYPOINT []
CMD ["moe-runner", "--help"]
