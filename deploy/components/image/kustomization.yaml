# The image's registry and tag. An overlay lists this after the components that add pods.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: rubricd
    newName: registry.example.com/rubricd
    newTag: 0.1.0
