# A worker cannot reach the hub, so it copies ReVeR's prompts from rubricd-prompts.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: rubricd-worker
spec:
  template:
    spec:
      initContainers:
        - name: prompts
          image: rubricd
          command:
            - python
            - -c
            - |
              import pathlib, sys, urllib.request
              from rubricd.prompts import rever
              url, folder = sys.argv[1:]
              for name in rever.GENERATOR_FILE, rever.JUDGE_FILE, rever.REFERENCE_FILE:
                  path = pathlib.Path(folder, name)
                  path.parent.mkdir(exist_ok=True)
                  path.write_bytes(urllib.request.urlopen(f"{url}/{name}", timeout=30).read())
          # With the revision in the path, a pod with a different revision returns 404.
          args: ["http://rubricd-prompts:8000/$(REVISION)", /rever]
          envFrom:
            - configMapRef: {name: rubricd-rever}
          resources:
            requests: {cpu: 100m, memory: 64Mi}
          securityContext:
            {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: rever, mountPath: /rever}
      containers:
        - name: worker
          volumeMounts:
            - {name: rever, mountPath: /rever, readOnly: true}
      volumes:
        - {name: rever, emptyDir: {}}
