# The metric comes from prometheus-adapter, with ../prometheus-adapter.yaml.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: orders
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: orders}
  minReplicas: 2
  # Pods beyond the number of shards borrow the keys of busy ones.
  maxReplicas: 32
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
