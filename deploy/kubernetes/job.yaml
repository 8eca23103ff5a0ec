apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders-job
spec:
  replicas: 1
  selector:
    matchLabels: { app.kubernetes.io/name: orders-job }
  # The new job announces what the old one may have left unsaid, so it has to start after that one has ended.
  strategy: { type: Recreate }
  template:
    metadata:
      labels: { app.kubernetes.io/name: orders-job }
    spec:
      terminationGracePeriodSeconds: 30
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: job
          image: mcp-orders
          command: [python, -m, workers.job]
          env:
            # A job only publishes, so it gets no signing key.
            - name: MCP_REDIS_URL
              valueFrom:
                secretKeyRef: { name: orders, key: MCP_REDIS_URL }
            - { name: MCP_NAMESPACE, value: orders }
            - { name: SHOP_HEARTBEAT_FILE, value: /tmp/heartbeat }
          livenessProbe:
            exec:
              command: [sh, -c, "find /tmp/heartbeat -mmin -1 | grep -q ."]
            periodSeconds: 30
            timeoutSeconds: 5
            failureThreshold: 4
          resources:
            requests: { cpu: 50m, memory: 96Mi }
            limits: { memory: 256Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: tmp, emptyDir: {} }
