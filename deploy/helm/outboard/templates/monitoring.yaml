{{- if .Values.serviceMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ include "outboard.fullname" . }}
  labels: {{- merge (include "outboard.labels" . | fromYaml) .Values.serviceMonitor.labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "outboard.selector" . | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ .Values.serviceMonitor.interval }}
{{- end }}
{{- if .Values.alerts.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "outboard.fullname" . }}
  labels: {{- merge (include "outboard.labels" . | fromYaml) .Values.alerts.labels | toYaml | nindent 4 }}
spec: {{- .Files.Get "alerts.yaml" | fromYaml | toYaml | nindent 2 }}
{{- end }}
{{- if .Values.dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "outboard.fullname" . }}-dashboard
  labels: {{- merge (include "outboard.labels" . | fromYaml) .Values.dashboard.labels | toYaml | nindent 4 }}
data:
  outboard.json: {{ .Files.Get "dashboard.json" | toJson }}
{{- end }}
