# Scales the example's worker from zero, for classic and quorum shards. Use it in place of autoscaler.yaml.
# KEDA asks the broker itself, so no sidecar has to run.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: orders-backlog
spec:
  secretTargetRef:
    # An account on the broker. The Cluster Operator's Secret NAME-default-user has the same keys.
    - {parameter: username, name: orders-backlog, key: username}
    - {parameter: password, name: orders-backlog, key: password}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: orders
spec:
  scaleTargetRef: {name: orders}
  minReplicaCount: 0
  maxReplicaCount: 32
  pollingInterval: 10
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # Each change of size moves shards.
        scaleDown:
          stabilizationWindowSeconds: 300
          policies:
            - {type: Pods, value: 1, periodSeconds: 60}
  triggers:
    - type: rabbitmq
      authenticationRef: {name: orders-backlog}
      metadata:
        protocol: http
        # KEDA runs in another namespace, so the name must have this one in it.
        host: http://rabbitmq.NAMESPACE.svc:15672
        vhostName: /
        useRegex: "true"
        # The inlet, and the shards and front queues of every generation. Parked messages wait for nobody.
        queueName: '(?-i)^(orders|shardproxy\.q\.orders\.(?!parked)[^.]+)$'
        operation: sum
        # What a sidecar has read ahead is unacked on the broker, and still waits.
        excludeUnacknowledged: "false"
        # KEDA reads one page, and this is the broker's largest.
        pageSize: "500"
        mode: QueueLength
        value: "1000"
