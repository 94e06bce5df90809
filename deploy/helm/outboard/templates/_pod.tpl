{{/* The parts of a worker's pod. Each takes a list: the root context, and the worker. */}}

{{- define "outboard.image" -}}
{{- $root := first . -}}
{{- with last . -}}
  {{- $variant := ternary "-cuda" "" (and .gpu.enabled (has .name (list "pytorch" "tensorflow"))) -}}
  {{- $image := printf "outboard-%s:%s%s" .name (.image.tag | default $root.Chart.AppVersion) $variant -}}
  {{- .image.reference | default (list (trimSuffix "/" .image.registry) $image | compact | join "/") -}}
{{- end -}}
{{- end -}}

{{- define "outboard.args" -}}
{{- $values := (first .).Values -}}
{{- $worker := last . -}}
- --listen=0.0.0.0:{{ $worker.port }}
{{- if $worker.http }}
- --http-listen=0.0.0.0:{{ $worker.httpPort }}
{{- end }}
- --health-listen=0.0.0.0:7710
- --metrics-listen=0.0.0.0:7720
{{- if and $worker.external.enabled $worker.external.domain }}
- --advertise=$(POD_NAME).{{ $worker.external.domain }}:{{ $worker.port }}
{{- else if and $worker.advertise (not $worker.external.enabled) }}
- --advertise=$(POD_NAME).{{ $worker.fullname }}-pods.$(POD_NAMESPACE).svc.{{ $values.clusterDomain }}:{{ $worker.port }}
{{- end }}
- --token-file=/etc/outboard/token/token
{{- if $values.tls.secretName }}
- --tls-cert=/etc/outboard/tls/tls.crt
- --tls-key=/etc/outboard/tls/tls.key
{{- end }}
{{- if $values.tls.requireClientCertificate }}
- --tls-client-ca=/etc/outboard/tls/ca.crt
{{- end }}
{{- if $worker.models.volume }}
- --models=/models
{{- end }}
{{- with include "outboard.store" (first .) }}
- {{ printf "--store=%s" . | quote }}
{{- end }}
{{- if eq $worker.name "pytorch" }}
- --job-slots={{ int $values.jobs.slots }}
- --job-timeout={{ $values.jobs.timeoutSeconds }}
{{- /* What is advertised may be a load balancer. This name is in the pod's own /etc/hosts. */}}
- --job-host=$(POD_NAME).{{ $worker.fullname }}-pods.$(POD_NAMESPACE).svc.{{ $values.clusterDomain }}
{{- end }}
{{- if $worker.hub }}
- --hub
{{- end }}
{{- if $values.auth.inferenceSecretName }}
- --inference-token-file=/etc/outboard/inference-token/token
{{- end }}
{{- if $values.auth.tokensSecretName }}
- --tokens=/etc/outboard/tokens/tokens.toml
{{- end }}
{{- if $worker.leaseMemoryPercent }}
{{- $limit := dig "limits" "memory" "" $worker.resources | required "leaseMemoryPercent needs resources.limits.memory" }}
- --max-physical-bytes={{ div (mul (include "outboard.bytes" $limit) $worker.leaseMemoryPercent) 100 }}
{{- end }}
- --drain-seconds={{ int $worker.drainSeconds }}
{{- /* Every client then dials again, and so leaves, while a draining pod can still answer it. */}}
- --connection-age={{ div $worker.drainSeconds 3 | max 5 | min 60 }}
- --log-format={{ $values.logFormat }}
{{- with $worker.flags }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "outboard.env" -}}
{{- $values := (first .).Values -}}
{{- $worker := last . -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: POD_NAMESPACE
  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
{{- $own := list }}
{{- range $worker.env }}{{ $own = append $own .name }}{{ end }}
{{- if dig "limits" "cpu" "" $worker.resources }}
{{- /* A framework would start a thread for each of the node's cores, and be throttled. */}}
{{- range list "OMP_NUM_THREADS" "TF_NUM_INTRAOP_THREADS" }}
{{- if not (has . $own) }}
- name: {{ . }}
  valueFrom: {resourceFieldRef: {resource: limits.cpu, divisor: "1"}}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $value := $values.store.env }}
{{- if not (has $name $own) }}
- name: {{ quote $name }}
  value: {{ quote $value }}
{{- end }}
{{- end }}
{{- with $worker.hub }}
{{- range include "outboard.hubEnv" . | fromYamlArray }}
{{- if not (has .name $own) }}
{{ list . | toYaml }}
{{- end }}
{{- end }}
{{- end }}
{{- with $values.tracing.endpoint }}
- name: OTEL_EXPORTER_OTLP_ENDPOINT
  value: {{ quote . }}
{{- end }}
{{- with $worker.env }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{- define "outboard.resources" -}}
{{- $worker := last . -}}
{{- $gpu := ternary (dict "limits" (dict $worker.gpu.resource $worker.gpu.count)) dict $worker.gpu.enabled -}}
{{- $resources := mergeOverwrite (deepCopy $worker.resources) $gpu -}}
{{- /* A limit alone stands for the request too. */ -}}
{{- if not (or (dig "requests" "ephemeral-storage" "" $resources) (dig "limits" "ephemeral-storage" "" $resources)) -}}
  {{- $_ := mergeOverwrite $resources (dict "requests" (dict "ephemeral-storage" $worker.scratchSize)) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end -}}

