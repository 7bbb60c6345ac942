# What the queues' workers have in common. Each queue's directory adds the rest.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker
spec:
  selector:
    matchLabels: {app: worker}
  template:
    metadata:
      labels: {app: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add GRADCHORD_* variables of their own
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: gradchord-cpu
          command: [celery, -A, tasks, worker, -Q, $(QUEUE), --hostname=worker@$(POD)]
          env:
            - name: QUEUE
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['queue']"}
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
            - name: GRADCHORD_THREADS # PyTorch would count the node's cores
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
            - name: GRADCHORD_BROKER_URL
              valueFrom:
                secretKeyRef: {name: gradchord, key: GRADCHORD_BROKER_URL}
            - {name: GRADCHORD_ALLOW_CODE, value: "1"}
          # No liveness probe: this one also fails while Redis is down, which a restart would not fix.
          readinessProbe:
            exec:
              command: [sh, -c, 'celery -A tasks inspect ping --timeout=5 --destination="worker@$POD"']
            initialDelaySeconds: 10
            periodSeconds: 60
            timeoutSeconds: 30
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
      volumes:
        - {name: state, emptyDir: {}}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef: {name: worker}
  minReplicaCount: 0
  maxReplicaCount: 16
  pollingInterval: 15
  cooldownPeriod: 120
  triggers:
    - type: metrics-api
      authenticationRef: {name: gradchord}
      metadata:
        url: https://gradchord.gradchord.svc:7443/api/cluster/resources
        valueLocation: demand.QUEUE
        targetValue: "1"
        authMode: bearer
        # The gateway's certificate names no host, so KEDA cannot verify it. It sends only the metrics token.
        unsafeSsl: "true"
