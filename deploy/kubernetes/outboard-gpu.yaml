# Written by 'make manifests' from the Helm chart. It needs a Secret:
#   kubectl create secret generic outboard-token --from-literal=token="$(openssl rand -hex 32)"
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outboard-caffe
  labels:
    app.kubernetes.io/component: caffe
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: caffe
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: 7704}, {protocol: TCP, port: 8704}]
      from:
        - podSelector: {}
    - ports: [{protocol: TCP, port: 7720}]
      from:
        - namespaceSelector: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outboard-pytorch
  labels:
    app.kubernetes.io/component: pytorch
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: pytorch
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: 7701}, {protocol: TCP, port: 8701}]
      from:
        - podSelector: {}
    - ports: [{protocol: TCP, port: 7720}]
      from:
        - namespaceSelector: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outboard-tensorflow
  labels:
    app.kubernetes.io/component: tensorflow
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: tensorflow
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: 7702}, {protocol: TCP, port: 8702}]
      from:
        - podSelector: {}
    - ports: [{protocol: TCP, port: 7720}]
      from:
        - namespaceSelector: {}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outboard-tflite
  labels:
    app.kubernetes.io/component: tflite
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/component: tflite
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{protocol: TCP, port: 7703}, {protocol: TCP, port: 8703}]
      from:
        - podSelector: {}
    - ports: [{protocol: TCP, port: 7720}]
      from:
        - namespaceSelector: {}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outboard-caffe
  labels:
    app.kubernetes.io/component: caffe
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: caffe
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outboard-pytorch
  labels:
    app.kubernetes.io/component: pytorch
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: pytorch
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outboard-tensorflow
  labels:
    app.kubernetes.io/component: tensorflow
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: tensorflow
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: outboard-tflite
  labels:
    app.kubernetes.io/component: tflite
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/component: tflite
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
---
# Where clients open leases.
apiVersion: v1
kind: Service
metadata:
  name: outboard-caffe
  labels:
    app.kubernetes.io/component: caffe
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    app.kubernetes.io/component: caffe
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7704, targetPort: grpc}
    - {name: http, port: 8704, targetPort: http}
---
# Gives each pod the name that its leases dial, which must last while it drains.
apiVersion: v1
kind: Service
metadata:
  name: outboard-caffe-pods
  labels:
    app.kubernetes.io/component: caffe
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: caffe
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7704, targetPort: grpc}
    - {name: http, port: 8704, targetPort: http}
    - {name: metrics, port: 7720, targetPort: metrics}
---
# Where clients open leases.
apiVersion: v1
kind: Service
metadata:
  name: outboard-pytorch
  labels:
    app.kubernetes.io/component: pytorch
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    app.kubernetes.io/component: pytorch
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7701, targetPort: grpc}
    - {name: http, port: 8701, targetPort: http}
---
# Gives each pod the name that its leases dial, which must last while it drains.
apiVersion: v1
kind: Service
metadata:
  name: outboard-pytorch-pods
  labels:
    app.kubernetes.io/component: pytorch
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: pytorch
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7701, targetPort: grpc}
    - {name: http, port: 8701, targetPort: http}
    - {name: metrics, port: 7720, targetPort: metrics}
---
# Where clients open leases.
apiVersion: v1
kind: Service
metadata:
  name: outboard-tensorflow
  labels:
    app.kubernetes.io/component: tensorflow
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    app.kubernetes.io/component: tensorflow
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7702, targetPort: grpc}
    - {name: http, port: 8702, targetPort: http}
---
# Gives each pod the name that its leases dial, which must last while it drains.
apiVersion: v1
kind: Service
metadata:
  name: outboard-tensorflow-pods
  labels:
    app.kubernetes.io/component: tensorflow
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: tensorflow
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7702, targetPort: grpc}
    - {name: http, port: 8702, targetPort: http}
    - {name: metrics, port: 7720, targetPort: metrics}
---
# Where clients open leases.
apiVersion: v1
kind: Service
metadata:
  name: outboard-tflite
  labels:
    app.kubernetes.io/component: tflite
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  selector:
    app.kubernetes.io/component: tflite
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7703, targetPort: grpc}
    - {name: http, port: 8703, targetPort: http}