{{/* A new volume belongs to root, so it is given to the pod's group. */}}
{{- define "outboard.podSecurityContext" -}}
{{- $context := deepCopy (last .).podSecurityContext -}}
{{- $written := or (first .).Values.store.volume (last .).hub.cacheVolume -}}
{{- if and (or $written (last .).models.volume) $context.runAsGroup (not (hasKey $context "fsGroup")) -}}
  {{- /* Others add files to a models volume. A store has too many to visit at each start. */ -}}
  {{- $_ := merge $context (dict "fsGroup" $context.runAsGroup "fsGroupChangePolicy" (ternary "Always" "OnRootMismatch" (empty $written))) -}}
{{- end -}}
{{- toYaml $context -}}
{{- end -}}

{{/* The Secrets to mount, by their folder in /etc/outboard. With a subPath, no change would arrive. */}}
{{- define "outboard.secrets" -}}
{{- $root := first . -}}
token: {{ include "outboard.tokenSecret" $root | quote }}
{{- with $root.Values.auth.inferenceSecretName }}
inference-token: {{ quote . }}
{{- end }}
{{- with $root.Values.auth.tokensSecretName }}
tokens: {{ quote . }}
{{- end }}
{{- with $root.Values.tls.secretName }}
tls: {{ quote . }}
{{- end }}
{{- end -}}

{{/* Every field of the pod that decides its node. */}}
{{- define "outboard.placement" -}}
{{- $gpuLabels := (first .).Values.gpuNodeLabels -}}
{{- $worker := last . -}}
{{- $pod := pick $worker "affinity" "nodeSelector" "priorityClassName" "tolerations" "topologySpreadConstraints" | deepCopy -}}

{{- if $worker.gpu.enabled -}}
  {{- $_ := mergeOverwrite $pod (pick $worker.gpu "nodeSelector" "runtimeClassName" | deepCopy) -}}
  {{- $_ = set $pod "tolerations" (concat $worker.tolerations $worker.gpu.tolerations) -}}
{{- else if $gpuLabels -}}
  {{- /* A node need meet only one term, so each of the user's terms gets the condition. */ -}}
  {{- $required := "requiredDuringSchedulingIgnoredDuringExecution" -}}
  {{- $terms := dig "nodeAffinity" $required "nodeSelectorTerms" list $pod.affinity | default (list dict) -}}
  {{- range $term := $terms -}}
    {{- range $gpuLabels -}}
      {{- $_ := set $term "matchExpressions" (append ($term.matchExpressions | default list) (dict "key" . "operator" "DoesNotExist")) -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := mergeOverwrite $pod.affinity (dict "nodeAffinity" (dict $required (dict "nodeSelectorTerms" $terms))) -}}
{{- end -}}

{{- if not $pod.topologySpreadConstraints -}}
  {{- $spread := dict "maxSkew" 1 "topologyKey" "kubernetes.io/hostname" "whenUnsatisfiable" "ScheduleAnyway" "labelSelector" (dict "matchLabels" $worker.selector) -}}
  {{- $_ := set $pod "topologySpreadConstraints" (list $spread) -}}
{{- end -}}

{{- range $field, $value := $pod -}}
  {{- if not $value }}{{ $_ := unset $pod $field }}{{ end -}}
{{- end -}}
{{- toYaml $pod -}}
{{- end -}}
