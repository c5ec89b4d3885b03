# The recorder lists the pods of its own namespace, and asks the API for nothing else.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stepdeck-recorder
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stepdeck-recorder
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stepdeck-recorder
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: stepdeck-recorder
subjects:
  - kind: ServiceAccount
    name: stepdeck-recorder
