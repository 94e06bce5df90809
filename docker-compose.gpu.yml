# PyTorch and TensorFlow on NVIDIA GPUs. The host needs the NVIDIA Container Toolkit.
#
#   docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --wait
x-gpu: &gpu
  build:
    args: [VARIANT=cuda]
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            count: ${OUTBOARD_GPUS:-all}
            capabilities: [gpu]

services:
  pytorch:
    <<: *gpu
    image: outboard-pytorch:0.1.0-cuda

  tensorflow:
    <<: *gpu
    image: outboard-tensorflow:0.1.0-cuda
