# From the checkout's root:
#   docker build -f deploy/Dockerfile -t gradchord:cpu .
#   docker build -f deploy/Dockerfile -t gradchord:cuda --build-arg TORCH=cu130 .
FROM python:3.15-slim

# PyTorch's CUDA wheels bring their own libraries, and NVIDIA's container runtime brings the driver.
ARG TORCH=cpu
ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore PYTHONUNBUFFERED=1
RUN pip install --index-url "https://download.pytorch.org/whl/${TORCH}" "torch>=2.16,<2.17" "torchvision>=0.29,<0.30"
# setuptools writes to the source tree. The mount discards those writes.
RUN --mount=target=/source,rw pip install /source

RUN useradd --uid 10001 --create-home gradchord \
    && install -d -o gradchord -g gradchord -m 700 /state /data
USER 10001
ENV HOME=/home/gradchord GRADCHORD_HOME=/state
# The gateway's nginx, so that a container downloads nothing when it starts.
RUN python -c "from gradchord.coordinator.servers import binaries, nginx; \
binaries.install_binaries(print, nginx.PACKAGES)"

WORKDIR /data
CMD ["gradchord", "--help"]
