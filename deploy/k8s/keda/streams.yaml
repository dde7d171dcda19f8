# Scales the example's worker from zero, for stream shards. Use it in place of autoscaler.yaml.
# The broker counts all that a stream retains, so KEDA asks a shardproxy that stays up and has no app.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-counter
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: orders-counter}
  template:
    metadata:
      # The second label lets it gossip with the workers' sidecars.
      labels: {app.kubernetes.io/name: orders-counter, shardproxy/sidecar: enabled}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: shardproxy
          image: shardproxy:dev
          args: [run]
          env:
            # It has the workers' configuration, and so counts for their group.
            - {name: SHARDPROXY_CONFIG, value: /etc/shardproxy/config/shardproxy.yaml}
            - {name: SHARDPROXY_BROKER_PASSWORD_FILE, value: /etc/shardproxy/secret/password}
            - {name: SHARDPROXY_LISTEN, value: ":5672"}
            - {name: SHARDPROXY_ADMIN, value: ":15680"}
            # KEDA never closes its connection, so there is no point in waiting for that.
            - {name: SHARDPROXY_GRACE, value: 2s}
            - {name: GOMEMLIMIT, value: 256MiB}
          readinessProbe:
            httpGet: {path: /readyz, port: 15680}
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /healthz, port: 15680}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 192Mi}
            limits: {memory: 384Mi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65532
            runAsGroup: 65532
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: shardproxy-config, mountPath: /etc/shardproxy/config, readOnly: true}
            - {name: shardproxy-secret, mountPath: /etc/shardproxy/secret, readOnly: true}
      volumes:
        - name: shardproxy-config
          configMap: {name: shardproxy}
        - name: shardproxy-secret
          secret: {secretName: shardproxy}
---
apiVersion: v1
kind: Service
metadata:
  name: orders-counter
spec:
  selector: {app.kubernetes.io/name: orders-counter}
  ports:
    - {name: amqp, port: 5672}
---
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
  # The count leaves out what the app holds, so this must outlast its longest job.
  cooldownPeriod: 300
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
        protocol: amqp
        # KEDA runs in another namespace, so the name must have this one in it.
        host: amqp://orders-counter.NAMESPACE.svc:5672
        vhostName: /
        queueName: orders
        mode: QueueLength
        value: "1000"
