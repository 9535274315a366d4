# tar -cf server.tar -C federation server
# kubectl create secret generic fedcausal-server --from-file=server.tar
# kubectl exec fedcausal-server-0 -- fedcausal run --engine /state/server --out /state/runs/first
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: fedcausal-server}
spec:
  serviceName: fedcausal-server
  replicas: 1
  selector:
    matchLabels: {app: fedcausal-server}
  template:
    metadata:
      labels: {app: fedcausal-server}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      initContainers:
        - name: unpack  # once, so that sites that were added or revoked later stay so
          image: fedcausal:latest
          imagePullPolicy: IfNotPresent
          command: [sh, -c, "test -d /state/server || tar -xf /bundle/server.tar -C /state"]
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: bundle, mountPath: /bundle}
      containers:
        - name: server
          image: fedcausal:latest
          imagePullPolicy: IfNotPresent
          args: [deploy, server, /state/server]
          env:
            - {name: FEDCAUSAL_RUNS, value: /state/runs}
          ports:
            - {containerPort: 8443}
          readinessProbe:
            tcpSocket: {port: 8443}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: bundle
          secret: {secretName: fedcausal-server, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata: {name: fedcausal-server}
spec:
  type: LoadBalancer
  selector: {app: fedcausal-server}
  ports:
    - {port: 8443}  # the proxy. The SuperLink listens on the pod's loopback alone
