"""PyTorch's edge: arrays, devices and its private API."""
