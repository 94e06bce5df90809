# Every worker's image. From the root of the repository:
#
#   docker build -f deploy/docker/Dockerfile --build-arg WORKER=pytorch [--build-arg VARIANT=cuda] .
#
# It keeps to what Docker's classic builder understands.

# Any glibc image with Python 3.11, its venv module and libstdc++.
ARG BASE_IMAGE=python:3.11-slim-bookworm
# pytorch, tensorflow, tflite or caffe.
ARG WORKER
# cpu, or cuda for pytorch and tensorflow.
ARG VARIANT=cpu


FROM ${BASE_IMAGE} AS base
# Bytecode is written here and after each install, because a read-only root cannot cache it.
# A new volume takes the owner of its folder. Platforms that assign a user id give it group 0.
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip uninstall --quiet --yes setuptools \
    && python3 -m compileall -q -j 0 -x '/(tests?|site-packages)/' \
        "$(python3 -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')" \
    && echo 'outboard:x:65532:65532::/tmp:/bin/false' >>/etc/passwd \
    && echo 'outboard:x:65532:' >>/etc/group \
    && install -d -o 65532 -g 65532 /run/outboard \
    && install -d -o 65532 -g 0 -m 770 /var/lib/outboard
# USER and HOME are for platforms that assign a user id of their own.
ENV PATH=/opt/venv/bin:$PATH USER=outboard HOME=/tmp \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1


FROM base AS package
WORKDIR /src
COPY constraints.txt ./
COPY deploy/docker/constraints.txt deploy/docker/
RUN pip install --quiet --no-compile --constraint deploy/docker/constraints.txt hatchling
COPY . ./
RUN hatchling build --target wheel \
    && pip install --quiet --no-deps --ignore-installed --prefix /package dist/*.whl


# What all workers need. Dependencies come before our source, so a change to it keeps their layers.
FROM base AS common
COPY pyproject.toml constraints.txt /opt/outboard/
COPY deploy/docker/constraints.txt deploy/docker/install.sh deploy/docker/requirements.py \
    /opt/outboard/deploy/docker/
RUN sh /opt/outboard/deploy/docker/install.sh worker cpu


FROM common AS on-cpu

FROM common AS on-cuda
# CUDA's libraries come as wheels. The driver's come from the host, and GKE mounts them here.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64


FROM on-${VARIANT} AS for-pytorch
ENV OUTBOARD_LISTEN=0.0.0.0:7701 OUTBOARD_HEALTH_LISTEN=127.0.0.1:7711
EXPOSE 7701
ENTRYPOINT ["outboard", "serve", "pytorch"]

FROM on-${VARIANT} AS for-tensorflow
ENV OUTBOARD_LISTEN=0.0.0.0:7702 OUTBOARD_HEALTH_LISTEN=127.0.0.1:7712
EXPOSE 7702
ENTRYPOINT ["outboard", "serve", "tensorflow"]

FROM on-${VARIANT} AS for-tflite
ENV OUTBOARD_LISTEN=0.0.0.0:7703 OUTBOARD_HEALTH_LISTEN=127.0.0.1:7713
EXPOSE 7703
ENTRYPOINT ["outboard", "serve", "tflite"]

FROM on-${VARIANT} AS for-caffe
ENV OUTBOARD_LISTEN=0.0.0.0:7704 OUTBOARD_HEALTH_LISTEN=127.0.0.1:7714
EXPOSE 7704
ENTRYPOINT ["outboard", "serve", "caffe"]


FROM for-${WORKER}
ARG WORKER
ARG VARIANT
ARG TORCH_CPU_INDEX=https://download.pytorch.org/whl/cpu
RUN sh /opt/outboard/deploy/docker/install.sh "$WORKER" "$VARIANT" "$TORCH_CPU_INDEX"
# A bucket's client does not start without CA certificates, which a minimal base image lacks.
RUN [ -n "$(ls /etc/ssl/certs 2>/dev/null)" ] \
    || install -D -m 644 "$(python -m certifi)" /etc/ssl/certs/ca-certificates.crt
COPY --from=package /package /opt/venv
USER 65532:65532
# Uploads are stored here.
VOLUME /tmp
HEALTHCHECK --interval=10s --timeout=10s --start-period=300s \
    CMD ["python", "-m", "outboard_workers.probe"]
