{{- range $worker := include "outboard.workers" . | fromYamlArray }}
{{- if .external.enabled }}
{{- /* The first is for all the replicas. With a domain, one follows for each that may exist. */}}
{{- $pods := list "" }}
{{- if .external.domain }}
{{- range ternary .autoscaling.maxReplicas .replicas .autoscaling.enabled | int | until }}
{{- $pods = append $pods (printf "%s-%d" $worker.fullname .) }}
{{- end }}
{{- end }}
{{- range $pod := $pods }}
{{- $name := $pod | default $worker.fullname }}
{{- $annotations := deepCopy $worker.external.annotations }}
{{- with $worker.external.domain }}
{{- $_ := set $annotations "external-dns.alpha.kubernetes.io/hostname" (printf "%s.%s" $name .) }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-external
  labels: {{- toYaml $worker.labels | nindent 4 }}
  {{- with $annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ $worker.external.type }}
  {{- if $worker.external.sourceRanges }}
  loadBalancerSourceRanges: {{- toYaml $worker.external.sourceRanges | nindent 4 }}
  {{- end }}
  {{- if $pod }}
  publishNotReadyAddresses: true
  {{- end }}
  selector:
    {{- toYaml $worker.selector | nindent 4 }}
    {{- with $pod }}
    statefulset.kubernetes.io/pod-name: {{ . }}
    {{- end }}
  ports:
    - {name: grpc, port: {{ $worker.port }}, targetPort: grpc}
    {{- if and $worker.external.http (not $pod) }}
    - {name: http, port: {{ $worker.httpPort }}, targetPort: http}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
