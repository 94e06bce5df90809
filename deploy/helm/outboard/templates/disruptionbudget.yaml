{{- range include "outboard.workers" . | fromYamlArray }}
{{- if .disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ .fullname }}
  labels: {{- toYaml .labels | nindent 4 }}
spec:
  maxUnavailable: {{ .disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- toYaml .selector | nindent 6 }}
{{- end }}
{{- end }}
