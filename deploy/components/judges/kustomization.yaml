# Named judges. The overlay puts rubricd.toml and its prompt files in the ConfigMap
# rubricd-judges. The Secret rubricd-api-keys, if it exists, has the variables for `api_key_env`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: rubricd-worker
    behavior: merge
    literals: [RUBRICD_CONFIG=/etc/rubricd/rubricd.toml]
patches:
  - target: {kind: Deployment, name: rubricd-worker}
    patch: |
      - op: add
        path: /spec/template/spec/volumes/-
        value: {name: judges, configMap: {name: rubricd-judges}}
      - op: add
        path: /spec/template/spec/containers/0/volumeMounts/-
        value: {name: judges, mountPath: /etc/rubricd, readOnly: true}
      - op: add
        path: /spec/template/spec/containers/0/envFrom/-
        value: {secretRef: {name: rubricd-api-keys, optional: true}}
  # For hosted APIs. A policy cannot name a host, so this is HTTPS to any public address.
  - target: {kind: NetworkPolicy, name: rubricd-worker}
    patch: |
      - op: add
        path: /spec/egress/-
        value:
          to:
            - ipBlock:
                cidr: 0.0.0.0/0
                except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
          ports: [{port: 443}]
