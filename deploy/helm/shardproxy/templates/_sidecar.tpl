{{/*
shardproxy.sidecar is an item for a pod's initContainers. Put it first, so that the other init containers can use it.
All settings are variables, so the pod needs no volume, and a changed value rolls the pods.
*/}}
{{- define "shardproxy.sidecar" -}}
{{- $values := .Values.shardproxy -}}
{{- $secret := required "set shardproxy.secret to the Secret with the broker's account, such as NAME-default-user" $values.secret -}}
{{- range $key, $value := dict "admin" "adminPort" "policies" "policies" "broker_user" "secret" "broker_password" "secret" -}}
{{- if hasKey $values.settings $key }}{{ fail (printf "set shardproxy.%s in place of shardproxy.settings.%s" $value $key) }}{{ end -}}
{{- end -}}
- name: shardproxy
  image: {{ required "set shardproxy.image; none is published" $values.image | quote }}
  restartPolicy: Always
  args: [run]
  env:
    {{- /* The account stays out of the URL, where a password would have to be percent-encoded. */}}
    - {name: SHARDPROXY_BROKER_USER, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: username}}}
    - {name: SHARDPROXY_BROKER_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: password}}}
    {{- if not $values.settings.broker }}
    - {name: RABBITMQ_HOST, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: host}}}
    - {name: RABBITMQ_PORT, valueFrom: {secretKeyRef: {name: {{ quote $secret }}, key: port}}}
    - name: SHARDPROXY_BROKER
      value: "{{ ternary "amqps" "amqp" $values.tls }}://$(RABBITMQ_HOST):$(RABBITMQ_PORT)/{{ urlquery $values.vhost | replace "+" "%20" }}"
    {{- end }}
    - {name: SHARDPROXY_ADMIN, value: ":{{ $values.adminPort }}"}
    {{- with $values.policies }}
    - {name: SHARDPROXY_POLICIES, value: {{ toRawJson . | include "shardproxy.variable" }}}
    {{- end }}
    {{- range $key, $value := $values.settings }}
    - {name: SHARDPROXY_{{ upper $key | replace "-" "_" }}, value: {{ include "shardproxy.variable" $value }}}
    {{- end }}
    - {name: GOMEMLIMIT, value: {{ quote $values.goMemLimit }}}
    {{- with $values.env }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  ports:
    - {name: shard-admin, containerPort: {{ $values.adminPort }}}
  {{- /* The app starts only once this has passed. */}}
  startupProbe:
    httpGet: {path: /readyz, port: {{ $values.adminPort }}}
    periodSeconds: 1
    timeoutSeconds: 3
    failureThreshold: 300
  livenessProbe:
    httpGet: {path: /healthz, port: {{ $values.adminPort }}}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 3
    {{- /* A stuck sidecar cannot stop in order, so it is not given the pod's whole grace period. */}}
    terminationGracePeriodSeconds: 10
  {{- if $values.readiness }}
  readinessProbe:
    httpGet: {path: /readyz, port: {{ $values.adminPort }}}
    periodSeconds: 5
    timeoutSeconds: 3
  {{- end }}
  resources: {{ toJson $values.resources }}
  securityContext: {{ toJson $values.securityContext }}
  {{- with $values.volumeMounts }}
  volumeMounts: {{ toJson . }}
  {{- end }}
{{- end -}}

{{/*
shardproxy.variable quotes a setting as the value of a variable. JSON keeps Helm from writing a large number as 1e+06.
The kubelet would expand $(NAME) and halve $$, and patterns have dollar signs, so each is doubled.
*/}}
{{- define "shardproxy.variable" -}}
{{- $text := ternary . (toRawJson .) (kindIs "string" .) -}}
{{- if kindIs "slice" . }}{{ $text = join "," . }}{{ else if kindIs "invalid" . }}{{ $text = "" }}{{ end -}}
{{- replace "$" "$$" $text | quote -}}
{{- end -}}
