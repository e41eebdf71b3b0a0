# Denies all ingress and egress of rubricd pods except DNS. Other pods are unaffected.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rubricd-closed
spec:
  podSelector: {matchLabels: {app: rubricd}}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: kube-system}}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rubricd-frontend
spec:
  podSelector: {matchLabels: {app: rubricd, component: frontend}}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: 50051}] # from anywhere: it needs TLS and the token
    - from: [{podSelector: {matchLabels: {app: rubricd, component: worker}}}]
      ports: [{port: 5555}]
    - from: [{namespaceSelector: {}}]
      ports: [{port: 9090}]
  egress:
    - to: [{podSelector: {matchLabels: {app: rubricd, component: postgres}}}]
      ports: [{port: 5432}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rubricd-worker
spec:
  podSelector: {matchLabels: {app: rubricd, component: worker}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{namespaceSelector: {}}]
      ports: [{port: 9090}]
  egress:
    - to: [{podSelector: {matchLabels: {app: rubricd, component: frontend}}}]
      ports: [{port: 5555}]
    - to: [{podSelector: {matchLabels: {app: rubricd, component: model}}}]
      ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rubricd-postgres
spec:
  podSelector: {matchLabels: {app: rubricd, component: postgres}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: rubricd, component: frontend}}}]
      ports: [{port: 5432}]
---
# vLLM's API key does not protect every endpoint, so only workers may connect.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: rubricd-models
spec:
  podSelector: {matchLabels: {app: rubricd, component: model}}
  policyTypes: [Ingress, Egress]
  ingress:
    - from: [{podSelector: {matchLabels: {app: rubricd, component: worker}}}]
      ports: [{port: 8000}]
  egress:
    # For downloads. A policy cannot name a host, so this is HTTPS to any public address.
    - to:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports: [{port: 443}]
