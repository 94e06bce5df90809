{{- $store := .Values.store }}
{{- $account := ternary (include "outboard.fullname" .) "" $store.workloadIdentity.enabled }}
{{- range $worker := include "outboard.workers" . | fromYamlArray }}
{{- $context := list $ $worker }}
{{- $secrets := include "outboard.secrets" $context | fromYaml }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ .fullname }}
  labels: {{- toYaml .labels | nindent 4 }}
spec:
  {{- if not .autoscaling.enabled }}
  replicas: {{ .replicas }}
  {{- end }}
  serviceName: {{ .fullname }}-pods
  # Replicas start in any order, so one that waits for a GPU need not hold up the next.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- toYaml .selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge dict .labels .podLabels (include "outboard.identityLabels" $ | fromYaml) | toYaml | nindent 8 }}
      {{- with .podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- with .serviceAccountName | default $account }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      automountServiceAccountToken: false
      # Those variables would be called OUTBOARD_*, like the worker's settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ add .drainSeconds 15 }}
      securityContext: {{- include "outboard.podSecurityContext" $context | nindent 8 }}
      {{- with .image.pullSecrets }}
      imagePullSecrets:
        {{- range . }}
        - name: {{ quote . }}
        {{- end }}
      {{- end }}
      {{- include "outboard.placement" $context | nindent 6 }}
      containers:
        - name: worker
          image: {{ include "outboard.image" $context | quote }}
          imagePullPolicy: {{ .image.pullPolicy }}
          args: {{- include "outboard.args" $context | nindent 12 }}
          env: {{- include "outboard.env" $context | nindent 12 }}
          {{- with $store.secretName }}
          envFrom:
            - secretRef: {name: {{ quote . }}}
          {{- end }}
          ports:
            - {name: grpc, containerPort: {{ .port }}}
            {{- if .http }}
            - {name: http, containerPort: {{ .httpPort }}}
            {{- end }}
            - {name: health, containerPort: 7710}
            - {name: metrics, containerPort: 7720}
          resources: {{- include "outboard.resources" $context | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          # The probes have a port of their own, because Kubernetes cannot probe gRPC over TLS.
          startupProbe:
            grpc: {port: 7710, service: liveness}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: {{ div (add1 .startupSeconds) 2 }}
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
            {{- range $folder, $_ := $secrets }}
            - {name: {{ $folder }}, mountPath: /etc/outboard/{{ $folder }}, readOnly: true}
            {{- end }}
            {{- if .models.volume }}
            - name: models
              mountPath: /models
              readOnly: true
              {{- with .models.subPath }}
              subPath: {{ quote . }}
              {{- end }}
            {{- end }}
            {{- if .hub.cacheVolume }}
            - {name: hub-cache, mountPath: /var/cache/huggingface}
            {{- end }}
            {{- if $store.volume }}
            - name: store
              mountPath: {{ include "outboard.store" $ }}
              {{- with $store.subPath }}
              subPath: {{ quote . }}
              {{- end }}
            {{- end }}
      volumes:
        - name: scratch
          emptyDir: {sizeLimit: {{ quote .scratchSize }}}
        - name: shared-memory
          emptyDir: {medium: Memory, sizeLimit: {{ quote .sharedMemorySize }}}
        {{- range $folder, $secret := $secrets }}
        - name: {{ $folder }}
          secret: {secretName: {{ quote $secret }}}
        {{- end }}
        {{- with .hub.cacheVolume }}
        - name: hub-cache
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with $store.volume }}
        - name: store
          {{- toYaml . | nindent 10 }}
        {{- end }}
        {{- with .models.volume }}
        - name: models
          {{- toYaml . | nindent 10 }}
        {{- end }}
{{- end }}
