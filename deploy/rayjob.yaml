# One replay on a new Ray cluster. Set the two images, and rayVersion to the Ray in them.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: moe-replay
spec:
  # Runs in the head pod, after all workers are ready.
  entrypoint: moe-runner replay --address 127.0.0.1:6379 --out /tmp/run --json
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600  # time to copy /tmp/run from the head pod
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token  # KubeRay generates the token and gives it to every pod; needs Ray 2.52
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"  # no actors on the head; its container's CPUs are for the driver
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: YOUR_IMAGE
              resources:
                limits:
                  cpu: "2"
                  memory: 16Gi
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: YOUR_IMAGE
                resources:
                  limits:
                    cpu: "8"
                    memory: 16Gi
