apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepdeck-recorder
spec:
  replicas: 1
  strategy:
    type: Recreate # a fleet has one recorder at a time
  selector:
    matchLabels:
      app.kubernetes.io/name: stepdeck-recorder
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stepdeck-recorder
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: stepdeck-recorder
      # The service below would add STEPDECK_RECORDER_* variables, which are unknown settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: recorder
          image: stepdeck
          command: [stepdeck, record]
          args:
            - --pods=app=llama # your servers' labels
            - --slo=TTFT p99 under 2 s and ITL p99 under 100 ms
            # Nothing is deleted unless you ask:
            # - --keep-steps=6h
            # - --retention-days=30
            - --metrics-port=9464
            - --metrics-host=0.0.0.0 # the series name tenants; see network.yaml
          env:
            - name: STEPDECK_DB
              value: /data/history.db
            - name: HOME
              value: /tmp
            - name: STEPDECK_ADMIN_KEY
              valueFrom:
                secretKeyRef: { name: stepdeck-keys, key: admin-key }
            - name: STEPDECK_API_KEY # only for servers that guard plain /metrics
              valueFrom:
                secretKeyRef: { name: stepdeck-keys, key: api-key, optional: true }
          ports:
            - { name: metrics, containerPort: 9464 }
          readinessProbe:
            tcpSocket: { port: metrics }
          resources:
            requests: { cpu: 500m, memory: 512Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: history, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: history
          persistentVolumeClaim: { claimName: stepdeck-history }
        - name: tmp
          emptyDir: {}
---
# The history is SQLite, so the storage class must be a disk, not a network file system.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: stepdeck-history
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 200Gi
---
apiVersion: v1
kind: Service
metadata:
  name: stepdeck-recorder
  labels:
    app.kubernetes.io/name: stepdeck-recorder
spec:
  selector:
    app.kubernetes.io/name: stepdeck-recorder
  ports:
    - { name: metrics, port: 9464, targetPort: metrics }