---
# Gives each pod the name that its leases dial, which must last while it drains.
apiVersion: v1
kind: Service
metadata:
  name: outboard-tflite-pods
  labels:
    app.kubernetes.io/component: tflite
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/component: tflite
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
  ports:
    - {name: grpc, port: 7703, targetPort: grpc}
    - {name: http, port: 8703, targetPort: http}
    - {name: metrics, port: 7720, targetPort: metrics}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: outboard-caffe
  labels:
    app.kubernetes.io/component: caffe
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 1
  serviceName: outboard-caffe-pods
  # Replicas start in any order, so one that waits for a GPU need not hold up the next.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/component: caffe
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  template:
    metadata:
      labels:
        app.kubernetes.io/component: caffe
        app.kubernetes.io/instance: outboard
        app.kubernetes.io/name: outboard
        app.kubernetes.io/version: 0.1.0
    spec:
      automountServiceAccountToken: false
      # Those variables would be called OUTBOARD_*, like the worker's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: DoesNotExist
              - key: cloud.google.com/gke-accelerator
                operator: DoesNotExist
              - key: k8s.amazonaws.com/accelerator
                operator: DoesNotExist
              - key: karpenter.k8s.aws/instance-gpu-name
                operator: DoesNotExist
              - key: eks.amazonaws.com/instance-gpu-name
                operator: DoesNotExist
              - key: kubernetes.azure.com/accelerator
                operator: DoesNotExist
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: caffe
            app.kubernetes.io/instance: outboard
            app.kubernetes.io/name: outboard
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: worker
          image: "outboard-caffe:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --listen=0.0.0.0:7704
            - --http-listen=0.0.0.0:8704
            - --health-listen=0.0.0.0:7710
            - --metrics-listen=0.0.0.0:7720
            - --advertise=$(POD_NAME).outboard-caffe-pods.$(POD_NAMESPACE).svc.cluster.local:7704
            - --token-file=/etc/outboard/token/token
            - --drain-seconds=60
            - --connection-age=20
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: grpc, containerPort: 7704}
            - {name: http, containerPort: 8704}
            - {name: health, containerPort: 7710}
            - {name: metrics, containerPort: 7720}
          resources:
            limits:
              memory: 8Gi
            requests:
              cpu: 500m
              ephemeral-storage: 20Gi
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The probes have a port of their own, because Kubernetes cannot probe gRPC over TLS.
          startupProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7710}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart ends every lease.
          livenessProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # An idle worker exits at once, so first let the nodes stop routing to it.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: token, mountPath: /etc/outboard/token, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: "20Gi"}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: "256Mi"}
        - name: token
          secret: {secretName: "outboard-token"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: outboard-pytorch
  labels:
    app.kubernetes.io/component: pytorch
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 1
  serviceName: outboard-pytorch-pods
  # Replicas start in any order, so one that waits for a GPU need not hold up the next.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/component: pytorch
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  template:
    metadata:
      labels:
        app.kubernetes.io/component: pytorch
        app.kubernetes.io/instance: outboard
        app.kubernetes.io/name: outboard
        app.kubernetes.io/version: 0.1.0
    spec:
      automountServiceAccountToken: false
      # Those variables would be called OUTBOARD_*, like the worker's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: pytorch
            app.kubernetes.io/instance: outboard
            app.kubernetes.io/name: outboard
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: worker
          image: "outboard-pytorch:0.1.0-cuda"
          imagePullPolicy: IfNotPresent
          args:
            - --listen=0.0.0.0:7701
            - --http-listen=0.0.0.0:8701
            - --health-listen=0.0.0.0:7710
            - --metrics-listen=0.0.0.0:7720
            - --advertise=$(POD_NAME).outboard-pytorch-pods.$(POD_NAMESPACE).svc.cluster.local:7701
            - --token-file=/etc/outboard/token/token
            - --job-slots=2
            - --job-timeout=4
            - --job-host=$(POD_NAME).outboard-pytorch-pods.$(POD_NAMESPACE).svc.cluster.local
            - --drain-seconds=60
            - --connection-age=20
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: grpc, containerPort: 7701}
            - {name: http, containerPort: 8701}
            - {name: health, containerPort: 7710}
            - {name: metrics, containerPort: 7720}
          resources:
            limits:
              memory: 8Gi
              nvidia.com/gpu: 1
            requests:
              cpu: 500m
              ephemeral-storage: 20Gi
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The probes have a port of their own, because Kubernetes cannot probe gRPC over TLS.
          startupProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7710}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart ends every lease.
          livenessProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # An idle worker exits at once, so first let the nodes stop routing to it.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: token, mountPath: /etc/outboard/token, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: "20Gi"}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: "256Mi"}
        - name: token
          secret: {secretName: "outboard-token"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: outboard-tensorflow
  labels:
    app.kubernetes.io/component: tensorflow
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 1
  serviceName: outboard-tensorflow-pods
  # Replicas start in any order, so one that waits for a GPU need not hold up the next.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/component: tensorflow
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  template:
    metadata:
      labels:
        app.kubernetes.io/component: tensorflow
        app.kubernetes.io/instance: outboard
        app.kubernetes.io/name: outboard
        app.kubernetes.io/version: 0.1.0
    spec:
      automountServiceAccountToken: false
      # Those variables would be called OUTBOARD_*, like the worker's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      tolerations:
      - effect: NoSchedule
        key: nvidia.com/gpu
        operator: Exists
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: tensorflow
            app.kubernetes.io/instance: outboard
            app.kubernetes.io/name: outboard
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: worker
          image: "outboard-tensorflow:0.1.0-cuda"
          imagePullPolicy: IfNotPresent
          args:
            - --listen=0.0.0.0:7702
            - --http-listen=0.0.0.0:8702
            - --health-listen=0.0.0.0:7710
            - --metrics-listen=0.0.0.0:7720
            - --advertise=$(POD_NAME).outboard-tensorflow-pods.$(POD_NAMESPACE).svc.cluster.local:7702
            - --token-file=/etc/outboard/token/token
            - --drain-seconds=60
            - --connection-age=20
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: grpc, containerPort: 7702}
            - {name: http, containerPort: 8702}
            - {name: health, containerPort: 7710}
            - {name: metrics, containerPort: 7720}
          resources:
            limits:
              memory: 8Gi
              nvidia.com/gpu: 1
            requests:
              cpu: 500m
              ephemeral-storage: 20Gi
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The probes have a port of their own, because Kubernetes cannot probe gRPC over TLS.
          startupProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7710}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart ends every lease.
          livenessProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # An idle worker exits at once, so first let the nodes stop routing to it.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: token, mountPath: /etc/outboard/token, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: "20Gi"}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: "256Mi"}
        - name: token
          secret: {secretName: "outboard-token"}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: outboard-tflite
  labels:
    app.kubernetes.io/component: tflite
    app.kubernetes.io/instance: outboard
    app.kubernetes.io/name: outboard
    app.kubernetes.io/version: 0.1.0
