# Speculative decoding for ReVeR's judge, with the draft head of its base model.
# The judge verifies every draft token, so the head's revision is not pinned.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: Deployment, name: rubricd-judge}
    patch: |
      - op: copy
        from: /spec/template/spec/initContainers/0
        path: /spec/template/spec/initContainers/1
      - {op: replace, path: /spec/template/spec/initContainers/1/name, value: download-draft-head}
      - {op: replace, path: /spec/template/spec/initContainers/1/command, value: [hf, download]}
      - op: replace
        path: /spec/template/spec/initContainers/1/args
        value: [Qwen/Qwen3.5-4B, --local-dir=/models/draft-head]
      - op: add
        path: /spec/template/spec/containers/0/args/-
        value: >-
          --speculative-config={"method": "mtp", "model": "/models/draft-head",
          "num_speculative_tokens": 3}
