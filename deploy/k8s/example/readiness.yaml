# Makes the pod unready while the broker is out of reach, which pauses a rollout.
# Leave it out for an app that should go on serving requests meanwhile.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  template:
    spec:
      initContainers:
        - name: shardproxy
          readinessProbe:
            httpGet: {path: /readyz, port: 15680}
            periodSeconds: 5
            timeoutSeconds: 3