spec:
  replicas: 1
  serviceName: outboard-tflite-pods
  # Replicas start in any order, so one that waits for a GPU need not hold up the next.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/component: tflite
      app.kubernetes.io/instance: outboard
      app.kubernetes.io/name: outboard
  template:
    metadata:
      labels:
        app.kubernetes.io/component: tflite
        app.kubernetes.io/instance: outboard
        app.kubernetes.io/name: outboard
        app.kubernetes.io/version: 0.1.0
    spec:
      automountServiceAccountToken: false
      # Those variables would be called OUTBOARD_*, like the worker's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75
      securityContext:
        runAsGroup: 65532
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile:
          type: RuntimeDefault
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: nvidia.com/gpu.present
                operator: DoesNotExist
              - key: cloud.google.com/gke-accelerator
                operator: DoesNotExist
              - key: k8s.amazonaws.com/accelerator
                operator: DoesNotExist
              - key: karpenter.k8s.aws/instance-gpu-name
                operator: DoesNotExist
              - key: eks.amazonaws.com/instance-gpu-name
                operator: DoesNotExist
              - key: kubernetes.azure.com/accelerator
                operator: DoesNotExist
      topologySpreadConstraints:
      - labelSelector:
          matchLabels:
            app.kubernetes.io/component: tflite
            app.kubernetes.io/instance: outboard
            app.kubernetes.io/name: outboard
        maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
      containers:
        - name: worker
          image: "outboard-tflite:0.1.0"
          imagePullPolicy: IfNotPresent
          args:
            - --listen=0.0.0.0:7703
            - --http-listen=0.0.0.0:8703
            - --health-listen=0.0.0.0:7710
            - --metrics-listen=0.0.0.0:7720
            - --advertise=$(POD_NAME).outboard-tflite-pods.$(POD_NAMESPACE).svc.cluster.local:7703
            - --token-file=/etc/outboard/token/token
            - --drain-seconds=60
            - --connection-age=20
            - --log-format=json
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
          ports:
            - {name: grpc, containerPort: 7703}
            - {name: http, containerPort: 8703}
            - {name: health, containerPort: 7710}
            - {name: metrics, containerPort: 7720}
          resources:
            limits:
              memory: 8Gi
            requests:
              cpu: 500m
              ephemeral-storage: 20Gi
              memory: 2Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The probes have a port of their own, because Kubernetes cannot probe gRPC over TLS.
          startupProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          readinessProbe:
            grpc: {port: 7710}
            periodSeconds: 5
            timeoutSeconds: 5
          # Patient, because a restart ends every lease.
          livenessProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # An idle worker exits at once, so first let the nodes stop routing to it.
            preStop:
              exec: {command: [sleep, "5"]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: token, mountPath: /etc/outboard/token, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: "20Gi"}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: "256Mi"}
        - name: token
          secret: {secretName: "outboard-token"}
