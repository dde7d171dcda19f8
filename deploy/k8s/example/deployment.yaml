apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
  labels:
    shardproxy/sidecar: enabled
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: orders}
  template:
    metadata:
      labels: {app.kubernetes.io/name: orders}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "15680"
    spec:
      # 30 seconds for the app to finish its messages, then 15 for the sidecar.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      containers:
        - name: orders
          image: orders:dev
          env:
            - name: AMQP_URL
              valueFrom:
                secretKeyRef: {name: orders, key: amqp-url}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 10000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
