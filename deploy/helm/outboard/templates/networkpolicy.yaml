{{- if .Values.networkPolicy.enabled }}
{{- $policy := .Values.networkPolicy }}
{{- $egress := $policy.egress }}
{{- $dns := list (dict "protocol" "UDP" "port" 53) (dict "protocol" "TCP" "port" 53) }}
{{- with .Values.tracing.endpoint }}
{{- $egress = append $egress (dict "ports" (append $dns (dict "protocol" "TCP" "port" (include "outboard.port" . | int)))) }}
{{- end }}
{{- if .Values.store.url }}
{{- $egress = concat $egress (list (dict "ports" $dns)) (include "outboard.storeEgress" . | fromYamlArray) }}
{{- end }}
{{- range include "outboard.workers" . | fromYamlArray }}
{{- /* The replicas of a job, which share a store, meet on ports that the system chooses. */}}
{{- $members := and (eq .name "pytorch") (include "outboard.store" $) }}
{{- $ownPods := list (dict "podSelector" (dict "matchLabels" .selector)) }}
{{- $toMembers := ternary list (list (dict "to" $ownPods "ports" (list (dict "protocol" "TCP")))) (empty $members) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .fullname }}
  labels: {{- toYaml .labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- toYaml .selector | nindent 6 }}
  policyTypes: [Ingress, Egress]
  {{- /* A rule with an empty `from` admits everyone, so an empty list must make no rule. */}}
  {{- if or .external.enabled $policy.clients $policy.scrapers $members }}
  ingress:
    {{- if .external.enabled }}
    - ports: [{protocol: TCP, port: {{ .port }}}{{ if .external.http }}, {protocol: TCP, port: {{ .httpPort }}}{{ end }}]
    {{- end }}
    {{- if $policy.clients }}
    - ports: [{protocol: TCP, port: {{ .port }}}{{ if .http }}, {protocol: TCP, port: {{ .httpPort }}}{{ end }}]
      from: {{- toYaml $policy.clients | nindent 8 }}
    {{- end }}
    {{- with $policy.scrapers }}
    - ports: [{protocol: TCP, port: 7720}]
      from: {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if $members }}
    - ports: [{protocol: TCP}]
      from: {{- toYaml $ownPods | nindent 8 }}
    {{- end }}
  {{- end }}
  {{- with concat $egress $toMembers (ternary list (include "outboard.hubEgress" .hub | fromYamlArray) (empty .hub)) }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
