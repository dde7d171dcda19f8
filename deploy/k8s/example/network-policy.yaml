# This shuts out all else that would reach the pod. Add the app's own ports.
# If you limit egress too, allow the broker's ports 5672, 5552 and 15672, and gossip.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: orders
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: orders}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {shardproxy/sidecar: enabled}
      ports:
        - {port: 7946, protocol: TCP}
        - {port: 7946, protocol: UDP}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 15680, protocol: TCP}
