apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [worker.yaml, job.yaml]
images:
  # Add `newName`, to say where you pushed it.
  - name: mcp-orders
    newTag: 0.1.0
