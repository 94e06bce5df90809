{{/* At most 36 characters, so that the longest name made from it is still a valid label. */}}
{{- define "outboard.fullname" -}}
{{- $name := ternary .Release.Name (printf "%s-outboard" .Release.Name) (contains "outboard" .Release.Name) -}}
{{- $name = .Values.fullnameOverride | default $name | replace "." "-" -}}
{{- if gt (len $name) 36 -}}
{{- $name = printf "%s-%s" (trunc 29 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{- define "outboard.tokenSecret" -}}
{{- .Values.auth.secretName | default (printf "%s-token" (include "outboard.fullname" .)) -}}
{{- end -}}

{{- define "outboard.selector" -}}
app.kubernetes.io/name: outboard
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "outboard.labels" -}}
{{ include "outboard.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/*
The enabled workers, as a YAML list: each one's values over the defaults, with its name, fullname,
port, httpPort, labels and selector, and `hub` if it reaches that.
*/}}
{{- define "outboard.workers" -}}
{{- include "outboard.checkStore" . -}}
{{- include "outboard.checkHub" . -}}
{{- $workers := list -}}
{{- range $name, $port := dict "pytorch" 7701 "tensorflow" 7702 "tflite" 7703 "caffe" 7704 -}}
  {{- $worker := mergeOverwrite (deepCopy $.Values.defaults) (get $.Values.workers $name | default dict | deepCopy) -}}
  {{- $component := dict "app.kubernetes.io/component" $name -}}
  {{- $_ := set $worker "name" $name -}}
  {{- $_ = set $worker "port" $port -}}
  {{- $_ = set $worker "httpPort" (add $port 1000) -}}
  {{- $_ = set $worker "hub" (ternary $.Values.hub dict (and $.Values.hub.enabled (eq $name "pytorch"))) -}}
  {{- $_ = set $worker "fullname" (printf "%s-%s" (include "outboard.fullname" $) $name) -}}
  {{- $_ = set $worker "labels" (merge (include "outboard.labels" $ | fromYaml) $component) -}}
  {{- $_ = set $worker "selector" (merge (include "outboard.selector" $ | fromYaml) $component) -}}
  {{- if $worker.enabled -}}
    {{- include "outboard.check" (list $ $worker) -}}
    {{- $workers = append $workers $worker -}}
  {{- end -}}
{{- end -}}
{{- toYaml $workers -}}
{{- end -}}

{{/* Mistakes that the schema cannot see, because they span several values. */}}
{{- define "outboard.check" -}}
{{- $tls := (first .).Values.tls -}}
{{- with last . -}}
  {{- if and $tls.requireClientCertificate (not $tls.secretName) -}}
    {{- fail "tls.requireClientCertificate needs tls.secretName" -}}
  {{- end -}}
  {{- if and .external.enabled (not $tls.secretName) (not .external.allowPlaintext) -}}
    {{- fail (printf "%s would be open to other networks without TLS; set tls.secretName, or external.allowPlaintext" .name) -}}
  {{- end -}}
  {{- if and .external.enabled .external.domain (or (ne .external.type "LoadBalancer") (not .advertise)) -}}
    {{- fail (printf "%s: external.domain needs external.type LoadBalancer, and advertise" .name) -}}
  {{- end -}}
  {{- if and .external.enabled .external.sourceRanges (ne .external.type "LoadBalancer") -}}
    {{- fail (printf "%s: external.sourceRanges needs external.type LoadBalancer, or it would admit anyone" .name) -}}
  {{- end -}}
  {{- if and .external.http (not .http) -}}
    {{- fail (printf "%s: external.http needs http" .name) -}}
  {{- end -}}
  {{- if and .autoscaling.enabled (gt (int .autoscaling.minReplicas) (int .autoscaling.maxReplicas)) -}}
    {{- fail (printf "%s: autoscaling.minReplicas is above maxReplicas" .name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The port that an HTTP URL leads to. */}}
{{- define "outboard.port" -}}
{{- (urlParse .).host | regexFind ":[0-9]+$" | trimPrefix ":" | default (ternary 443 80 (hasPrefix "https:" .)) -}}
{{- end -}}

{{/* A quantity of memory, such as 1.5Gi, in bytes. */}}
{{- define "outboard.bytes" -}}
{{- $units := dict "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 -}}
{{- $unit := regexFind "[kKMGT]i?$" (toString .) -}}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit | default 1) | int64 -}}
{{- end -}}
