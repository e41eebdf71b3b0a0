# FP8 weights for the judge and the grader. It changes rewards: check with `rubricd compare` first.
# The served name changes too, so that a run never mixes the two precisions.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: rubricd-judge}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args/0
        value: --served-model-name=rever-judge@$(REVISION)+fp8
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --quantization=fp8}
  - target: {kind: Deployment, name: rubricd-grader}
    patch: |
      - op: replace
        path: /spec/template/spec/containers/0/args/0
        value: --served-model-name=huatuo-grader@$(REVISION)+fp8
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: --quantization=fp8}
