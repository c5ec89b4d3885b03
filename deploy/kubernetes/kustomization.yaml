# A recorder for the servers of one namespace. Set the selector and limits in recorder.yaml,
# Prometheus's namespace in network.yaml, and the Dockerfile's image below. Then:
#   kubectl -n NAMESPACE create secret generic stepdeck-keys --from-file=admin-key=FILE
#   kubectl -n NAMESPACE apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rights.yaml
  - network.yaml
  - recorder.yaml
images:
  - name: stepdeck
    newName: registry.example.com/stepdeck
