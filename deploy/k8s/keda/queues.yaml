# Scales the example's worker from zero, for classic and quorum shards. Use it in place of autoscaler.yaml.
# KEDA asks the broker itself, so no sidecar has to run.
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: orders-backlog
spec:
  secretTargetRef:
    # Such as http://keda:PASSWORD@rabbitmq.NAMESPACE.svc:15672/%2F, which ends in the vhost.
    - {parameter: host, name: orders-backlog, key: url}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: orders
spec:
  scaleTargetRef: {name: orders}
  minReplicaCount: 0
  maxReplicaCount: 16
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
