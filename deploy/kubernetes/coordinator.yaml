# Two coordinators. The one that holds the database's lease leads, and only it is ready.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: coordinator
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 100%, maxSurge: 0} # a new one cannot be ready while an old one leads
  selector:
    matchLabels: {app: coordinator}
  template:
    metadata:
      labels: {app: coordinator}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false # they would add GRADCHORD_* variables of their own
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 120 # it ends the iteration first
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: coordinator}
      containers:
        - name: coordinator
          image: gradchord-cpu
          command: [gradchord, up, "--public=$(PUBLIC_HOST)", --port=7443, --local-workers=0, --no-flower]
          envFrom:
            - secretRef: {name: gradchord}
          env:
            - {name: GRADCHORD_WEB_PORT, value: "8080"}
            - name: PUBLIC_HOST
              valueFrom:
                configMapKeyRef: {name: gradchord, key: PUBLIC_HOST}
          ports:
            - {name: gate, containerPort: 7443}
          readinessProbe:
            httpGet: {scheme: HTTPS, port: gate, path: /healthz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            exec:
              command:
                - python
                - -c
                - |
                  import contextlib, http.client
                  web = http.client.HTTPConnection("127.0.0.1", 8080)
                  with contextlib.suppress(ConnectionRefusedError):  # a standby does not listen
                      web.request("GET", "/healthz")
                      assert web.getresponse().status == 200
            periodSeconds: 20
            timeoutSeconds: 15
          resources:
            requests: {cpu: "1", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: data, mountPath: /data}
      volumes:
        - {name: state, emptyDir: {}}
        - name: data
          persistentVolumeClaim: {claimName: data}
---
# Job files, datasets and results, which the standby must find where the leader left them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: gradchord
spec:
  selector: {app: coordinator}
  ports:
    - {name: gate, port: 7443, targetPort: gate}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: gradchord
spec:
  secretTargetRef:
    - {parameter: token, name: gradchord, key: GRADCHORD_METRICS_TOKEN}
