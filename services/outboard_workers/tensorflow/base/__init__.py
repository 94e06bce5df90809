"""TensorFlow's edge: arrays, devices, errors and its private API."""
