{{- $values := .Values.learner }}
{{- if and (gt (int $values.hosts) 1) (not (include "millrace.storageIsShared" .)) }}
{{- fail "learner.hosts: every host writes checkpoints, so the storage must be ReadWriteMany; set storage.accessMode, or name such a claim" }}
{{- end }}
{{- $name := include "millrace.name" . }}
{{- $ranks := max 1 $values.gpus }}

{{- /* Hosts of different shapes or versions cannot meet, so a rolling update would never end.
Under a new name, all are replaced at once. */}}
{{- $set := printf "learner-%s" (list $values .Values.image .Chart.AppVersion | toJson | sha256sum | trunc 5) }}

{{- /* torchrun runs one host's ranks, and they meet at rank 0. Left to join the hosts itself, it
would outlive its ranks by minutes, and hold a restarted host to the last meeting's addresses. */}}
{{- $rank := printf "RANK=$((HOST_INDEX * %d + LOCAL_RANK)) WORLD_SIZE=%d" $ranks (mul $ranks $values.hosts) }}
{{- $meeting := printf "MILLRACE_RENDEZVOUS=tcp://%s-%s-0.%s-learner:29500 TORCHELASTIC_USE_AGENT_STORE=False" $name $set $name }}
{{- $command := list "python" "-m" "torch.distributed.run" "--standalone" (printf "--nproc-per-node=%d" $ranks)
  "--no-python" "sh" "-c" (printf "exec env %s %s millrace serve learner" $rank $meeting) }}

{{- $peers := dict "podSelector" (include "millrace.selector" (list . "learner") | fromYaml) }}
{{- include "millrace.service" (dict
  "root" . "component" "learner" "values" $values "command" $command
  "statefulSet" $set "replicas" $values.hosts
  "env" (dict
    "HOST_INDEX" (dict "fieldRef" (dict "fieldPath" "metadata.labels['apps.kubernetes.io/pod-index']"))
    "TORCH_ELASTIC_SHUTDOWN_TIMEOUT" $values.graceSeconds
    "MILLRACE_WEIGHTS_PORT" 50051)
  "storage" true "affinity" (include "millrace.besideStorage" (list . "api" "learner") | fromYamlArray)
  "ports" (dict "http" 8000 "weights" 50051)
  "callers" (list "rollout") "ingress" (list (dict "from" (list $peers)))
) }}
