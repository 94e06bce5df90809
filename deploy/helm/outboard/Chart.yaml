apiVersion: v2
name: outboard
description: PyTorch, TensorFlow, TFLite and Caffe from any language, outside your process.
type: application
version: 0.1.0
appVersion: 0.1.0
# For gRPC probes and the disruption budget's eviction policy.
kubeVersion: ">=1.27.0-0"
