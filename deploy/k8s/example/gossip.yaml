apiVersion: v1
kind: Service
metadata:
  name: shardproxy-gossip
spec:
  clusterIP: None
  # A sidecar looks for its peers before its pod is ready.
  publishNotReadyAddresses: true
  selector: {shardproxy/sidecar: enabled}
  ports:
    - {name: gossip, port: 7946}
    - {name: gossip-udp, port: 7946, protocol: UDP}
