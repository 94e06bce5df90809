{{- range include "outboard.workers" . | fromYamlArray }}
{{- if .autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ .fullname }}
  labels: {{- toYaml .labels | nindent 4 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: {{ .fullname }}}
  {{- omit .autoscaling "enabled" | toYaml | nindent 2 }}
{{- end }}
{{- end }}
