{{/* The Hugging Face Hub, which only the PyTorch worker reaches. */}}

{{- define "outboard.checkHub" -}}
{{- with .Values.hub -}}
  {{- if and (not .enabled) (or .secretName .endpoint .peers .cacheVolume) -}}
    {{- fail "hub.secretName, endpoint, peers and cacheVolume need hub.enabled" -}}
  {{- end -}}
  {{- range keys (pick .cacheVolume "configMap" "secret" "projected" "downwardAPI" "image") -}}
    {{- fail (printf "hub.cacheVolume must be writable, which %s is not" .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* These two take the values under `hub`. The token is no file, which a model could read. */}}
{{- define "outboard.hubEnv" -}}
- {name: HF_HOME, value: {{ ternary "/tmp/huggingface" "/var/cache/huggingface" (empty .cacheVolume) }}}
{{- with .endpoint }}
- {name: HF_ENDPOINT, value: {{ quote . }}}
{{- end }}
{{- with .secretName }}
- name: HF_TOKEN
  valueFrom: {secretKeyRef: {name: {{ quote . }}, key: token}}
{{- end }}
{{- end -}}

{{- define "outboard.hubEgress" -}}
- ports: [{protocol: UDP, port: 53}, {protocol: TCP, port: 53}]
- ports: [{protocol: TCP, port: {{ include "outboard.port" (.endpoint | default "https://huggingface.co") }}}]
  {{- with .peers }}
  to: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}
