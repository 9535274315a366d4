# In the profile, set `data: /images`, `state: /state/site` and `encoders: /encoder`. The claim `images`
# holds the images, and `encoder` the folder from `fedcausal deploy pack`.
# kubectl create secret generic fedcausal-site --from-file=federation/sites/north
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: fedcausal-site}
spec:
  serviceName: fedcausal-site
  replicas: 1
  selector:
    matchLabels: {app: fedcausal-site}
  template:
    metadata:
      labels: {app: fedcausal-site}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: site
          image: fedcausal:latest
          imagePullPolicy: IfNotPresent
          args: [deploy, site, /bundle]
          env:
            - {name: HF_HUB_OFFLINE, value: "1"}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: tmp, mountPath: /tmp}
            - {name: bundle, mountPath: /bundle}
            - {name: images, mountPath: /images, readOnly: true}
            - {name: encoder, mountPath: /encoder, readOnly: true}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: bundle
          secret: {secretName: fedcausal-site, defaultMode: 0440}
        - name: images
          persistentVolumeClaim: {claimName: images, readOnly: true}
        - name: encoder
          persistentVolumeClaim: {claimName: encoder, readOnly: true}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
# Let the site reach nothing but the server. Put the server's address here.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: fedcausal-site}
spec:
  podSelector:
    matchLabels: {app: fedcausal-site}
  policyTypes: [Ingress, Egress]
  egress:
    - to:
        - ipBlock: {cidr: 192.0.2.1/32}
      ports:
        - {port: 8443}
    - ports:
        - {port: 53, protocol: UDP}
