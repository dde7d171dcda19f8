apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels: {app.kubernetes.io/name: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: {{ .Release.Name }}}
    spec:
      # 30 seconds for the app to finish its messages, then 15 for the sidecar.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      initContainers:
        {{- include "shardproxy.sidecar" . | nindent 8 }}
      containers:
        - name: orders
          image: {{ quote .Values.image }}
          env:
            # The Secret's own host and connection_string would lead past the sidecar.
            - {name: AMQP_HOST, value: 127.0.0.1}
            - {name: AMQP_USERNAME, valueFrom: {secretKeyRef: {name: {{ quote .Values.shardproxy.secret }}, key: username}}}
            - {name: AMQP_PASSWORD, valueFrom: {secretKeyRef: {name: {{ quote .Values.shardproxy.secret }}, key: password}}}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
