# The series name tenants and need no key, so only Prometheus's namespace may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: stepdeck-recorder
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: stepdeck-recorder
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring # your Prometheus's namespace
      ports:
        - port: metrics
