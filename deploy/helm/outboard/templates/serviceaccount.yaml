{{- if .Values.store.workloadIdentity.enabled }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "outboard.fullname" . }}
  labels: {{- merge (include "outboard.labels" . | fromYaml) (include "outboard.identityLabels" . | fromYaml) | toYaml | nindent 4 }}
  {{- with .Values.store.workloadIdentity.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
# The cloud mounts a token of its own, and the workers never call Kubernetes.
automountServiceAccountToken: false
{{- end }}
