# Google Kubernetes Engine, which taints its GPU nodes with nvidia.com/gpu.
workers:
  pytorch: {gpu: {enabled: true}}
  tensorflow: {gpu: {enabled: true}}

# Autopilot refuses a pod whose affinity names another vendor's label.
gpuNodeLabels: [cloud.google.com/gke-accelerator]

defaults:
  # The most that Autopilot lets an ordinary pod request.
  scratchSize: 10Gi
  gpu:
    # The type of your node pool. Autopilot needs it in order to provide a node.
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-l4}
  external:
    annotations: {networking.gke.io/load-balancer-type: Internal}
