apiVersion: apps/v1
kind: Deployment
metadata:
  name: billing
  labels: {shardproxy/sidecar: enabled}
spec:
  selector:
    matchLabels: {app: billing}
  template:
    metadata:
      labels: {app: billing}
    spec:
      terminationGracePeriodSeconds: 600
      initContainers:
        - {name: declare, image: billing}
      containers:
        - {name: billing, image: billing}
      volumes:
        - {name: scratch, emptyDir: {}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: web
spec:
  selector:
    matchLabels: {app: web}
  template:
    metadata:
      labels: {app: web}
    spec:
      containers:
        - {name: web, image: web}
