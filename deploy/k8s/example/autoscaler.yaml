# The metric comes from prometheus-adapter, with ../prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: orders
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: orders}
  minReplicas: 2
  # A shard is read by one pod, so pods beyond the number of shards would idle.
  maxReplicas: 16
  metrics:
    - type: External
      external:
        metric:
          name: shardproxy_queue_lag_messages
          selector:
            matchLabels: {queue: orders}
        target: {type: AverageValue, averageValue: "1000"}
  behavior:
    # Each change of size moves shards.
    scaleDown:
      stabilizationWindowSeconds: 300
      policies:
        - {type: Pods, value: 1, periodSeconds: 60}
