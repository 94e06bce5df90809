# Amazon Elastic Kubernetes Service. Managed node groups, Karpenter and Auto Mode each label GPU nodes
# in their own way, so the GPU limit alone picks the node. To pick a type, add a selector such as
# defaults.gpu.nodeSelector: {karpenter.k8s.aws/instance-gpu-name: l4}.
workers:
  pytorch: {gpu: {enabled: true}}
  tensorflow: {gpu: {enabled: true}}

defaults:
  external:
    # A network load balancer, from the AWS Load Balancer Controller.
    annotations:
      service.beta.kubernetes.io/aws-load-balancer-type: external
      service.beta.kubernetes.io/aws-load-balancer-nlb-target-type: ip
      service.beta.kubernetes.io/aws-load-balancer-scheme: internal
