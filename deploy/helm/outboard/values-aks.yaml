# Azure Kubernetes Service, whose guides taint GPU node pools with sku=gpu.
workers:
  pytorch: {gpu: {enabled: true}}
  tensorflow: {gpu: {enabled: true}}

defaults:
  gpu:
    nodeSelector: {kubernetes.azure.com/accelerator: nvidia}
    tolerations:
      - {key: sku, operator: Equal, value: gpu, effect: NoSchedule}
      - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  external:
    annotations: {service.beta.kubernetes.io/azure-load-balancer-internal: "true"}
