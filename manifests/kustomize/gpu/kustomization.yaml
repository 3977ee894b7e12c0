# One NVIDIA GPU for each backend pod.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
patches:
  - target: {kind: Deployment, name: tokenway-backend}
    patch: |
      - {op: test, path: /spec/template/spec/containers/0/args/0, value: --device=cpu}
      - {op: replace, path: /spec/template/spec/containers/0/args/0, value: --device=cuda}
      - op: replace
        path: /spec/template/spec/containers/0/resources
        value:
          requests: {cpu: "2", memory: 8Gi}
          limits: {memory: 32Gi, nvidia.com/gpu: 1}
      - op: add
        path: /spec/template/spec/tolerations
        value: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
