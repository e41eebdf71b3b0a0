apiVersion: apps/v1
kind: Deployment
metadata:
  name: rubricd-frontend
spec:
  replicas: 2
  minReadySeconds: 35 # workers find a new frontend through DNS, which may be cached for 30 s
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &labels {app: rubricd, component: frontend}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      enableServiceLinks: false # their RUBRICD_* variables would collide with settings
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 630 # the preStop delay plus --drain-seconds
      securityContext:
        {runAsNonRoot: true, runAsUser: 10001, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: *labels}
      containers:
        - name: frontend
          image: rubricd
          command: [rubricd, serve]
          envFrom:
            - configMapRef: {name: rubricd-frontend}
            - secretRef: {name: rubricd-frontend}
            - secretRef: {name: rubricd-store}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: queue, containerPort: 5555}
            - {name: metrics, containerPort: 9090}
          # Over HTTP, because the kubelet's gRPC probe has no TLS.
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          lifecycle:
            preStop: {sleep: {seconds: 5}} # until the Service sends no new connections
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tls, mountPath: /etc/rubricd, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tls, secret: {secretName: rubricd-tls, defaultMode: 288}} # 0440
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: rubricd
spec:
  selector: {app: rubricd, component: frontend}
  ports:
    - {name: grpc, port: 50051}
---
# Headless, so that each worker joins every frontend. A draining frontend stays listed: when both
# are replaced at once, it needs the new workers to finish its queue.
apiVersion: v1
kind: Service
metadata:
  name: rubricd-queue
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: rubricd, component: frontend}
  ports:
    - {name: queue, port: 5555}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rubricd-frontend
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: rubricd, component: frontend}
