{{/* What every pod has: the `restricted` Pod Security level, and nothing of the cluster's. */}}
{{- define "millrace.podDefaults" -}}
automountServiceAccountToken: false
enableServiceLinks: false # they would set variables such as MILLRACE_API_PORT and VLLM_PORT
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "millrace.containerDefaults" -}}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext:
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
{{- end }}

{{/* The pod of a "millrace.service". */}}
{{- define "millrace.pod" -}}
{{- $root := .root -}}
{{- $gpus := int .values.gpus -}}
{{- $secrets := dig "secrets" (list "worker_secret" "redis_password") . -}}
{{- $context := set (omit . "secrets") "secrets" $secrets -}}
{{- $mounts := include "millrace.mounts" $context | fromYaml -}}
{{- $resources := deepCopy (.values.resources | default dict) -}}
{{- if $gpus }}{{ $_ := merge $resources (dict "limits" (dict $root.Values.gpuResource $gpus)) }}{{ end -}}
{{- $defaults := include "millrace.podDefaults" $root | fromYaml -}}
{{- with .values.seccompProfile }}{{ $_ := set $defaults.securityContext "seccompProfile" . }}{{ end -}}
{{ toYaml $defaults }}
shareProcessNamespace: true # so that a real init reaps what users' code leaves behind
terminationGracePeriodSeconds: {{ .values.graceSeconds | default 30 | int }}
{{- include "millrace.placement" . }}
containers:
  - name: {{ .component }}
    image: {{ .values.image | default (include "millrace.image" (list $root (.target | default (ternary "gpu" "cpu" (gt $gpus 0))))) | quote }}
    {{- include "millrace.containerDefaults" $root | nindent 4 }}
    command: {{ .command | default (list "millrace" "serve" .component) | toJson }}
    env:
      {{- include "millrace.env" $context | nindent 6 }}
    {{- range $prefix, $secret := .envSecrets }}{{ if $secret }}
    envFrom: [{prefix: {{ $prefix }}, secretRef: {name: {{ quote $secret }}}}]
    {{- end }}{{ end }}
    ports:
      {{- range $name, $number := .ports }}
      - {name: {{ $name }}, containerPort: {{ $number }}}
      {{- end }}
    {{- $alive := dict "httpGet" (dict "path" "/healthz" "port" "http") }}
    {{- $ready := dict "httpGet" (dict "path" "/readyz" "port" "http") }}
    {{- if .bare }}
    {{- $alive = dict "tcpSocket" (dict "port" (keys .ports | first)) }}
    {{- $ready = deepCopy $alive }}
    {{- end }}
    # Half an hour, since a learner answers only once all its hosts have pulled the image.
    startupProbe: {{ merge (dict "periodSeconds" 5 "timeoutSeconds" 5 "failureThreshold" 360) $alive | toJson }}
    livenessProbe: {{ merge (dict "periodSeconds" 30 "timeoutSeconds" 20 "failureThreshold" 10) $alive | toJson }}
    readinessProbe: {{ merge (dict "periodSeconds" 10 "timeoutSeconds" 10) $ready | toJson }}
    resources: {{ toJson $resources }}
    volumeMounts:
      {{- range $name, $mount := $mounts }}
      - {name: {{ $name }}, mountPath: {{ $mount.path }}, readOnly: {{ $mount.readOnly | default false }}}
      {{- end }}
      {{- range .values.volumeMounts }}
      - {{ toJson . }}
      {{- end }}
volumes:
  {{- range $name, $mount := $mounts }}
  - {{ set $mount.source "name" $name | toJson }}
  {{- end }}
  {{- range .values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "millrace.placement" -}}
{{- $affinity := deepCopy (.values.affinity | default dict) -}}
{{- with .affinity }}
{{- $key := "requiredDuringSchedulingIgnoredDuringExecution" }}
{{- $pods := $affinity.podAffinity | default dict }}
{{- $_ := set $affinity "podAffinity" (set $pods $key (concat (get $pods $key | default list) .)) }}
{{- end }}
{{- $tolerations := .values.tolerations | default list }}
{{- if .values.gpus }}
{{- $tolerations = append $tolerations (include "millrace.gpuToleration" .root | fromYaml) }}
{{- end }}
{{- $placement := merge (dict "affinity" $affinity "tolerations" $tolerations) (pick .values "nodeSelector" "priorityClassName" "runtimeClassName") }}
{{- range $key, $value := $placement }}{{ if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}{{ end }}
{{- end }}

{{- define "millrace.gpuToleration" -}}
{key: {{ quote .Values.gpuResource }}, operator: Exists, effect: NoSchedule}
{{- end }}

{{/* (list ROOT COMPONENT...). Asks for the node of these, if only one can mount the storage. */}}
{{- define "millrace.besideStorage" -}}
{{- if not (include "millrace.storageIsShared" (first .)) -}}
- topologyKey: kubernetes.io/hostname
  labelSelector: {{ include "millrace.selector" . | fromYaml | toJson }}
{{- end -}}
{{- end }}
