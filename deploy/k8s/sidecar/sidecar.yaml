apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    metadata:
      labels:
        shardproxy/sidecar: enabled
    spec:
      initContainers:
        - name: shardproxy
          image: shardproxy:dev
          # A native sidecar: it starts before the app, and is stopped after it.
          restartPolicy: Always
          args: [run]
          env:
            - {name: SHARDPROXY_CONFIG, value: /etc/shardproxy/config/shardproxy.yaml}
            - {name: SHARDPROXY_BROKER_PASSWORD_FILE, value: /etc/shardproxy/secret/password}
            - {name: SHARDPROXY_LISTEN, value: "127.0.0.1:5672"}
            # The kubelet probes the pod's address. Keys are hidden there without a login.
            - {name: SHARDPROXY_ADMIN, value: ":15680"}
            # SIGTERM comes once the app has exited, so there is nobody left to serve.
            - {name: SHARDPROXY_GRACE, value: 2s}
            - {name: GOMEMLIMIT, value: 256MiB}
          ports:
            - {name: shard-admin, containerPort: 15680}
            - {name: shard-gossip, containerPort: 7946}
            - {name: shard-gossip-u, containerPort: 7946, protocol: UDP}
          # The app starts only once this has passed.
          startupProbe:
            httpGet: {path: /readyz, port: 15680}
            periodSeconds: 1
            timeoutSeconds: 3
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: 15680}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
            # A stuck sidecar cannot stop in order, so it is not given the pod's whole grace period.
            terminationGracePeriodSeconds: 10
          # No CPU limit: a throttled sidecar misses heartbeats and loses its shards.
          resources:
            requests: {cpu: 100m, memory: 192Mi}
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
