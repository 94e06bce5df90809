{{/* The store, which every replica of every worker shares. Each takes the root context. */}}

{{/* The value of --store. Empty: each pod has a temporary one. */}}
{{- define "outboard.store" -}}
{{- .Values.store.url | default (ternary "" "/var/lib/outboard" (empty .Values.store.volume)) -}}
{{- end -}}

{{- define "outboard.checkStore" -}}
{{- with .Values.store -}}
  {{- $identity := .workloadIdentity -}}
  {{- if and .url .volume -}}
    {{- fail "set store.url or store.volume, not both" -}}
  {{- end -}}
  {{- if and (not .url) (or .secretName .env .peers $identity.enabled) -}}
    {{- fail "store.secretName, env, peers and workloadIdentity are for a bucket, and need store.url" -}}
  {{- end -}}
  {{- if and .subPath (not .volume) -}}
    {{- fail "store.subPath needs store.volume" -}}
  {{- end -}}
  {{- if and (or $identity.annotations $identity.labels) (not $identity.enabled) -}}
    {{- fail "annotations and labels for workload identity need store.workloadIdentity.enabled" -}}
  {{- end -}}
  {{- if and .url (not .secretName) (not $identity.enabled) -}}
    {{- fail "store.url needs credentials; set store.secretName, or store.workloadIdentity.enabled" -}}
  {{- end -}}
  {{- range keys (pick .volume "emptyDir" "ephemeral" "configMap" "secret" "projected" "downwardAPI" "image") -}}
    {{- fail (printf "store.volume must be writable, shared and outlive its pods, which %s is not; use a ReadWriteMany claim" .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* AKS gives its token only to pods that have this label. */}}
{{- define "outboard.identityLabels" -}}
{{- with .Values.store -}}
  {{- $azure := and .workloadIdentity.enabled (hasPrefix "az:" .url) -}}
  {{- merge dict .workloadIdentity.labels (ternary (dict "azure.workload.identity/use" "true") dict $azure) | toYaml -}}
{{- end -}}
{{- end -}}

{{/* The network policy's rules for a bucket, as a YAML list. */}}
{{- define "outboard.storeEgress" -}}
{{- $store := .Values.store -}}
{{- $identity := $store.workloadIdentity.enabled -}}
{{- $ports := list -}}
{{- range $name, $value := $store.env -}}
  {{- if regexMatch "^https?://" $value -}}
    {{- $ports = append $ports (include "outboard.port" $value) -}}
  {{- end -}}
{{- end -}}
{{- /* The cloud's own endpoints, and the service that exchanges a pod's token for credentials. */ -}}
{{- if or $identity (not $ports) -}}
  {{- $ports = append $ports "443" -}}
{{- end }}
- ports:
    {{- range uniq $ports }}
    - {protocol: TCP, port: {{ . }}}
    {{- end }}
  {{- with $store.peers }}
  to: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- if and $identity (hasPrefix "gs:" $store.url) }}
{{- /* GKE's metadata server: with Dataplane V2, and without. */}}
- to: [{ipBlock: {cidr: 169.254.169.254/32}}]
  ports: [{protocol: TCP, port: 80}]
- to: [{ipBlock: {cidr: 169.254.169.252/32}}]
  ports: [{protocol: TCP, port: 988}]
{{- else if and $identity (hasPrefix "s3:" $store.url) (not (hasKey $store.workloadIdentity.annotations "eks.amazonaws.com/role-arn")) }}
{{- /* The agent of EKS Pod Identity. */}}
- to: [{ipBlock: {cidr: 169.254.170.23/32}}]
  ports: [{protocol: TCP, port: 80}]
{{- end }}
{{- end -}}
