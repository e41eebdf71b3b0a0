apiVersion: apps/v1
kind: Deployment
metadata:
  name: rubricd
spec:
  # `replicas` is left out, so that a later apply does not undo `kubectl scale` or an autoscaler.
  progressDeadlineSeconds: 3600
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: rubricd, component: model}
  template:
    metadata:
      labels: {app: rubricd, component: model}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 660 # the preStop delay plus --shutdown-timeout
      # The image's own user, vllm.
      securityContext:
        {runAsNonRoot: true, runAsUser: 2000, runAsGroup: 0, seccompProfile: {type: RuntimeDefault}}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # vLLM cannot serve a subdirectory of a hub repository, so it gets a local path.
      initContainers:
        - name: download
          image: vllm/vllm-openai:v0.36.0 # so rubricd upgrades do not restart GPU pods
          # A branch can move between two pods' starts, which would change the judge in mid-run.
          command:
            - sh
            - -c
            - |
              if ! echo "$REVISION" | grep -Eqx '[0-9a-f]{40}'; then
                echo "REVISION must be a full commit hash, not '$REVISION'." \
                  "Set it to the sha from: hf models info $1 --expand sha" >&2
                exit 1
              fi
              exec hf download "$@" --revision="$REVISION"
            - download # `args` adds the repository, then the flags
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: {name: rubricd-hub, key: HF_TOKEN, optional: true}
            - {name: HF_HOME, value: /tmp/hub}
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.36.0
          command: # `args` adds the model's own flags
            - vllm
            - serve
            - $(MODEL)
            - --host=0.0.0.0
            - --port=8000
            - --enable-prefix-caching
            - --enable-prompt-tokens-details # reports prefix cache hits
            - --shutdown-timeout=600 # by default, stopping aborts the running calls
            - --disable-uvicorn-access-log
          workingDir: /home/vllm
          env:
            - name: VLLM_API_KEY
              valueFrom:
                secretKeyRef: {name: rubricd-vllm, key: VLLM_API_KEY}
            - {name: HOME, value: /home/vllm}
            - {name: HF_HUB_OFFLINE, value: "1"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe: {httpGet: {path: /health, port: http}, failureThreshold: 180}
          livenessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 10}
          lifecycle:
            preStop: {sleep: {seconds: 35}} # until workers see it leave DNS
          resources:
            requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 30Gi}
            limits: {memory: 48Gi, nvidia.com/gpu: "1"}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: home, mountPath: /home/vllm}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 4Gi}}
---
# Headless, so that workers see each replica and choose among them.
apiVersion: v1
kind: Service
metadata:
  name: rubricd
spec:
  clusterIP: None
  selector: {app: rubricd, component: model}
  ports:
    - {name: http, port: 8000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: rubricd
spec:
  minAvailable: 50% # rounded up, so a drain never evicts the last replica
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: rubricd, component: model}
