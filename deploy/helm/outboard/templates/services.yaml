{{- range $worker := include "outboard.workers" . | fromYamlArray }}
---
# Where clients open leases.
apiVersion: v1
kind: Service
metadata:
  name: {{ .fullname }}
  labels: {{- toYaml .labels | nindent 4 }}
spec:
  selector: {{- toYaml .selector | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .port }}, targetPort: grpc}
    {{- if .http }}
    - {name: http, port: {{ .httpPort }}, targetPort: http}
    {{- end }}
---
# Gives each pod the name that its leases dial, which must last while it drains.
apiVersion: v1
kind: Service
metadata:
  name: {{ .fullname }}-pods
  labels: {{- toYaml .labels | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- toYaml .selector | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .port }}, targetPort: grpc}
    {{- if .http }}
    - {name: http, port: {{ .httpPort }}, targetPort: http}
    {{- end }}
    - {name: metrics, port: 7720, targetPort: metrics}
{{- if or .models.volume (include "outboard.store" $) }}
---
# Resolves to the ready pods, for clients that balance each call to a published model.
apiVersion: v1
kind: Service
metadata:
  name: {{ .fullname }}-models
  labels: {{- toYaml .labels | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- toYaml .selector | nindent 4 }}
  ports:
    - {name: grpc, port: {{ .port }}, targetPort: grpc}
    {{- if .http }}
    - {name: http, port: {{ .httpPort }}, targetPort: http}
    {{- end }}
{{- end }}
{{- end }}
