{{- if not .Values.auth.secretName }}
{{- $name := include "outboard.tokenSecret" . }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "outboard.labels" . | nindent 4 }}
data:
  token: {{ lookup "v1" "Secret" .Release.Namespace $name | dig "data" "token" (randAlphaNum 43 | b64enc) | quote }}
{{- end }}
