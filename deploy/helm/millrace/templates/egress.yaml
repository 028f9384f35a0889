{{- if and .Values.networkPolicy.enabled .Values.networkPolicy.egress -}}
{{- $own := include "millrace.selector" (list .) | fromYaml | toJson -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "millrace.metadata" (list . "egress") | nindent 2 }}
spec:
  podSelector: {{ $own }}
  policyTypes: [Egress]
  egress:
    - to: [{podSelector: {{ $own }}}]
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    {{- toYaml .Values.networkPolicy.egress | nindent 4 }}
{{- end }}
