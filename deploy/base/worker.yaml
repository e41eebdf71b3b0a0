apiVersion: apps/v1
kind: Deployment
metadata:
  name: rubricd-worker
spec:
  replicas: 2
  minReadySeconds: 10
  progressDeadlineSeconds: 3600 # a worker is not ready until the models are
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: &labels {app: rubricd, component: worker}
  template:
    metadata:
      labels: *labels
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      terminationGracePeriodSeconds: 630 # longer than --drain-seconds
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 10001, seccompProfile: {type: RuntimeDefault}}
      topologySpreadConstraints:
        - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: *labels}}
      containers:
        - name: worker
          image: rubricd
          command: [rubricd, worker]
          envFrom:
            - configMapRef: {name: rubricd-worker}
            - secretRef: {name: rubricd-worker}
          env:
            - name: RUBRICD_API_KEY
              valueFrom:
                secretKeyRef: {name: rubricd-vllm, key: VLLM_API_KEY}
          ports:
            - {name: metrics, containerPort: 9090}
          startupProbe: {httpGet: {path: /healthz, port: metrics}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: metrics}, timeoutSeconds: 5, failureThreshold: 6}
          readinessProbe: {httpGet: {path: /readyz, port: metrics}, timeoutSeconds: 5}
          # The sandbox runs one program of up to 512 MiB for each CPU of the limit.
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {cpu: "2", memory: 3Gi}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rubricd-worker
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # otherwise unready workers block a node drain
  selector:
    matchLabels: {app: rubricd, component: worker}
