# Backend pods that run a timing model. They need no torch and no download, so the picker's image serves.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  - {name: tokenway-backend, newName: tokenway-picker}
patches:
  - target: {kind: Deployment, name: tokenway-backend}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/0, value: --device=cpu}
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: --simulated}
      - {op: add, path: /spec/template/spec/containers/0/command, value: [tokenway, backend]}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: 100m, memory: 128Mi}
          limits: {memory: 1Gi}
