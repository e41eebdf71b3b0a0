# One vLLM pool. Each sibling directory gives it a name, a download and its model's flags.
# The served name contains the revision, so that rubricd can distinguish commits.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [vllm.yaml]
